"""What real releases leave out of their small files, or get wrong in them."""

import json
import shutil

import pytest
import torch
from tokenizers import Regex, Tokenizer, models, pre_tokenizers

from support import pictures, towers
from support.calls import request
from support.stack import running_encoder, running_llm
from triptych_cli.tiny.files import write_json
from triptych_common.media import Detail, Size
from triptych_common.models.checkpoint import Checkpoint
from triptych_common.models.families import media_processor
from triptych_common.settings import LlmSettings
from triptych_kernels.reference import ReferenceKernels
from triptych_llm.inputs.conversation import Conversation, Turn
from triptych_llm.text_formats import read_text_formats

TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "chat_template.json")
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")


def copy_without(folder, copy, *names):
    return shutil.copytree(folder, copy, ignore=shutil.ignore_patterns(*names))


def read(folder, name):
    return json.loads((folder / f"{name}.json").read_text())


def text_format(folder):
    checkpoint = Checkpoint("release", folder)
    (base,) = read_text_formats(LlmSettings(model=str(folder)), checkpoint, media_processor(checkpoint), [])
    return base


def with_only_tekken(tiny, family, copy, version):
    folder = copy_without(tiny(family), copy, *TOKENIZER_FILES, *PROCESSOR_FILES)
    tekken = read(tiny("voxtral"), "tekken")
    tekken["config"]["version"] = version
    tekken["special_tokens"][32]["token_str"] = "[ARGS]"
    tekken["special_tokens"][33]["token_str"] = "[CALL_ID]"
    write_json(folder, tekken=tekken)
    return folder


@pytest.mark.parametrize(
    ("version", "expected"),
    [
        (
            "v7",
            'A{tools}[INST]B[/INST][TOOL_CALLS][{"name": "f", "arguments": {"a": 1}, "id": "abcdefghi"}]</s>'
            "[TOOL_RESULTS]abcdefghi[TOOL_CONTENT]R[/TOOL_RESULTS]",
        ),
        (
            "v11",
            'A{tools}[INST]B[/INST][TOOL_CALLS]f[CALL_ID]abcdefghi[ARGS]{"a": 1}</s>'
            "[TOOL_RESULTS]abcdefghi[TOOL_CONTENT]R[/TOOL_RESULTS]",
        ),
        ("v13", '{tools}A[INST]B[/INST][TOOL_CALLS]f[ARGS]{"a": 1}</s>[TOOL_RESULTS]R[/TOOL_RESULTS]'),
    ],
    ids=["v7", "v11", "v13"],
)
def test_a_mistral_with_no_template_chats_in_its_tokenizers_version(tiny, tmp_path, version, expected):
    tools = [{"type": "function", "function": {"name": "f", "parameters": {}}}]
    call = {"id": "abcdefghi", "type": "function", "function": {"name": "f", "arguments": {"a": 1}}}
    turns = [Turn("user", ["?"]), Turn("assistant", ["!"]), Turn("user", ["B"])]
    turns += [Turn("assistant", [], calls=[call]), Turn("tool", ["R"], call_id="abcdefghi")]
    template = text_format(with_only_tekken(tiny, "mistral", tmp_path / "model", version)).template
    first_exchange = "[INST]?[/INST]!</s>"
    offered = f"[AVAILABLE_TOOLS]{json.dumps(tools)}[/AVAILABLE_TOOLS]"
    expected = expected.replace("A{tools}", first_exchange + offered).replace("{tools}A", offered + first_exchange)
    assert template.render(Conversation(turns, tools)) == f"<s>{expected}"


async def test_mistral_3_sees_images_with_no_processor_or_template(tiny, tmp_path):
    folder = with_only_tekken(tiny, "mistral3", tmp_path / "model", "v11")
    asked = request("Look.", "What?", pictures.noise(0, 32, 16))
    async with running_encoder(folder) as encoder, running_llm(folder, encoder=(encoder,)) as llm:
        token_ids = (await llm.count(asked)).token_ids
        await llm.generate(asked)
    assert text_format(folder).tokenizer.spell(token_ids) == "<s>[INST][IMG][IMG][IMG_END]Look.\n\nWhat?[/INST]"


def test_mistral_3_with_no_processor_has_mistrals_sizes_and_levels(tiny, tmp_path):
    bare = copy_without(tiny("mistral3"), tmp_path / "bare", *PROCESSOR_FILES)
    stated = copy_without(tiny("mistral3"), tmp_path / "stated")
    levels = {"image_mean": [0.48145466, 0.4578275, 0.40821073], "image_std": [0.26862954, 0.26130258, 0.27577711]}
    write_json(stated, preprocessor_config=read(stated, "preprocessor_config") | levels)
    kernels = ReferenceKernels(torch.device("cpu"), torch.float32)
    image = pictures.noise(0, 300, 100)
    got, expected = (towers.embeddings_of(towers.load_tower(each, kernels), each, image) for each in (bare, stated))
    assert torch.equal(got, expected)

    config = read(bare, "config")
    config["vision_config"] |= {"image_size": 1540, "patch_size": 14}
    write_json(bare, config=config)
    assert media_processor(Checkpoint("bare", bare)).sizes(Size(3080, 1540), Detail.HIGH)[0] == Size(1540, 784)


def test_a_tokenizer_converted_from_tekken_splits_as_mistral_does(tiny, tmp_path):
    """Another model's pattern takes `'T` for the end of a contraction. transformers mends only a large vocabulary."""
    folder = copy_without(tiny("mistral"), tmp_path / "model")
    words = ["<unk>", "<s>", "</s>", "'T", "he", "'The", *map(str, range(100_000))]
    backend = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "<unk>"))
    split = pre_tokenizers.Split(Regex(r"(?i:'t)|[^\p{L}]?\p{L}+"), "isolated")
    backend.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])
    backend.save(str(folder / "tokenizer.json"))
    shutil.copy(tiny("voxtral") / "tekken.json", folder)
    assert text_format(folder).tokenizer.encode("'The") == [words.index("'The")]


def test_gemma_with_no_generation_config_stops_at_the_end_of_its_turn(tiny, tmp_path):
    folder = copy_without(tiny("gemma3"), tmp_path / "model", "generation_config.json")
    vocabulary = Tokenizer.from_file(str(folder / "tokenizer.json"))
    ends = [vocabulary.token_to_id(token) for token in ("<eos>", "<end_of_turn>")]
    config = read(folder, "config") | {"eos_token_id": ends}
    config["text_config"]["eos_token_id"] = ends[0]
    write_json(folder, config=config)
    assert text_format(folder).eos_token_ids == set(ends)
