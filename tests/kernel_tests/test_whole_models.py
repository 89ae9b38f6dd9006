"""Whole tiny models on each backend against transformers. No gRPC or FFmpeg, so these run wherever the kernels do."""

import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from support import checkpoints, oracle, towers
from support.backends import BACKENDS, FALLBACK, assert_close, make_kernels
from support.decoders import chunk, load_decoder, open_folder
from support.families import TABLE, every
from support.towers import IMAGES, SOUND, Source, item_of, run_tower
from triptych_common.media import Detail, Size
from triptych_common.models.families import family_of, media_processor
from triptych_common.settings import LlmSettings
from triptych_encoder.towers import load_tower
from triptych_llm import models
from triptych_llm.inputs.prompt import Prompt
from triptych_llm.layers.scope import Scope
from triptych_llm.loading import load_model
from triptych_llm.request import MediaPart, Message, Request
from triptych_llm.worker import model_runner
from triptych_llm.worker.layout import CrossView, Layout
from triptych_llm.worker.model_runner import MediaEmbeddings, ModelRunner
from triptych_llm.worker.pending_tokens import PendingToken

LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
YARN = {"factor": 4.0, "original_max_position_embeddings": 256}
WINDOW = {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1}  # In the second layer only.
TEXT_MODELS = {
    "llama3": ("llama", {"rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5, **LLAMA3}, "head_dim": 32}),
    "llama-biased": ("llama", {"attention_bias": True, "mlp_bias": True, "dtype": torch.float32}),
    "qwen2-tied": ("qwen2", {"tie_word_embeddings": True, "dtype": torch.float16}),
    "qwen2-window": ("qwen2", WINDOW),
    "qwen2-yarn": ("qwen2", {"rope_parameters": {"rope_type": "yarn", "rope_theta": 1e6, **YARN}}),
}
INTERPRETED = ("interpreted-float32", "interpreted-float16")
EVERY_BACKEND = [
    *(pytest.param(each, marks=pytest.mark.slow) if each in INTERPRETED else each for each in BACKENDS),
    "reference-float16",
    FALLBACK,
]


def build_prompt(folder, parts):
    """The prompt of one user message, whose parts are strings and Sources."""
    content = [p if isinstance(p, str) else MediaPart(p.original.modality, b"", Detail.HIGH, "") for p in parts]
    request = Request((Message("user", tuple(content)),))
    prompts = load_model(LlmSettings(device="cpu", kv_cache_memory=1 << 24), open_folder(folder)[0])[0].task.prompts
    outline, originals = prompts.outline(request), [p.original for p in parts if isinstance(p, Source)]
    return prompts.build(request, outline, originals) if originals else Prompt(outline.token_ids)


def encode(folder, kernels, sources, sizes):
    """Each item's embeddings, from one batch."""
    return run_tower(towers.load_tower(folder, kernels), sources, sizes)


def check_decoder(folder, kernels, tokens, expected, media=(), layout=None):
    """Two copies of the prompt, out of step, so that prefill chunks and decodes share batches."""
    layout = layout or Layout()
    runner = ModelRunner(load_decoder(folder, kernels), 200, 16)
    tokens = [0] * layout.cross_len + tokens
    n = len(tokens)
    tables = range(199, 99, -1), range(100)
    slack = 5 if kernels.dtype == torch.float32 else 10  # transformers' own float16 is up to 6 tolerances off here.
    if kernels.dtype == torch.bfloat16 and any(".experts." in name for name in open_folder(folder)[2].names):
        slack *= 3  # Its rounding sends a token in fifty to another expert.
    done = 0, 0
    for ends in ((n - 10, 3), (n - 9, n - 2), (n - 1, n - 1), (n, n)):
        spans = zip(done, ends, tables, strict=True)
        chunks = [chunk(a, tokens[a:b], blocks, b > layout.cross_len, layout, media) for a, b, blocks in spans]
        due = [end - 1 - layout.cross_len for end in ends if end > layout.cross_len]
        assert_close(runner.execute(chunks), expected[due], kernels.dtype, slack)
        done = ends


@pytest.mark.parametrize("name", TEXT_MODELS)
def test_text_model(tmp_path, name):
    model_type, options = TEXT_MODELS[name]
    folder, tokens = checkpoints.write_text_model(tmp_path, model_type, **options), torch.arange(30, 110)
    check_decoder(folder, make_kernels("cpu"), tokens.tolist(), oracle.logits(folder, {"input_ids": tokens[None]}))


@pytest.mark.parametrize("backend", EVERY_BACKEND)
@pytest.mark.parametrize("family", every())
def test_chat_model(tiny, family, backend):
    if backend == "interpreted-float32" and family != "smolvlm":
        pytest.skip("the interpreter is slow, and float16 runs the same code")
    if backend in INTERPRETED and family in ("gemma4", "gemma4-moe"):
        pytest.skip("its smallest image would take a minute, and test_gemma.py interprets its decoder")
    folder, kernels, takes = tiny(family), make_kernels(backend), TABLE[family].media
    images = IMAGES[1:] if backend in INTERPRETED and not TABLE[family].quick else IMAGES
    items = [*(images if "image" in takes else ()), *([SOUND] if "audio" in takes else ())]
    opening, question = (["Look:"], "What is it, do you think?") if items else ([], "What is a cat, do you think?")
    sources = [Source(item) for item in items]
    prompt = build_prompt(folder, [*opening, *sources, question])
    embeddings = encode(folder, kernels, sources, [item.size for item in prompt.media]) if items else []
    media = [MediaEmbeddings(item.token_indices, each) for item, each in zip(prompt.media, embeddings, strict=True)]
    expected = oracle.logits(folder, oracle.inputs(folder, [*opening, *items, question]))
    check_decoder(folder, kernels, prompt.token_ids, expected, media, prompt.layout)


@pytest.mark.parametrize("backend", EVERY_BACKEND)
def test_whisper(tiny, backend):
    folder, kernels, source, tokens = tiny("whisper"), make_kernels(backend), Source(SOUND), list(range(300, 314))
    (embeddings,) = encode(folder, kernels, [source], [source.original])
    expected, layout = (
        oracle.whisper_logits(folder, SOUND.samples, tokens),
        Layout(1504, 1, [CrossView(0, range(1500))]),
    )
    check_decoder(folder, kernels, tokens, expected, [MediaEmbeddings(range(1500), embeddings)], layout)


def edited(folder, copy, edit):
    """A copy of a checkpoint. `edit` is called with each tensor's name and value, and may change the value in place."""
    for file in shutil.copytree(folder, copy).glob("*.safetensors"):
        tensors = {name: value.clone() for name, value in load_file(file).items()}
        for name, value in tensors.items():
            edit(name, value)
        save_file(tensors, file, {"format": "pt"})
    return copy


def test_mllamas_intermediate_features_are_the_inputs_of_their_blocks(tiny, tmp_path):
    """The last listed block is 2. With the final features projected away, block 1 matters and block 2 does not."""

    def without_block(number):
        def edit(name, value):
            if name == "multi_modal_projector.weight":
                value[:, :48] = 0
            if name.startswith(f"vision_model.transformer.layers.{number}."):
                value.zero_()

        folder = edited(tiny("mllama"), tmp_path / str(number), edit)
        return encode(folder, make_kernels("reference-float32"), [Source(IMAGES[0])], [Size(112, 56)])[0]

    assert torch.equal(without_block(2), whole := without_block(None))
    assert not torch.allclose(without_block(1), whole, atol=0.01)
    assert len(whole) == 2 * 17


def test_text_before_mllamas_first_image_is_computed_as_if_there_were_none(tiny):
    folder, kernels, source = tiny("mllama"), make_kernels("cpu"), Source(IMAGES[0])
    parts = ["First read this.", IMAGES[0], "Now look."]
    prompt = build_prompt(folder, [parts[0], source, parts[2]])
    (embeddings,) = encode(folder, kernels, [source], [prompt.media[0].size])
    before = prompt.token_ids[: prompt.token_ids.index(oracle.model(folder).config.image_token_index)]
    runner = ModelRunner(load_decoder(folder, kernels), 16, 16)
    alone = runner.execute([chunk(0, before, range(8))])
    media = [MediaEmbeddings(prompt.media[0].token_indices, embeddings)]
    tokens = [0] * prompt.layout.cross_len + before
    assert torch.equal(runner.execute([chunk(0, tokens, range(8, 16), True, prompt.layout, media)]), alone)
    assert_close(alone[0], oracle.logits(folder, oracle.inputs(folder, parts))[len(before) - 1], kernels.dtype, slack=5)


@pytest.mark.parametrize(
    "backend",
    [
        "reference-float16",
        pytest.param("interpreted-float16", marks=pytest.mark.slow),
        pytest.param("gpu-float16", marks=pytest.mark.gpu),
    ],
)
@pytest.mark.parametrize(
    ("family", "mlp", "up_proj", "down_proj"),
    [
        ("qwen2.5-vl", "visual.blocks.3.mlp.", ("gate_proj", "up_proj"), "down_proj"),
        ("qwen2-audio", "audio_tower.layers.0.", ("fc1",), "fc2"),
        ("whisper", "model.encoder.layers.0.", ("fc1",), "fc2"),
    ],
    ids=["qwen2.5-vl", "qwen2-audio", "whisper"],
)
def test_a_block_that_overflows_float16_is_clamped(tiny, tmp_path, backend, family, mlp, up_proj, down_proj):
    """Two channels pass 65,504, one in each direction. They dwarf the rest, so after a norm their size is no matter."""

    def edit(name, value):
        if name in (f"{mlp}{module}.bias" for module in up_proj):
            value[0] = 100
        if name == f"{mlp}{down_proj}.weight":
            value[:, 0] = 0
            value[:2, 0] = torch.tensor([4000, -4000])

    folder = edited(tiny(family), tmp_path / "edited", edit)
    source = Source(item_of(family))
    size = media_processor(open_folder(folder)[0]).sizes(source.original, Detail.HIGH)[0]
    (expected,) = encode(folder, make_kernels("reference-float32"), [source], [size])
    (actual,) = encode(folder, make_kernels(backend), [source], [size])
    assert_close(actual, expected, torch.float16, slack=5)


@pytest.mark.parametrize("options", [{}, WINDOW], ids=["full", "window"])
@pytest.mark.parametrize(
    "backend",
    [pytest.param("interpreted-float32", marks=pytest.mark.slow), pytest.param("gpu-float32", marks=pytest.mark.gpu)],
)
def test_replayed_steps(tmp_path, monkeypatch, backend, options):
    """With no GPU, a recording is the work itself, which likewise sees only what is copied into its buffers."""
    folder = checkpoints.write_text_model(tmp_path, "qwen2", **options)
    kernels = make_kernels(backend)
    recorded = []
    record = model_runner.CudaRecorder() if kernels.device.type == "cuda" else lambda work: work
    monkeypatch.setattr(model_runner, "CudaRecorder", lambda: lambda work: recorded.append(work) or record(work))
    runner, tokens = (
        ModelRunner(load_decoder(folder, kernels), 8, 16, True),
        torch.arange(30, 110).view(4, 20),
    )
    expected = [oracle.logits(folder, {"input_ids": row[None]}) for row in tokens]
    done, blocks = [15, 3, 9, 1], [(2 * i, 2 * i + 1) for i in range(4)]
    runner.execute([chunk(0, tokens[i, : done[i]].tolist(), blocks[i], False) for i in range(4)])
    recorded.clear()
    for counts in ({0: 1, 1: 1, 2: 1}, {3: 1, 2: 1, 1: 1, 0: 1}, {1: 1}, {2: 3, 0: 1}, {3: 3}, {0: 1}):
        spans = [(i, done[i], done[i] + count) for i, count in counts.items()]
        inputs = [chunk(start, tokens[i, start:end].tolist(), blocks[i]) for i, start, end in spans]
        drawn = torch.tensor([0, inputs[-1].chunk.token_ids[-1]], device=kernels.device)
        inputs[-1].chunk.token_ids[-1] = 0
        logits = runner.execute([*inputs[:-1], inputs[-1]._replace(pending=PendingToken(drawn, 1))])
        assert_close(logits, torch.stack([expected[i][end - 1] for i, _, end in spans]), kernels.dtype, slack=5)
        done = [count + counts.get(i, 0) for i, count in enumerate(done)]
    assert len(recorded) == 2  # For four tokens and for one, however sequences share them.


@pytest.mark.gpu
def test_a_step_never_waits_for_the_gpu(tiny):
    runner = ModelRunner(load_decoder(tiny("llama"), make_kernels("gpu-float16")), 13, 16, True)
    steps = [[chunk(0, [40] * 200, range(13))], [chunk(200, [40], range(13))]]
    first = [runner.execute(step).cpu() for step in steps]
    torch.cuda.set_sync_debug_mode("error")
    try:
        again = [runner.execute(step) for step in steps]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_close(torch.cat(again), torch.cat(first), torch.float16)


def claimed_tensors(folder):
    """The names that the tower reads, and those that the decoder reads."""
    checkpoint, config, of_tower = open_folder(folder)
    of_decoder = open_folder(folder)[2]
    kernels = make_kernels("reference-float32")
    load_tower(family_of(checkpoint), config, media_processor(checkpoint), of_tower, kernels)
    models.load_decoder(family_of(checkpoint), config, Scope(of_decoder, kernels))
    return of_tower.read, of_decoder.read


@pytest.mark.parametrize("family", every("media", chats=None))
def test_each_tensor_is_claimed_by_exactly_one_service(tiny, family):
    of_tower, of_decoder = claimed_tensors(tiny(family))
    stored = {name for name in open_folder(tiny(family))[2].names if not name.startswith("mtp.")}  # Qwen3.5's drafts.
    assert not of_tower & of_decoder and of_tower | of_decoder == stored


@pytest.mark.parametrize("family", ["qwen2-vl", "qwen2.5-vl", "qwen3-vl", "qwen2-audio", "mllama"])
def test_the_claimed_tensors_are_those_of_the_real_release(tiny, family):
    real = set(checkpoints.require_real_file(family, "tensor_names.txt").read_text().split())
    claimed = {
        re.sub(r"(layers|blocks|list)\.\d+", r"\1.N", name) for name in set.union(*claimed_tensors(tiny(family)))
    }
    assert real - {"lm_head.weight"} == claimed - {"lm_head.weight"}  # The tiny Qwen2-VL and Qwen3-VL tie their heads.
