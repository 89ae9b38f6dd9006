"""The tiny checkpoints, and the oracle that runs them."""

import errno
import functools
import itertools
import json
import re
import subprocess
import sys

import jinja2
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file
from tokenizers import Tokenizer
from transformers.utils.chat_template_utils import render_jinja_template

from support import checkpoints, oracle, pictures
from support.families import TABLE, every
from triptych_cli import tiny
from triptych_cli.tiny import qwen_vl
from triptych_common.errors import StartupError
from triptych_common.models.checkpoint import Checkpoint

QWEN_VL = ["qwen2-vl", "qwen2.5-vl", "qwen3-vl"]
MEDIA = [pytest.param(*each.values, kind, marks=each.marks) for each in every() for kind in TABLE[each.values[0]].media]


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """Like `tiny`, but always with the templates that `triptych tiny` writes, never a release's."""
    return functools.cache(lambda family: tiny.write(family, tmp_path_factory.mktemp(family)))


def tone(seed, samples=24000):
    return np.sin(np.arange(samples) * (0.1 + seed)).astype(np.float32)


def medium(kind, seed):
    if kind == "video":
        return oracle.Video(np.random.default_rng(seed).integers(0, 256, (25, 60, 90, 3), np.uint8), fps=7)
    return pictures.noise(seed, 200, 150) if kind == "image" else oracle.Audio(tone(seed))


def tensors(folder):
    return {name: value for file in Checkpoint("", folder).weight_files() for name, value in load_file(file).items()}


def test_listing_the_families_needs_no_torch():
    code = "import sys, triptych_cli.tiny; assert not {'torch', 'transformers'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("family", every(chats=None))
def test_transformers_loads_it_whole(written, family):
    folder = written(family)
    config = transformers.AutoConfig.from_pretrained(folder)
    model, problems = getattr(transformers, config.architectures[0]).from_pretrained(folder, output_loading_info=True)
    assert not any(problems.values())
    assert len(transformers.AutoTokenizer.from_pretrained(folder)) <= model.get_input_embeddings().num_embeddings

    stored = tensors(folder)
    is_whisper = family == "whisper"
    assert {value.dtype for value in stored.values() if value.dim() > 1} == {
        torch.float32 if is_whisper else torch.bfloat16
    }
    assert len(Checkpoint("", folder).weight_files()) > 1 or is_whisper
    assert any("lm_head" in name for name in stored) == (
        model.get_output_embeddings().weight is not model.get_input_embeddings().weight
    )
    assert sum(file.stat().st_size for file in folder.iterdir()) < 6e6


@pytest.mark.parametrize("family", [*QWEN_VL, "qwen2-audio", "mllama", "whisper"])
def test_the_tokenizer_file_agrees_with_transformers(written, family):
    text = "The cat sat.\n\n 2024 cafe\u0301<|im_end|><|image|><|0.02|>"
    folder = written(family)
    expected = transformers.AutoTokenizer.from_pretrained(folder).encode(text)
    assert Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids == expected


def test_the_seed_decides_the_weights(written, tmp_path):
    same, other = (tiny.write("mllama", tmp_path / "new" / str(seed), seed) for seed in (0, 1))
    first, second, third = (Checkpoint("", folder).fingerprint for folder in (written("mllama"), same, other))
    assert first == second != third


def test_what_is_there_is_left_alone(tmp_path):
    (file := tmp_path / "notes").write_text("mine")
    for target in (tmp_path, file, tmp_path / "new" / ".."):
        with pytest.raises(StartupError, match="is not an empty folder"):
            tiny.write("llama", target)
    with pytest.raises(StartupError, match=r"cannot write .*: Not a directory"):
        tiny.write("llama", file / "inside")
    with pytest.raises(StartupError, match="choose from smolvlm"):
        tiny.write("unheard-of", tmp_path / "new")
    assert list(tmp_path.iterdir()) == [file]
    assert file.read_text() == "mine"


@pytest.mark.parametrize("target", [".", "new/deeper"])
def test_a_full_disk_leaves_nothing_behind(tmp_path, monkeypatch, target):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(qwen_vl, "write_shards", fail)
    with pytest.raises(StartupError, match=r"cannot write .*: No space left on device"):
        tiny.write("qwen2-vl", tmp_path / target)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("family", [*QWEN_VL, "qwen2-audio", "mllama"])
def test_tensor_names_are_the_releases(written, family):
    expected = set(checkpoints.require_real_file(family, "tensor_names.txt").read_text().split())
    if family in ("qwen2-vl", "qwen3-vl"):  # Tied, as their small releases are.
        expected.discard("lm_head.weight")
    assert {re.sub(r"(layers|blocks|list)\.\d+", r"\1.N", name) for name in tensors(written(family))} == expected


@pytest.mark.slow
@pytest.mark.parametrize("family", [*QWEN_VL, "mllama"])
def test_templates_render_as_the_releases(written, family):
    def render(file, messages, reply):
        template = json.loads(file)["chat_template"]
        try:
            return render_jinja_template([messages], chat_template=template, add_generation_prompt=reply, bos_token="^")
        except jinja2.TemplateError as error:
            return type(error)

    real = checkpoints.require_real_file(family, "chat_template.json").read_text()
    ours = (written(family) / "chat_template.json").read_text()
    assert "hello" in render(real, [{"role": "user", "content": "hello"}], True)[0][0]  # Or equal errors would pass.
    text = {"type": "text", "text": " a\n"}
    contents = ["", " b\n", [text, text], [text, {"type": "image"}, {"type": "video"}, text]]
    turns = [{"role": role, "content": content} for role in ("system", "user", "assistant") for content in contents]
    for count, reply in itertools.product((1, 2, 3), (False, True)):
        for messages in map(list, itertools.product(turns, repeat=count)):
            assert render(ours, messages, reply) == render(real, messages, reply), messages


@pytest.mark.parametrize(("family", "kind"), MEDIA)
def test_media_changes_the_logits(written, family, kind):
    folder = written(family)
    one, other = (oracle.logits(folder, oracle.inputs(folder, [medium(kind, seed), "What?"]))[-1] for seed in (0, 1))
    assert (one - other).abs().max() > 0.1


@pytest.mark.parametrize(
    ("family", "kind"), [*MEDIA, *(pytest.param(*each.values, None, marks=each.marks) for each in every())]
)
def test_the_oracle_agrees_with_generate(written, family, kind):
    folder = written(family)
    parts = ["the cat", medium(kind, 0), "sat", medium(kind, 1)] if kind else ["the cat"]
    model_inputs = oracle.inputs(folder, parts, system=None if kind else "Be brief.")
    options = {"do_sample": False, "max_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True}
    output = oracle.model(folder).generate(**model_inputs, **options)
    answer = output.sequences[0, model_inputs["input_ids"].shape[1] :].tolist()
    torch.testing.assert_close(oracle.logits(folder, model_inputs, answer), torch.cat(output.logits), atol=1e-4, rtol=0)


def test_a_placeholder_in_the_answer_is_text(written):
    folder = written("qwen2-vl")
    answer = [oracle.model(folder).config.image_token_id, 5]
    assert len(oracle.logits(folder, oracle.inputs(folder, [pictures.CAT]), answer)) == 2


@pytest.mark.parametrize(("samples", "rows"), [(321, 1), (480320, 750), (480321, 751), (720000, 1125)])
def test_long_audio_is_one_run_of_rows(written, samples, rows):
    folder = written("qwen2-audio")
    model_inputs = oracle.inputs(folder, [oracle.Audio(tone(0, samples))])
    tokens = model_inputs["input_ids"][0]
    assert f"Audio 1: <|audio_bos|>{'<|AUDIO|>' * rows}<|audio_eos|>\n" in oracle.processor(folder).decode(tokens)
    assert len(oracle.logits(folder, model_inputs)) == len(tokens)


def test_whisper_hears_and_keeps_time(written):
    folder = written("whisper")
    config = oracle.model(folder).generation_config
    start = [config.decoder_start_token_id, oracle.whisper_language(folder, tone(0)), config.task_to_id["transcribe"]]
    assert start[1] in config.lang_to_id.values()
    one, other = (oracle.whisper_logits(folder, tone(seed, 160000), start) for seed in (0, 1))
    assert (one - other).abs().max() > 0.1

    first_timestamp = config.no_timestamps_token_id + 1
    allowed = oracle.whisper_logits(folder, tone(0), start)[-1, first_timestamp : first_timestamp + 51]
    tokens = oracle.whisper_tokens(folder, tone(0), max_new_tokens=8)
    assert tokens[0] == first_timestamp + allowed.argmax()
    assert len(tokens) == 8 or tokens[-1] == config.eos_token_id
