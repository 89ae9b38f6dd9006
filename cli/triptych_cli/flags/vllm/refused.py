"""vLLM's flags that ask for something which this server does not do. `rules` explains the notation."""

REFUSED = {
    "start replicas instead, each a `triptych llm`, and list them in `triptych gateway --llm`": """
        data-parallel-size=1 data-parallel-size-local=1 data-parallel-rank=0 data-parallel-start-rank=0
        data-parallel-hybrid-lb data-parallel-external-lb data-parallel-multi-port-external-lb""",
    "only --tensor-parallel-size divides a model": """
        pipeline-parallel-size=1 decode-context-parallel-size=1 prefill-context-parallel-size=1""",
    "choose the card with --device cuda:N": "device-ids=",
    "start one service alone with `triptych llm` or `triptych encoder`": """
        headless-client-handshake-address= mm-encoder-only ec-transfer-config= ec-events-config=
        ec-manager-config=""",
    "gRPC has its own protocol here, on --llm-port": "grpc grpc-port=",
    "the KV cache stays within one service": "kv-transfer-config= kv-events-config= enable-prompt-token-ids",
    "only LoRA adapters are applied": "enable-prompt-adapter prompt-adapters=…",
    "a request chooses its adapter by `model`, whatever its media": "default-mm-loras=",
    "an adapter is applied whole; save one that has only those modules": "lora-target-modules=…",
    "an FP8 cache takes its scales from the checkpoint's own tensors": "quantization-param-path=",
    "only --quantization int8 and --activations round a model": "quantization-config= mm-encoder-attn-dtype=",
    "all weights stay on the device; --quantization int8 makes them smaller": "cpu-offload-gb=0 offload-group-size=0",
    "only safetensors weights with a transformers config are loaded": """
        load-format=auto|safetensors|hf|fastsafetensors|runai_streamer config-format=auto|hf weight-transfer-config=""",
    "the tokenizer and the config come from the model's own folder": """
        tokenizer=@model tokenizer-revision=@revision tokenizer-mode=auto|hf|slow hf-config-path=@model
        skip-tokenizer-init tokens-only""",
    "models generate or transcribe, and none embeds or classifies": """
        task=auto|generate|transcription runner=auto|generate convert=auto|none pooler-config=
        override-pooler-config=""",
    "thinking has the model's own markers, and `reasoning_effort` goes to its template as it is": """
        reasoning-config= reasoning-effort-map=""",
    "no plugin is loaded": """
        middleware= logits-processors=… logits-processor-pattern= io-processor-plugin= tool-parser-plugin= tool-server=
        reasoning-parser-plugin= model-class-overrides= worker-cls=auto worker-extension-cls= scheduler-cls=
        additional-config=""",
    "requests carry text and media, never tensors": "enable-prompt-embeds enable-mm-embeds mm-tensor-refs-config=",
    "requests are served in the order of their arrival": "scheduling-policy=fcfs",
    "the answers would differ from vLLM's": """
        disable-sliding-window video-pruning-rate=0 watermark-config= masked-token-ids=… logprobs-mode=raw_logprobs
        exclude-tools-when-tool-choice-none tool-strict-level= structured-outputs-config=.backend
        guided-decoding-disable-any-whitespace guided-decoding-disable-additional-properties""",
    "replies would lack what it asks for": """
        response-role=assistant return-sampling-mask enable-return-routed-experts aux-output-config=
        enable-trace-replay""",
    "set `stream_options.include_usage` in each request, or read the usage log": "enable-force-include-usage",
    "set `return_tokens_as_token_ids` in each request": "return-tokens-as-token-ids",
    "the gateway listens on --host and --port": "uds=",
    "leave that to a proxy in front of the gateway": "ssl-cert-reqs=0 ssl-ciphers= enable-ssl-refresh",
}
