"""vLLM's flags, past and present, that change neither an answer nor who may do what. `rules` explains the notation."""

IGNORED = {
    "no code from a checkpoint is run, and the supported models need none": "trust-remote-code code-revision=",
    "tool calls are always on": "enable-auto-tool-choice",
    "thinking is always split from the answer": "enable-reasoning",
    "only the LLM service reads it": "tool-call-parser= reasoning-parser= kv-cache-dtype=",
    "the format of content is read from the chat template": "chat-template-content-format=",
    "media always keeps its place among the text": "interleave-mm-strings",
    "a request may always set them, within the server's limits": "trust-request-mm-kwargs",
    "a request that brings a template gets a 400": "trust-request-chat-template",
    "a request may always ask for up to 20": "max-logprobs=",
    "llguidance enforces every grammar": "guided-decoding-backend= guided-decoding-disable-fallback",
    "prefill is always chunked": "enable-chunked-prefill disable-chunked-mm-input",
    "a preempted request is recomputed": "swap-space= preemption-mode=",
    "--kv-cache-memory sizes the KV cache": "num-gpu-blocks-override= kv-offloading-size= kv-offloading-backend=",
    "--max-num-queued-reqs and --max-queued-bytes limit the queue": "max-num-queued-tokens=",
    "--max-request-size and --client-timeout limit what a client sends": """
        h11-max-incomplete-event-size= h11-max-header-count= max-tokenize-tokens=""",
    "it has no effect without client certificates": "ssl-ca-certs=",
    "/docs never needs the internet": "enable-offline-docs",
    "replies always have that": "enable-prompt-tokens-details enable-request-id-headers enable-per-request-metrics",
    "prompts and answers are never logged": """
        disable-log-requests enable-log-requests enable-log-outputs enable-log-deltas max-log-len=""",
    "--uvicorn-log-level decides whether requests are logged": """
        disable-uvicorn-access-log disable-access-log-for-endpoints=""",
    "statistics are always at /metrics, and never in the log": """
        disable-log-stats aggregate-engine-logging enable-server-load-tracking show-hidden-metrics-for-version=
        kv-cache-metrics kv-cache-metrics-sample= custom-histogram-buckets= cudagraph-metrics enable-mfu-metrics
        per-request-spec-decode-metrics=""",
    "it is for debugging vLLM": """
        logging-config= log-config-file= log-error-stack collect-detailed-traces=… enable-layerwise-nvtx-tracing
        enable-logging-iteration-details jit-monitor-mode= jit-monitor-verbose profiler-config= watchdog-config=
        ray-workers-use-nsight fail-on-environ-validation fingerprint-mode= fingerprint-value=""",
    "the routes that it is for do not exist here": """
        enable-sleep-mode sleep-mode-backend= sleep-mode-offload-cudagraph sleep-preserve-parameter-names=…
        enable-nccl-comm-suspend checkpoint-prepare-on-startup enable-tokenizer-info-endpoint enable-scale-out
        cohere-is-reasoning-model cohere-format= anthropic-disabled-thinking-effort= enable-flash-late-interaction
        endpoint-plugin-stop-timeout=""",
    "the encoder service has its own cache and limits, such as --embedding-cache-memory": """
        mm-processor-cache-gb= mm-processor-cache-type= disable-mm-preprocessor-cache mm-hasher-algorithm=
        mm-shm-cache-max-object-size-mb= mm-shm-cache-buffer-name= encoder-cache-size= skip-mm-profiling mm-tensor-ipc=
        mm-processor-device= mm-ipc-gpu-memory-gb= mm-device-do-normalize""",
    "it tunes how vLLM loads weights": """
        safetensors-load-strategy= safetensors-prefetch-num-threads= safetensors-prefetch-block-size= ignore-patterns=…
        model-loader-extra-config= use-tqdm-on-load release-weight-page-cache pt-load-map-location= model-share-config=
        shuffle-safetensors-files max-parallel-loading-workers= allow-deprecated-quantization""",
    "it tunes vLLM's scheduler": """
        max-num-scheduled-tokens= max-num-active-seqs= max-num-partial-prefills= max-long-partial-prefills= watermark=
        long-prefill-token-threshold= long-prefill-token-threshold-adaptive scheduler-reserve-full-isl stream-interval=
        prefill-schedule-interval= enable-prefill-hold prefill-hold-ttft-weight= prefill-hold-max-wait=
        async-scheduling-depth= cache-aware-admission-window= cache-aware-admission-threshold= num-scheduler-steps=
        multi-step-stream-outputs scheduler-delay-factor= num-lookahead-slots= disable-async-output-proc
        performance-mode= sse-keep-alive-interval=""",
    "it tunes vLLM's KV cache": """
        use-v2-block-manager enable-extensible-kv-cache prefix-caching-hash-algo= prefix-cache-retention-interval=
        prefix-match-unit= disable-hybrid-kv-cache-manager kv-sharing-fast-prefill swa-bounded-replay
        enable-cumem-allocator max-num-inflight-kv-loads= max-async-kv-loads-per-step=""",
    "an FP8 cache's scales are the checkpoint's, or else 1": "calculate-kv-scales",
    "every layer's keys and values take --kv-cache-dtype": "kv-cache-dtype-skip-layers=…",
    "it tunes vLLM's kernels and compiler": """
        attention-backend= attention-config= mm-encoder-attn-backend= disable-cascade-attn compilation-config=
        optimization-level= cudagraph-capture-sizes=… cuda-graph-sizes=… max-cudagraph-capture-size=
        max-seq-len-to-capture= max-context-len-to-capture= kernel-config= ir-op-priority= enable-flashinfer-autotune
        monokernel moe-backend= linear-backend= sparse-indexer-topk-backend= use-fp64-gumbel model-impl=
        mm-encoder-fp8-scale-path= mm-encoder-fp8-scale-save-path= mm-encoder-fp8-scale-save-margin=
        mm-encoder-fp8-scale-save-every-wrap""",
    "it tunes vLLM's processes": """
        api-server-count= disable-frontend-multiprocessing renderer-num-workers= tokenizer-pool-size=
        tokenizer-pool-type= tokenizer-pool-extra-config= engine-use-ray worker-use-ray enable-shm-tensor-arena
        numa-bind numa-bind-nodes=… numa-bind-cpus=… enable-fault-tolerance fault-tolerance-config=""",
    "no supported model has such layers": """
        mamba-backend= mamba-ssu-algorithm= mamba-prefill-backend= mamba-cache-dtype= mamba-ssm-cache-dtype=
        mamba-block-size= mamba-cache-mode= mamba-cache-philox-rounds= enable-mamba-cache-stochastic-rounding
        enable-mamba-shared-prefix-checkpoint use-replayssm replayssm-buffer-len= gdn-prefill-backend=
        kda-prefill-backend= kda-decode-backend= engram-config= diffusion-config=""",
    "it tunes how vLLM divides a model, which only --tensor-parallel-size does here": """
        distributed-executor-backend= disable-custom-all-reduce
        cpu-distributed-timeout-seconds= mm-encoder-tp-mode= enable-multimodal-encoder-data-parallel dcp-comm-backend=
        dcp-q-replicate dcp-kv-cache-interleave-size= cp-kv-cache-interleave-size= pp-microbatch-min-tokens=
        enable-hc-sp enable-batch-sharded-sampling enable-expert-parallel enable-ep-weight-filter enable-elastic-ep
        elastic-ep-max-dp-size= enable-eplb eplb-config= expert-placement-strategy= all2all-backend=
        all2all-timeout-seconds= enable-dbo ubatch-size= dbo-schedule= dbo-decode-token-threshold=
        dbo-prefill-token-threshold=""",
    "it has no effect without --data-parallel-size": """
        data-parallel-address= data-parallel-rpc-port= data-parallel-backend= data-parallel-supervisor-port=
        data-parallel-coordinator-startup-timeout-seconds= dp-sync-interval= disable-nccl-for-dp-synchronization
        dp-supervisor-probe-interval-s= dp-supervisor-probe-timeout-s= dp-supervisor-probe-failure-threshold=""",
    "an adapter is always applied whole, in the encoder and the embeddings too": """
        enable-tower-connector-lora enable-lora-embedding-modules""",
    "an adapter that needs it is refused": """
        max-expert-lora-rank= max-lora-cls-labels= lora-extra-vocab-size= long-lora-scaling-factors=…
        enable-mixed-moe-lora-format enable-moe-shared-loras enable-lora-bias""",
    "it tunes how vLLM holds and computes adapters": """
        max-cpu-loras= lora-dtype= lora-split-k-reduction= fully-sharded-loras specialize-active-lora""",
    "there is no draft model": "speculative-draft-tensor-parallel-size= speculative-max-model-len=",
    "drafting backs off by itself as the batch fills": "speculative-disable-by-batch-size=",
    "it has no effect without offloading": """
        offload-backend= cpu-offload-params=… offload-num-in-group= offload-prefetch-step= offload-params=…""",
    "it has no effect without --video-pruning-rate": "video-pruning-method=",
}
