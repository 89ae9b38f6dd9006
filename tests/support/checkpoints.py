"""Tiny random checkpoints in the hub's layout. They need no download."""

import json

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

TILE, ROWS_PER_TILE = 32, 16
CONTROLS = ["<|im_start|>", "<|im_end|>", "<end_of_utterance>", "<image>", "<fake_token_around_image>", "<global-img>"]
CONTROLS += [f"<row_{row}_col_{column}>" for row in range(1, 5) for column in range(1, 5)]

PARTS_TEMPLATE = (
    "<|im_start|>{% for m in messages %}{{ m.role | capitalize }}: {% for part in m.content %}"
    "{{ part.text if part.type == 'text' else '<image>' }}{% endfor %}<end_of_utterance>\n{% endfor %}Assistant:"
)
STRING_TEMPLATE = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}{% endfor %}"
    "<|im_start|>assistant\n"
)
_CORPUS = ["User: Describe this image in detail. What does the tag mean? Assistant: the cat sat on the mat.\n\n"]
_DECODER = {
    "hidden_size": 96,
    "intermediate_size": 136,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "pad_token_id": 1,
    "bos_token_id": 0,
    "eos_token_id": 2,
}


def byte_tokenizer():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=CONTROLS, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(_CORPUS, trainer)
    return tokenizer


def _write_tokenizer(folder, template):
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=byte_tokenizer(), eos_token="<end_of_utterance>", chat_template=template
    )
    tokenizer.save_pretrained(folder)
    return len(tokenizer) + 5  # Real vocabularies are padded too.


def _write_model(folder, kind, config, dtype, seed):
    """Random norms and biases too, since their initial ones and zeros would hide mistakes."""
    torch.manual_seed(seed)
    model = kind(config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.dim() > 1:
                parameter.normal_(0, 1.5 / parameter[0].numel() ** 0.5)
            else:
                parameter.normal_(1 if name.endswith("weight") else 0, 0.2)
    model.to(dtype).save_pretrained(folder, max_shard_size="200KB")
    return folder


def write_text_model(folder, model_type, dtype=torch.bfloat16, **overrides):
    vocab_size = _write_tokenizer(folder, STRING_TEMPLATE)
    config = transformers.AutoConfig.for_model(model_type, **_DECODER | {"vocab_size": vocab_size} | overrides)
    return _write_model(folder, transformers.AutoModelForCausalLM.from_config, config, dtype, seed=0)


def write_idefics3(folder, seed=0):
    vocab_size = _write_tokenizer(folder, PARTS_TEMPLATE)
    vision = {"hidden_size": 48, "intermediate_size": 72, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.Idefics3Config(
        text_config=_DECODER | {"model_type": "llama", "vocab_size": vocab_size},
        vision_config=vision | {"image_size": TILE, "patch_size": 4},
        image_token_id=CONTROLS.index("<image>"),
        scale_factor=2,
        pad_token_id=1,
    )
    image_processor = {
        "image_processor_type": "Idefics3ImageProcessor",
        "processor_class": "Idefics3Processor",
        "size": {"longest_edge": 3 * TILE},
        "max_image_size": {"longest_edge": TILE},
        "image_mean": [0.4, 0.5, 0.6],
        "image_std": [0.3, 0.5, 0.4],
    }
    (folder / "preprocessor_config.json").write_text(json.dumps(image_processor))
    (folder / "processor_config.json").write_text(json.dumps({"image_seq_len": ROWS_PER_TILE}))
    return _write_model(folder, transformers.Idefics3ForConditionalGeneration, config, torch.bfloat16, seed)
