"""The decoder of GLM-OCR. Its layer is Llama's, with a norm on the output of each half as well as on its input."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from triptych_kernels import Heads
from triptych_kernels.low_rank import AdapterPlan
from triptych_llm.layers.batch import ForwardBatch
from triptych_llm.layers.cache_spec import LayerCache
from triptych_llm.layers.linear import Linear, RowParallelLinear
from triptych_llm.layers.mlp import gated_activation
from triptych_llm.layers.norms import RmsNorm
from triptych_llm.layers.rotary import consecutive_axis
from triptych_llm.layers.scope import Scope
from triptych_llm.models.llama import Llama, LlamaAttention


class GlmMlp:
    """A gated MLP that stores gate_proj's rows and then up_proj's as one module. A rank reads its share of each."""

    def __init__(self, config: Any, scope: Scope) -> None:
        inner = config.intermediate_size
        scope.check_shapes(gate_up_proj=(2 * inner, config.hidden_size), down_proj=(config.hidden_size, inner))
        module = (scope / "gate_up_proj").name
        gate = scope.parallel.own_features(inner, f"features of {module}")
        up = slice(inner + gate.start, inner + gate.stop)
        self.gate_up_proj = Linear(scope, [(module, (gate,)), (module, (up,))], gated_activation(config.hidden_act))
        self.down_proj = RowParallelLinear(scope, "down_proj")

    def __call__(self, x: Tensor, adapters: AdapterPlan | None) -> Tensor:
        return self.down_proj(self.gate_up_proj(x, adapters), adapters)


class GlmDecoderLayer:
    def __init__(self, config: Any, scope: Scope, cache: LayerCache) -> None:
        def norm(module: str) -> RmsNorm:
            return RmsNorm(scope / module, config.hidden_size, config.rms_norm_eps)

        self.input_layernorm = norm("input_layernorm")
        self.self_attn = LlamaAttention(config, scope / "self_attn", cache)
        self.post_self_attn_layernorm = norm("post_self_attn_layernorm")
        self.post_attention_layernorm = norm("post_attention_layernorm")
        self.mlp = GlmMlp(config, scope / "mlp")
        self.post_mlp_layernorm = norm("post_mlp_layernorm")

    def __call__(self, hidden: Tensor, rotation: Tensor, batch: ForwardBatch) -> None:
        attended = self.self_attn(self.input_layernorm(hidden), rotation, batch)
        self.post_self_attn_layernorm(attended, residual=hidden)
        self.post_mlp_layernorm(self.mlp(self.post_attention_layernorm(hidden), batch.adapters), residual=hidden)


class GlmOcr(Llama):
    """A rotated pair is two neighbours. Time, row and column each take a consecutive section of the frequencies."""

    layer_class = GlmDecoderLayer

    def __init__(self, config: Any, scope: Scope) -> None:
        super().__init__(config, scope)
        # The layers after the last only guess further tokens, so no answer depends on them.
        first = self.config.num_hidden_layers
        guessing = range(first, first + getattr(self.config, "num_nextn_predict_layers", 0))
        scope.skip(*(f"model.language_model.layers.{layer}" for layer in guessing))

    @staticmethod
    def attention_heads(config: Any) -> Heads:
        heads = Llama.attention_heads(config)
        rotary_dim = int(heads.dim * config.rope_parameters.get("partial_rotary_factor", 1))
        return replace(heads, rotary_dim=rotary_dim, interleaved=True)

    def rotary_axis(self, frequency: int) -> int:
        return consecutive_axis(frequency, self.config.rope_parameters.get("mrope_section", (8, 12, 12)))
