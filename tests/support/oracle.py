"""What transformers gives, in float32."""

import functools
import io

import torch
import transformers
from PIL import Image
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil


@functools.cache
def _load(folder):
    is_vision = (folder / "preprocessor_config.json").exists()
    kind = transformers.AutoModelForImageTextToText if is_vision else transformers.AutoModelForCausalLM
    return kind.from_pretrained(folder, dtype=torch.float32).eval()


@functools.cache
def processor(folder):
    """Put together here, since AutoProcessor's choice of image backend depends on whether torchvision is there."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    if not (folder / "preprocessor_config.json").exists():
        return tokenizer
    stored, _ = transformers.Idefics3Processor.get_processor_dict(folder)
    options = {name: stored[name] for name in ("image_seq_len", "chat_template")}
    return transformers.Idefics3Processor(Idefics3ImageProcessorPil.from_pretrained(folder), tokenizer, **options)


def inputs(folder, parts, longest_edge=None):
    """For one user message, whose parts are strings and image files."""
    tool = processor(folder)
    if not hasattr(tool, "image_processor"):
        messages = [{"role": "user", "content": "\n".join(parts)}]
        return tool.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    content = [{"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in parts]
    text = tool.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    images = [Image.open(io.BytesIO(part)) for part in parts if isinstance(part, bytes)]
    sizing = {"size": {"longest_edge": longest_edge}} if longest_edge else {}
    return tool(text=text, images=images or None, return_tensors="pt", **sizing)


@torch.no_grad()
def logits(folder, model_inputs, answer=()):
    """One row for each token of `answer`, given those before it; or with none, for every prompt token."""
    tokens = torch.cat([model_inputs["input_ids"], torch.tensor([answer[:-1]], dtype=torch.long)], dim=1)
    pixels = {"pixel_values": model_inputs["pixel_values"]} if "pixel_values" in model_inputs else {}
    return _load(folder)(input_ids=tokens, logits_to_keep=len(answer), **pixels).logits[0]


@torch.no_grad()
def embeddings(folder, image, longest_edge=None):
    pixels, model = inputs(folder, [image], longest_edge)["pixel_values"][0], _load(folder).model
    return model.connector(model.vision_model(pixel_values=pixels).last_hidden_state).flatten(0, 1)
