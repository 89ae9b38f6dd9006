"""Llama 3.2 Vision 90B on eight cards, as far as the meta device shows it: shapes, types, bytes and collectives."""

from types import SimpleNamespace

import pytest
import torch
import transformers

from support.decoders import chunk
from support.plans import LLAMA_VISION_90B, config_folder, planned
from triptych_common.settings import GIB, LlmSettings
from triptych_kernels.tensors import _Entry
from triptych_kernels.weights import Weights
from triptych_llm.layers.parallel import TensorParallel
from triptych_llm.layers.scope import Scope
from triptych_llm.models.mllama import Mllama
from triptych_llm.worker import sizing
from triptych_llm.worker.layout import CrossView, Layout
from triptych_llm.worker.model_runner import MediaEmbeddings, ModelRunner

NUM_RANKS = 8
IMAGE_ROWS = 4 * 1601


class EmptyWeights(Weights):
    """The decoder's tensors, with no values but the gates'. It counts what is read."""

    def __init__(self, shapes):
        super().__init__([])
        self._entries |= {name: _Entry(None, shape, "BF16") for name, shape in shapes.items()}
        self.read_bytes = 0

    def part(self, name, index):
        self.read.add(name)
        device = "cpu" if name.endswith("_gate") else "meta"
        tensor = torch.zeros(self.shape(name), dtype=torch.bfloat16, device=device)[index]
        self.read_bytes += tensor.nbytes
        return tensor


class Launches:
    """Stands in for a Triton kernel, which takes only pointers."""

    def __getitem__(self, grid):
        assert all(grid)
        return self

    def __call__(self, *arguments, **constants):
        assert all(each.is_meta and each.is_contiguous() for each in arguments if torch.is_tensor(each))


@pytest.fixture
def kernels(monkeypatch):
    pytest.importorskip("triton")
    from triptych_kernels.cuda import attention, backend, elementwise

    for name in ("rms_norm", "rms_norm_heads", "glu", "rotate_and_store"):
        monkeypatch.setattr(elementwise, name, Launches())
    for name in ("attend", "merge_splits"):
        monkeypatch.setattr(attention, name, Launches())
    kernels = backend.TritonKernels(torch.device("meta"), torch.bfloat16)
    monkeypatch.setattr(kernels, "upload", lambda tensor: tensor.to(kernels.device))
    return kernels


def noting(rank, calls):
    """Collectives that note their tensors. NCCL needs those contiguous, and alike on all ranks."""

    def note(name, tensor):
        assert tensor.is_meta and tensor.is_contiguous() and tensor.dtype == torch.bfloat16
        calls.append((name, *tensor.shape))
        return tensor

    return TensorParallel(rank, NUM_RANKS, lambda x: note("sum", x), lambda x: note("gather", x).repeat(1, NUM_RANKS))


@pytest.mark.slow
def test_each_of_eight_ranks_holds_what_is_planned_and_makes_the_same_collectives(kernels, tmp_path):
    folder = config_folder(tmp_path, LLAMA_VISION_90B)
    plan = planned(folder, f"-tp {NUM_RANKS} --gpu H100")
    config = transformers.AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        tensors = transformers.MllamaForConditionalGeneration(config).state_dict()
    shapes = {name: each.shape for name, each in tensors.items() if "language_model" in name or "lm_head" in name}

    for rank, device in enumerate(plan["devices"]):
        calls = []
        weights = EmptyWeights(shapes)
        decoder = Mllama(config, Scope(weights, kernels, noting(rank, calls)))
        assert weights.read == set(shapes) and weights.read_bytes == device["decoder_weight_bytes"]
        assert decoder.cache_spec.token_bytes(2) == plan["kv_bytes_per_token"]

        # An image and 9 tokens in the cache's last blocks, beside a decode of text.
        runner = ModelRunner(decoder, plan["kv_cache_blocks"], 16)
        views = [CrossView(2, range(IMAGE_ROWS))]
        layout = Layout.for_cross_attention(IMAGE_ROWS, 16, decoder.cache_spec.cross_packing, views)
        media = [MediaEmbeddings(range(IMAGE_ROWS), torch.empty(IMAGE_ROWS, 8192, device="meta"))]
        blocks = range(runner.total_blocks - layout.cross_slots // 16 - 1, runner.total_blocks)
        image = chunk(0, [0] * (layout.cross_len + 9), blocks, True, layout, media)
        logits = runner.execute([image, chunk(6000, [5], range(376))])

        assert (logits.shape, logits.dtype) == ((2, 128256), torch.float32)
        layers = [("sum", 7 if layer % 5 == 3 else 10, 8192) for layer in range(100) for _ in ("attention", "mlp")]
        assert calls == [("sum", 10, 8192), *layers, ("gather", 2, 128256 // NUM_RANKS)]


def test_a_rank_leaves_room_for_nccl_within_its_share_of_the_card(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (55 * GIB, 80 * GIB))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(uuid="card"))
    monkeypatch.setattr(torch.cuda, "max_memory_reserved", lambda _: 22 * GIB)
    alone, rank = (sizing._left_on_gpu("cuda", LlmSettings(tensor_parallel_size=size), {}) for size in (1, NUM_RANKS))
    assert alone - rank == GIB
