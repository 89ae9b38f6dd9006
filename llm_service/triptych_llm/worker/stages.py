"""The stages of a decoder's start, each with the flags that make it need less memory."""

from triptych_kernels.out_of_memory import LoadingStage

_SMALLER_STEPS = "a lower --max-num-batched-tokens, --max-num-seqs or --max-model-len"

WEIGHTS = LoadingStage(
    "loading the decoder's weights and adapters",
    card_advice="a higher -tp, a quantized checkpoint, --quantization int8, a lower --max-loras, "
    "or another --encoder-device",
    host_advice="a quantized checkpoint, --quantization int8 or fewer --lora-modules",
)
LARGEST_STEP = LoadingStage(
    "trying the largest step",
    card_advice=f"{_SMALLER_STEPS}, --enforce-eager, or a higher -tp",
    host_advice=_SMALLER_STEPS,
)
KV_CACHE = LoadingStage(
    "allocating the KV cache",
    card_advice="a lower --kv-cache-memory or --gpu-memory-utilization",
    host_advice="a lower --kv-cache-memory",
)
WARM_UP = LoadingStage(
    "warming up the decoder",
    card_advice=f"{KV_CACHE.card_advice}, {_SMALLER_STEPS}, or --enforce-eager",
    host_advice=f"{KV_CACHE.host_advice}, or {_SMALLER_STEPS}",
)
