"""Decoders with LoRA adapters, against peft."""

import copy
import dataclasses
import functools
import math

import pytest
import torch

from support import checkpoints, oracle
from support.adapters import adapted_model, edit_tensors, linear_modules, read_adapters, write_adapter
from support.backends import TWIN, assert_close, backends, make_kernels
from support.decoders import chunk, is_fused, load_decoder, on_ranks
from support.quantized import EVERY_LINEAR, quantize
from triptych_kernels import CannotLoad
from triptych_kernels.reference import ReferenceKernels
from triptych_kernels.tensors import Tensors
from triptych_llm.layers.adapters import DecoderAdapters
from triptych_llm.layers.parallel import ONE_RANK, TensorParallel
from triptych_llm.worker.cuda_graphs import CudaRecorder
from triptych_llm.worker.layout import CrossView, Layout
from triptych_llm.worker.model_runner import MediaEmbeddings, ModelRunner
from triptych_llm.worker.protocol import PromptToken

TOKENS = list(range(30, 54))
NUM_EMBEDDINGS = 34  # Two tiles of the tiny Llama 3.2 Vision.
FIRST_TO_SEE_THE_IMAGE = 5
STREAMS = (1, 0, 2, 1)  # Their adapters.
FAMILIES = [
    "llama",
    "mllama",
    "whisper",
    *(
        pytest.param(family, marks=pytest.mark.slow)
        for family in ("qwen2", "smolvlm", "qwen2-vl", "qwen2.5-vl", "qwen3-vl", "qwen2-audio")
    ),
]
TRITON = [
    pytest.param("interpreted-float32", marks=pytest.mark.slow),
    pytest.param("gpu-float32", marks=pytest.mark.gpu),
]


class Case:
    """A checkpoint with two adapters. The first adapts all that can be, and the second has gaps and uneven ranks."""

    def __init__(self, base, folder, **options):
        self.base = base
        model = oracle.model(base)
        self._model_type = model.config.model_type
        head = "proj_out" if self._model_type == "whisper" else "lm_head"
        linears = linear_modules(base)
        some = [name for name in linears if name.endswith(("q_proj", "v_proj", "up_proj", "down_proj", "fc2"))]
        uneven = {"rank_pattern": {"v_proj": 19, "down_proj": 1}, "alpha_pattern": {"q_proj": 3}, "use_rslora": True}
        everything = [*linears, head, "embed_tokens"]
        self.folders = {
            "whole": write_adapter(base, folder / "whole", 1, target_modules=everything, **options),
            "uneven": write_adapter(base, folder / "uneven", 2, target_modules=some[1:], lora_alpha=2, **uneven),
        }
        self.adapters = read_adapters(base, **self.folders)
        self._embeddings = torch.randn(NUM_EMBEDDINGS, model.get_input_embeddings().embedding_dim)

    def load(self, kernels, parallel=ONE_RANK, max_loras=None):
        adapters = DecoderAdapters(self.adapters, kernels, max_loras)
        return load_decoder(self.base, kernels, parallel=parallel, adapters=adapters)

    def on_base(self, base):
        """The same adapters and expectations, computed from a checkpoint that stores the same weights otherwise."""
        other = copy.copy(self)
        other.expected = self.expected
        other.base = base
        other.adapters = read_adapters(base, **self.folders)
        return other

    @functools.cached_property
    def expected(self):
        """The logits of each token, [adapters, tokens, vocabulary]."""
        ids = torch.tensor([TOKENS])
        inputs = {"input_ids": ids}
        if self._model_type == "whisper":
            inputs = {"decoder_input_ids": ids, "encoder_outputs": (self._embeddings[None],)}
        if self._model_type == "mllama":
            mask = (torch.arange(len(TOKENS)) >= FIRST_TO_SEE_THE_IMAGE)[None, :, None, None].repeat(1, 1, 1, 2)
            inputs |= {"cross_attention_states": self._embeddings[None], "cross_attention_mask": mask.long()}
        models = [oracle.model(self.base), *(adapted_model(self.base, each) for each in self.folders.values())]
        with torch.no_grad():
            logits = torch.cat([model(**inputs).logits for model in models])
        assert all((logits[a] - logits[b]).abs().amax(1).min() > 0.05 for a, b in ((0, 1), (0, 2), (1, 2)))
        return logits

    def chunk(self, runner, stream, adapter, start, end):
        """The stream's tokens from `start` to `end`. The first chunk has the embeddings that they cross-attend to."""
        spec = runner.decoder.cache_spec
        layout = Layout()
        media = []
        if spec.cross_layers:
            view = CrossView(FIRST_TO_SEE_THE_IMAGE if self._model_type == "mllama" else 0, range(NUM_EMBEDDINGS))
            layout = Layout.for_cross_attention(NUM_EMBEDDINGS, 16, spec.cross_packing, [view])
            media = [MediaEmbeddings(range(NUM_EMBEDDINGS), self._embeddings)]
        first = start and layout.cross_len + start
        tokens = ([0] * layout.cross_len + TOKENS)[first : layout.cross_len + end]
        return chunk(first, tokens, range(8 * stream, 8 * stream + 8), True, layout, media, adapter)

    def run(self, decoder, streams=STREAMS):
        """Streams out of step, so that prefill chunks and decodes share batches. Gives their logits, and peft's."""
        runner = ModelRunner(decoder, 32, 16)
        done = [0] * len(streams)
        actual = []
        expected = []
        for ends in ((14, 3, 7, 1), (15, 22, 8, 20), (23, 23, 23, 23), (24, 24, 24, 24)):
            steps = list(zip(streams, done, ends, strict=False))
            actual.append(runner.execute([self.chunk(runner, stream, *step) for stream, step in enumerate(steps)]))
            expected.append(torch.stack([self.expected[adapter, end - 1] for adapter, _, end in steps]))
            done = ends
        return torch.stack(actual), torch.stack(expected)


@pytest.fixture(scope="module")
def case(tiny, tmp_path_factory):
    return functools.cache(lambda family: Case(tiny(family), tmp_path_factory.mktemp("adapters")))


@pytest.mark.parametrize("backend", ["cpu", "reference-float32"])
@pytest.mark.parametrize("family", FAMILIES)
def test_mixed_batches_give_pefts_logits(case, family, backend):
    assert_close(*case(family).run(case(family).load(make_kernels(backend))), torch.float32, slack=5)


def test_a_head_that_shares_its_tables_factors_gives_pefts_logits(tiny, tmp_path):
    tied = Case(tiny("whisper"), tmp_path, ensure_weight_tying=True)
    assert_close(*tied.run(tied.load(TWIN)), torch.float32, slack=5)


@pytest.mark.parametrize("backend", [*backends(slow="interpreted")[2:], "reference-float16"])
def test_a_card_gives_pefts_logits(case, backend):
    kernels = make_kernels(backend)
    assert_close(*case("mllama").run(case("mllama").load(kernels)), kernels.dtype, slack=8)


def assert_rows_keep_their_bits(own, kernels):
    """Whatever the other rows, fused or not, and for the base's rows also whether there are adapters at all."""
    decoder = own.load(kernels)
    plain = load_decoder(own.base, kernels)
    assert is_fused(decoder) == is_fused(plain)
    mixed, _ = own.run(decoder)
    assert torch.equal(mixed[:, 1], own.run(plain, (0, 0))[0][:, 1])
    assert torch.equal(mixed[:, :1], own.run(decoder, STREAMS[:1])[0])
    decoder.run_layers = TWIN.fuse(decoder.layers, decoder.hidden_size)
    assert torch.equal(mixed, own.run(decoder)[0])


@pytest.mark.parametrize("family", ["llama", "mllama", "whisper"])
def test_on_the_cpu_no_bit_depends_on_the_other_rows_or_on_fusion(case, family):
    assert_rows_keep_their_bits(case(family), make_kernels("cpu"))


@pytest.mark.parametrize(
    ("format", "exceptions"),
    [
        ("gptq-act-order", None),
        *(
            pytest.param(*each, marks=pytest.mark.slow)
            for each in (("awq", None), ("fp8-block", None), ("nvfp4", None), ("w8a8", {r".*(k|up)_proj": None}))
        ),
    ],
)
def test_a_quantized_base_gives_pefts_logits_on_its_dequantized_weights(tiny_llama, tmp_path, format, exceptions):
    folder, twin = quantize(tiny_llama, tmp_path, format, EVERY_LINEAR, exceptions)
    own = Case(twin, tmp_path).on_base(folder)
    assert_close(*own.run(own.load(make_kernels("cpu"))), torch.float32, slack=5)
    assert_rows_keep_their_bits(own, make_kernels("cpu"))
    on_ranks(2, lambda rank: assert_close(*own.run(own.load(TWIN, rank)), torch.float32, slack=5))


@pytest.mark.parametrize("backend", TRITON)
def test_a_card_gives_pefts_logits_on_a_quantized_base(tiny_llama, tmp_path, backend):
    folder, twin = quantize(tiny_llama, tmp_path, "w4a16")
    own = Case(twin, tmp_path).on_base(folder)
    runner = ModelRunner(own.load(make_kernels(backend)), 32, 16)
    logits = runner.execute([own.chunk(runner, adapter, adapter, 0, 3) for adapter in range(3)])
    assert_close(logits, own.expected[:, 2], torch.float32, slack=5)


def test_a_base_rounded_to_int8_takes_the_same_terms_on_the_cpu_as_in_the_twin(case):
    own = case("llama")
    fused, twin = (own.run(own.load(make_kernels(name, int8=True)))[0] for name in ("cpu", "reference-float32"))
    assert_close(fused, twin, torch.float32, slack=5)


def test_a_prompt_is_scored_with_its_adapters_head(case):
    own = case("llama")
    runner = ModelRunner(own.load(make_kernels("cpu")), 8, 16)
    prompt = own.chunk(runner, 0, 1, 0, len(TOKENS))
    hidden = runner.hidden_states([prompt._replace(chunk=prompt.chunk._replace(to_score=[PromptToken(1, TOKENS[1])]))])
    assert_close(runner.logits(hidden, [1]), own.expected[1], torch.float32, slack=5)


@pytest.mark.parametrize(
    ("family", "size"), [("llama", 2), ("whisper", 2), pytest.param("mllama", 6, marks=pytest.mark.slow)]
)
def test_ranks_give_pefts_logits_with_no_more_collectives(case, family, size):
    own = case(family)
    assert own.expected.any()  # Before the threads start.

    def run(parallel, streams):
        sums = []
        counting = dataclasses.replace(parallel, all_reduce=lambda x: sums.append(x.shape) or parallel.all_reduce(x))
        assert_close(*own.run(own.load(TWIN, counting), streams), torch.float32, slack=5)
        return sums

    assert on_ranks(size, lambda rank: run(rank, STREAMS)) == on_ranks(size, lambda rank: run(rank, (0, 0, 0, 0)))


def test_a_rank_reads_its_half_of_the_factor_that_is_divided(case, monkeypatch):
    shares = {}
    real_part = Tensors.part

    def part(weights, name, index):
        tensor = real_part(weights, name, index)
        shares[name] = round(tensor.numel() / torch.Size(weights.shape(name)).numel(), 1)
        return tensor

    own = case("llama")
    monkeypatch.setattr(Tensors, "part", part)
    own.load(TWIN, TensorParallel(1, 2))
    for module in own.adapters[0].modules.values():
        divides_inputs = module.name.endswith(("o_proj", "down_proj", "embed_tokens"))
        assert (shares[module.a], shares[module.b]) == ((0.5, 1) if divides_inputs else (1, 0.5))


@pytest.mark.parametrize("adapted", ["lm_head", "embed_tokens"])
def test_a_tied_head_and_its_table_are_adapted_apart(tmp_path, adapted):
    base = checkpoints.write_text_model(tmp_path / "base", "llama", tie_word_embeddings=True)
    folder = write_adapter(base, tmp_path / "adapter", target_modules=[adapted])
    decoder = load_decoder(base, TWIN, adapters=DecoderAdapters(read_adapters(base, one=folder), TWIN))
    logits = ModelRunner(decoder, 2, 16).execute([chunk(0, TOKENS, [0, 1], adapter=1)])
    expected = adapted_model(base, folder)(input_ids=torch.tensor([TOKENS])).logits[:, -1].detach()
    assert_close(logits, expected, torch.float32, slack=5)


@pytest.mark.parametrize("backend", TRITON)
def test_a_replayed_step_follows_its_adapters_through_one_slot(case, backend):
    """With no GPU, a recording is the work itself, which likewise sees only what is copied into its buffers."""
    own = case("llama")
    kernels = make_kernels(backend)
    recorded = []
    record = None if kernels.device.type == "cuda" else lambda work: recorded.append(work) or work
    runner = ModelRunner(own.load(kernels, max_loras=1), 32, 16, True, record)
    adapters = (1, 0, 2, 0)
    done = [0] * 4
    for streams in ((0, 1, 3), (3, 1, 2), (1, 3, 0), (1, 3), (2, 3, 1)):
        logits = runner.execute([own.chunk(runner, i, adapters[i], done[i], done[i] + 1) for i in streams])
        assert_close(logits, torch.stack([own.expected[adapters[i], done[i]] for i in streams]), kernels.dtype, slack=5)
        done = [count + (i in streams) for i, count in enumerate(done)]
    assert record is None or len(recorded) == 2


@pytest.mark.parametrize("backend", TRITON)
@pytest.mark.parametrize("family", ["mllama", "whisper"])
def test_steps_that_cross_attend_are_replayed(case, family, backend):
    """In Llama 3.2 Vision, some of a step's tokens are before their image, and pass by."""
    own = case(family)
    kernels = make_kernels(backend)
    record = CudaRecorder() if kernels.device.type == "cuda" else lambda work: work
    replays = []

    def counting(work):
        replay = record(work)
        return lambda: replays.append(work) or replay()

    runner = ModelRunner(own.load(kernels), 32, 16, True, counting)
    adapters = (1, 0, 2)
    done = [FIRST_TO_SEE_THE_IMAGE + offset for offset in (-2, 0, -1)]
    runner.execute([own.chunk(runner, i, adapters[i], 0, done[i]) for i in range(3)])
    for streams in ((0, 1, 2), (2, 0, 1), (1, 2, 0)):
        logits = runner.execute([own.chunk(runner, i, adapters[i], done[i], done[i] + 1) for i in streams])
        assert_close(logits, torch.stack([own.expected[adapters[i], done[i]] for i in streams]), kernels.dtype, slack=5)
        done = [count + 1 for count in done]
    assert len(replays) == 2


def num_parameters(adapter):
    tensors = Tensors([adapter.weights_file])
    return sum(math.prod(tensors.shape(name)) for module in adapter.decoder_modules for name in (module.a, module.b))


@pytest.mark.parametrize(("max_loras", "resident"), [(1, 1), (None, 2)])
def test_a_cards_slots_exist_before_the_kv_cache_and_no_step_waits_for_the_card(case, monkeypatch, max_loras, resident):
    """Tensors on the meta device have no values, so reading one on the host fails."""
    own = case("mllama")
    kernels = ReferenceKernels(torch.device("meta"), torch.float16)
    monkeypatch.setattr(kernels, "upload", lambda tensor: tensor.to(kernels.device))
    bank = kernels.adapter_bank(2, resident)
    monkeypatch.setattr(kernels, "adapter_bank", lambda *counts: bank if counts == (2, resident) else None)
    decoder = own.load(kernels, max_loras=max_loras)
    memory = bank.slots.memory
    sizes = sorted(map(num_parameters, own.adapters), reverse=True)
    assert memory.is_meta
    assert len(memory) == pytest.approx(sum(sizes[:resident]), rel=0.02)  # With their alignment.
    runner = ModelRunner(decoder, 32, 16)
    for adapter in (2, 1):
        assert runner.execute([own.chunk(runner, 0, adapter, 0, 9), own.chunk(runner, 1, 0, 0, 9)]).is_meta
    assert bank.slots.memory is memory


def test_an_adapter_of_the_tower_alone_is_the_base_to_the_decoder(tiny_vlm, tmp_path):
    adapters = read_adapters(tiny_vlm, tower=write_adapter(tiny_vlm, tmp_path, part="tower"))
    runner = ModelRunner(load_decoder(tiny_vlm, TWIN, adapters=DecoderAdapters(adapters, TWIN)), 2, 16)
    base, adapted = (runner.execute([chunk(0, TOKENS, [0, 1], adapter=adapter)]) for adapter in (0, 1))
    assert torch.equal(base, adapted)
    with pytest.raises(ValueError, match="there is no adapter 2"):
        runner.execute([chunk(0, TOKENS, [0, 1], adapter=2)])


def test_factors_that_no_layer_uses_are_refused(tmp_path):
    shallow = checkpoints.write_text_model(tmp_path, "llama", num_hidden_layers=1)
    deep = checkpoints.write_text_model(tmp_path / "deep", "llama", num_hidden_layers=2)
    adapters = read_adapters(deep, mine=write_adapter(deep, tmp_path / "adapter", target_modules=["q_proj"]))
    with pytest.raises(CannotLoad, match=r"adapter mine has factors that no layer uses: .*layers\.1\.self_attn"):
        load_decoder(shallow, TWIN, adapters=DecoderAdapters(adapters, TWIN))


def test_factors_of_another_shape_are_refused(tiny_llama, tmp_path):
    folder = write_adapter(tiny_llama, tmp_path, target_modules=["up_proj"])
    adapters = read_adapters(tiny_llama, mine=folder)
    edit_tensors(folder, lambda tensors: {name: t[:-1] if "lora_B" in name else t for name, t in tensors.items()})
    with pytest.raises(CannotLoad, match=r"adapter mine takes .* in layers\.0\.mlp\.up_proj, where the base takes"):
        load_decoder(tiny_llama, TWIN, adapters=DecoderAdapters(adapters, TWIN))
