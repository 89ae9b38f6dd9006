"""Whole tiny models on each backend against transformers. No gRPC or FFmpeg, so these run wherever the kernels do."""

import io
import re

import numpy as np
import pytest
import torch
from PIL import Image
from transformers import AutoConfig

from support import checkpoints, oracle, pictures
from support.backends import BACKENDS, assert_close, make_kernels
from triptych_common.media import Detail, Size
from triptych_common.models.checkpoint import Checkpoint
from triptych_common.models.families import family_of, media_processor
from triptych_common.settings import LlmSettings
from triptych_encoder.towers import load_tower
from triptych_kernels.weights import Weights
from triptych_llm.inputs.layout import Layout, View
from triptych_llm.loading import load_model
from triptych_llm.models import load_decoder
from triptych_llm.request import MediaPart, Message, Request
from triptych_llm.worker import model_runner as runner_module
from triptych_llm.worker.model_runner import ModelRunner, Piece, Rows

LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
YARN = {"factor": 4.0, "original_max_position_embeddings": 256}
TEXT_MODELS = {
    "llama3": ("llama", {"rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5, **LLAMA3}, "head_dim": 32}),
    "llama-biased": ("llama", {"attention_bias": True, "mlp_bias": True, "dtype": torch.float32}),
    "qwen2-tied": ("qwen2", {"tie_word_embeddings": True, "dtype": torch.float16}),
    "qwen2-yarn": ("qwen2", {"rope_parameters": {"rope_type": "yarn", "rope_theta": 1e6, **YARN}}),
}
SOUND = oracle.Audio(np.random.default_rng(0).normal(0, 0.1, 9000).astype(np.float32))
IMAGES = [pictures.noise(0, 100, 30), pictures.noise(1, 20, 30)]
MEDIA = dict.fromkeys(("smolvlm", "qwen2-vl", "qwen2.5-vl", "qwen3-vl", "mllama"), IMAGES) | {"qwen2-audio": [SOUND]}


class Source:
    def __init__(self, item):
        self._item = item if item is SOUND else Image.open(io.BytesIO(item))
        self.original = Size(samples=len(item.samples)) if item is SOUND else Size(*self._item.size)

    def picture(self, frame=0):
        return self._item

    def samples(self, window):
        return self._item.samples[window.start : window.stop]


def load(folder):
    checkpoint = Checkpoint("tiny", folder)
    return checkpoint, AutoConfig.from_pretrained(folder), Weights(checkpoint.weight_files())


def encode(folder, kernels, sources, sizes):
    """Each item's rows, from one batch."""
    checkpoint, config, weights = load(folder)
    tower = load_tower(family_of(checkpoint), config, media_processor(checkpoint), weights, kernels)
    counts = [tower.embeddings_per_tile(size) for size in sizes]
    tiles = [
        tile for s, size, n in zip(sources, sizes, counts, strict=True) for tile in tower.cut(s, size, range(len(n)))
    ]
    return torch.cat(tower.run(tiles, lambda: True)).split([sum(rows) for rows in counts])


def check_decoder(folder, kernels, tokens, expected, rows=(), layout=None):
    """Two copies of the prompt, out of step, so that prefill chunks and decodes share batches."""
    _, config, weights = load(folder)
    layout = layout or Layout()
    runner, tokens = ModelRunner(load_decoder(config, weights, kernels), 200, 16), [0] * layout.cross_len + tokens
    n, tables, done = len(tokens), (range(199, 99, -1), range(100)), (0, 0)
    for ends in ((n - 10, 3), (n - 9, n - 2), (n - 1, n - 1), (n, n)):
        spans = zip(done, ends, tables, strict=True)
        pieces = [Piece(a, tokens[a:b], blocks, rows, b > layout.cross_len, layout) for a, b, blocks in spans]
        due = [end - 1 - layout.cross_len for end in ends if end > layout.cross_len]
        assert_close(runner.execute(pieces), expected[due], kernels.dtype, slack=5)
        done = ends


@pytest.mark.parametrize("name", TEXT_MODELS)
def test_text_model(tmp_path, name):
    model_type, options = TEXT_MODELS[name]
    folder, tokens = checkpoints.write_text_model(tmp_path, model_type, **options), torch.arange(30, 110)
    check_decoder(folder, make_kernels("cpu"), tokens.tolist(), oracle.logits(folder, {"input_ids": tokens[None]}))


@pytest.mark.parametrize("backend", [*BACKENDS, "reference-float16"])
@pytest.mark.parametrize("family", MEDIA)
def test_chat_model(tiny, family, backend):
    if backend == "interpreted-float32" and family != "smolvlm":
        pytest.skip("the interpreter is slow, and float16 runs the same code")
    folder, kernels, sources = tiny(family), make_kernels(backend), [Source(item) for item in MEDIA[family]]
    parts = [MediaPart(source.original.modality, b"", Detail.HIGH, "") for source in sources]
    request = Request((Message("user", (*parts, "What is it?")),))
    prompts = load_model(LlmSettings(device="cpu", kv_cache_memory=1 << 24), load(folder)[0]).task.prompts
    prompt = prompts.build(request, prompts.outline(request), [source.original for source in sources])
    embeddings = encode(folder, kernels, sources, [item.size for item in prompt.media])
    rows = [Rows(item.places, each) for item, each in zip(prompt.media, embeddings, strict=True)]
    expected = oracle.logits(folder, oracle.inputs(folder, [*MEDIA[family], "What is it?"]))
    check_decoder(folder, kernels, prompt.tokens, expected, rows, prompt.layout)


@pytest.mark.parametrize("backend", [*BACKENDS, "reference-float16"])
def test_whisper(tiny, backend):
    folder, kernels, source, tokens = tiny("whisper"), make_kernels(backend), Source(SOUND), list(range(300, 314))
    (embeddings,) = encode(folder, kernels, [source], [source.original])
    expected, layout = oracle.whisper_logits(folder, SOUND.samples, tokens), Layout(1504, [View(0, range(1500))])
    check_decoder(folder, kernels, tokens, expected, [Rows(range(1500), embeddings)], layout)


@pytest.mark.parametrize("backend", ["interpreted-float32", pytest.param("gpu-float32", marks=pytest.mark.gpu)])
def test_replayed_steps(tiny, monkeypatch, backend):
    """With no GPU, a recording is the work itself, which likewise sees only what is copied into its buffers."""
    folder, kernels, recorded = tiny("llama"), make_kernels(backend), []
    record = runner_module.CudaRecorder() if kernels.device.type == "cuda" else lambda work: work
    monkeypatch.setattr(runner_module, "CudaRecorder", lambda: lambda work: recorded.append(work) or record(work))
    runner, tokens = (
        ModelRunner(load_decoder(*load(folder)[1:], kernels), 8, 16, True),
        torch.arange(30, 110).view(4, 20),
    )
    expected = [oracle.logits(folder, {"input_ids": row[None]}) for row in tokens]
    done, blocks = [15, 3, 9, 1], [(2 * i, 2 * i + 1) for i in range(4)]
    runner.execute([Piece(0, tokens[i, : done[i]].tolist(), blocks[i], (), False) for i in range(4)])
    for members in ((0, 1, 2), (3, 2, 1, 0), (1,), (2, 0, 3), (0,)):
        logits = runner.execute([Piece(done[i], [int(tokens[i, done[i]])], blocks[i], (), True) for i in members])
        assert_close(logits, torch.stack([expected[i][done[i]] for i in members]), kernels.dtype, slack=5)
        done = [count + (i in members) for i, count in enumerate(done)]
    assert len(recorded) == 2


@pytest.mark.gpu
def test_a_step_never_waits_for_the_gpu(tiny):
    runner = ModelRunner(load_decoder(*load(tiny("llama"))[1:], make_kernels("gpu-float16")), 8, 16, True)
    steps = [[Piece(0, [40] * 9, [0], (), True)], [Piece(9, [40], [0], (), True)]]
    first = [runner.execute(step).cpu() for step in steps]
    torch.cuda.set_sync_debug_mode("error")
    try:
        again = [runner.execute(step) for step in steps]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_close(torch.cat(again), torch.cat(first), torch.float16)


@pytest.mark.parametrize("family", [*MEDIA, "whisper"])
def test_each_tensor_is_claimed_by_exactly_one_service(tiny, family):
    (checkpoint, config, towers), (_, _, decoders) = load(tiny(family)), load(tiny(family))
    load_tower(family_of(checkpoint), config, media_processor(checkpoint), towers, make_kernels("reference-float32"))
    load_decoder(config, decoders, make_kernels("reference-float32"))
    claimed = towers.read | decoders.read
    assert not towers.read & decoders.read and claimed == set(towers.names)
    if real := checkpoints.real_file(family, "tensor_names.txt"):  # The tiny Qwen2-VL and Qwen3-VL tie their heads.
        numberless = {re.sub(r"(layers|blocks|list)\.\d+", r"\1.N", name) for name in claimed}
        assert set(real.read_text().split()) - {"lm_head.weight"} == numberless - {"lm_head.weight"}
