"""Qwen3, Mistral and the mixtures of experts at their real sizes, with the Triton backend on the meta device.

A meta tensor has no values. So a step that runs here never waits for the card, and can be recorded as a graph.
"""

import pytest
import torch
import transformers

from support.decoders import chunk
from support.plans import config_folder, planned
from triptych_cli.tiny.qwen3 import with_expert_modules
from triptych_common.models.families import FAMILIES
from triptych_kernels.tensors import _Entry
from triptych_kernels.weights import Weights
from triptych_llm.layers.parallel import TensorParallel
from triptych_llm.layers.scope import Scope
from triptych_llm.models import load_decoder
from triptych_llm.worker.model_runner import ModelRunner

pytestmark = pytest.mark.slow


def sizes(width, inner, layers, heads, kv_heads, vocab, **more):
    names = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"
    values = dict(zip(names, (width, inner, layers, heads, kv_heads), strict=True))
    return values | {"vocab_size": vocab, "head_dim": 128} | more


EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8}
A3B = sizes(2048, 6144, 48, 32, 4, 151936, moe_intermediate_size=768, **EXPERTS)
A22B = sizes(4096, 12288, 94, 64, 4, 151936, moe_intermediate_size=1536, **EXPERTS)
# Each one's architecture, model type and sizes, its ranks, and its decoder's billions of parameters.
RELEASES = {
    "Qwen3-8B": ("Qwen3ForCausalLM", "qwen3", sizes(4096, 12288, 36, 32, 8, 151936), 1, 8.2),
    "Mistral-7B": ("MistralForCausalLM", "mistral", sizes(4096, 14336, 32, 32, 8, 32000), 2, 7.2),
    "Ministral-3-8B": ("Ministral3ForCausalLM", "ministral3", sizes(4096, 14336, 34, 32, 8, 131072), 1, 8.5),
    "Qwen3-30B-A3B": ("Qwen3MoeForCausalLM", "qwen3_moe", A3B, 1, 30.5),
    "Qwen3-VL-235B-A22B": ("Qwen3VLMoeForConditionalGeneration", "qwen3_vl_moe", {"text_config": A22B}, 8, 235.1),
}


class ShapesOnly(Weights):
    """It counts the bytes that are read."""

    def __init__(self, tensors):
        super().__init__([])
        self._entries |= {name: _Entry(None, list(each.shape), "BF16") for name, each in tensors.items()}
        self.read_bytes = 0

    def part(self, name, index):
        self.read.add(name)
        part = torch.empty(self.shape(name), dtype=torch.bfloat16, device="meta")[index]
        self.read_bytes += part.nbytes
        return part


@pytest.fixture
def kernels(monkeypatch):
    triton = pytest.importorskip("triton")
    from triptych_kernels.cuda.backend import TritonKernels

    def launcher(kernel, grid):
        def launch(*arguments, **constants):
            assert all(grid) and all(
                each.is_meta and each.is_contiguous() for each in filter(torch.is_tensor, arguments)
            )

        return launch

    monkeypatch.setattr(triton.runtime.KernelInterface, "__getitem__", launcher)
    kernels = TritonKernels(torch.device("meta"), torch.bfloat16)
    monkeypatch.setattr(kernels, "upload", lambda tensor: tensor.to(kernels.device))
    return kernels


@pytest.mark.parametrize("release", RELEASES)
def test_the_last_rank_reads_what_is_planned_and_runs(kernels, tmp_path, release):
    architecture, model_type, settings, num_ranks, billions = RELEASES[release]
    folder = config_folder(tmp_path, {"architectures": [architecture], "model_type": model_type, **settings})
    config = transformers.AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        whole = getattr(transformers, architecture)(config).state_dict()
    tensors = {name: each for name, each in whole.items() if ".visual." not in name}
    assert round(sum(map(torch.numel, tensors.values())) / 1e9, 1) == billions
    if model_type == "qwen3_vl_moe":
        weights = ShapesOnly({name: each.mT if ".experts." in name else each for name, each in tensors.items()})
    else:
        weights = ShapesOnly(with_expert_modules(tensors))

    parallel = TensorParallel(num_ranks - 1, num_ranks, all_gather=lambda x: x.repeat(1, num_ranks))
    decoder = load_decoder(FAMILIES[architecture], config, Scope(weights, kernels, parallel))
    logits = ModelRunner(decoder, 8, 16).execute([chunk(0, [5] * 40, range(4)), chunk(20, [5], range(4, 8))])

    assert logits.shape == (2, config.get_text_config().vocab_size)
    plan = planned(folder, f"-tp {num_ranks} --gpu H200 --prompt-tokens 9")
    assert weights.read_bytes == plan["devices"][num_ranks - 1]["decoder_weight_bytes"]
