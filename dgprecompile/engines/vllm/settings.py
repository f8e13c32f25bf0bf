"""What a rehearsal leaves out of vLLM's flags and variables."""

from dgprecompile.engines.settings import ON_OTHER_GPUS, Row, Table

TABLE = Table(
    ("VLLM_",),
    Row("left_to_server", ON_OTHER_GPUS, "--device-ids"),
    Row("not_covered", "the kernels that move the KV cache between the GPU and the host", "--kv-offloading-size"),
    Row("not_covered", "the kernels for a KV connector and its layout of the cache", "--kv-transfer-config"),
    Row("harmless", "the traffic has images of its own", sets={"skip_mm_profiling": True}),
    Row(
        "harmless",
        "this all-reduce maps the memory of other GPUs, and its kernels come with torch",
        sets={"VLLM_ALLREDUCE_USE_SYMM_MEM": "0"},
    ),
    Row(
        "not_covered",
        "the kernels of the all-to-all backend",
        when=lambda flags, _: str(flags.a2a).startswith("flashinfer"),
    ),
    Row(
        "not_covered",
        "the kernels that DeepEP v2 compiles for the links between the GPUs",
        when=lambda flags, _: flags.a2a == "deepep_v2",
    ),
    Row("not_covered", "the kernels of the adapters of a modality", "--default-mm-loras"),
    Row("not_covered", "the kernels of elastic expert parallelism", "--enable-elastic-ep"),
    Row("not_covered", "the kernels of another config than the model's", "--hf-config-path"),
    Row("not_covered", "whatever the server's own code compiles", "--logits-processors"),
    Row(
        "not_covered",
        "the kernels of a format that only the weights show",
        "--load-format=gguf --load-format=bitsandbytes",
    ),
    Row("harmless", "they only set up what a row above has listed", "--kv-offloading-backend --elastic-ep-*"),
    Row(
        "harmless",
        "the configs are in the key, and the weights are dummies",
        "--*revision --hf-token --load-format --download-dir --model-loader-extra-config --model-share-config "
        "--*safetensors-* --ignore-patterns --use-tqdm-on-load --release-weight-page-cache --pt-load-map-location "
        "--max-parallel-loading-workers --weight-transfer-config --worker-extension-cls --lora-modules "
        "VLLM_USE_MODELSCOPE VLLM_ALLOW_RUNTIME_LORA_UPDATING VLLM_LORA_RESOLVER_*",
        sets={"load_format": "dummy"},
    ),
    Row(
        "harmless",
        "the HTTP server and the tokenizer launch no kernel",
        "--skip-tokenizer-init --tokenizer* --max-tokenize-tokens --*chat-template* --reasoning-parser* --*tool-* "
        "--reasoning-effort-map --response-role --cohere-* --anthropic-* --stream-interval --sse-* --served-model-name "
        "--root-path --middleware --allow-credentials --allowed-* --h11-* --*-docs --fingerprint-* --grpc* "
        "--enable-request-id-headers --enable-prompt-token* --enable-force-include-usage --enable-server-load-tracking "
        "--enable-tokenizer-info-endpoint --return-tokens-as-token-ids --io-processor-plugin --renderer-num-workers "
        "--*generation-config --api-server-count VLLM_SERVER_DEV_MODE VLLM_HTTP_* VLLM_ENABLE_RESPONSES_API_STORE",
        sets={"skip_tokenizer_init": True},
    ),
    Row(
        "harmless",
        "they choose among requests and tokens, and the kernels serve any",
        "--seed --scheduling-policy --max-num-queued-* --prefix-caching-hash-algo",
    ),
    Row(
        "harmless",
        "addresses, secrets, time limits, and where the processes run",
        "--host --port --*-port --uds --*-addr --*-address --ssl-* --*-ssl-* --api-key --*-timeout --*-timeout-seconds "
        "--dp-supervisor-* --watchdog-config --nnodes --node-rank --headless --data-parallel-*rank "
        "--data-parallel-*-lb --data-parallel-size-local --data-parallel-backend --distributed-executor-backend "
        "--numa-* --mm-shm-cache-buffer-name --ec-transfer-config VLLM_*_SIDE_CHANNEL_HOST VLLM_RAY_* "
        "VLLM_DP_RANK* VLLM_WORKER_MULTIPROC_METHOD VLLM_ENABLE_V1_MULTIPROCESSING VLLM_RPC_BASE_PATH VLLM_*_SO_PATH "
        "VLLM_SKIP_P2P_CHECK VLLM_KEEP_ALIVE_ON_ENGINE_DEATH",
        sets={"distributed_executor_backend": "mp", "VLLM_HOST_IP": "127.0.0.1"},
    ),
    Row(
        "harmless",
        "the replicas only tell each other the sizes of their batches",
        "--enable-nccl-for-dp-synchronization",
        sets={"disable_nccl_for_dp_synchronization": True},
    ),
    Row(
        "harmless",
        "logs, metrics, traces and files to write",
        "--log-* --*-log --*-log-* --*logging* --*metrics* --custom-histogram-buckets --otlp-* "
        "--collect-detailed-traces --*-events-config --profiler-config --fail-on-environ-validation VLLM_LOG_* "
        "VLLM_*LOGGING* VLLM_*USAGE_* VLLM_DISABLE_LOG_LOGO VLLM_DO_NOT_TRACK VLLM_DEBUG_DUMP_PATH VLLM_CONFIG_ROOT "
        "VLLM_XLA_CACHE_PATH VLLM_ASSETS_CACHE VLLM_MEDIA_CACHE* VLLM_BUILD_* VLLM_IMAGE_TAG",
        sets={"VLLM_NO_USAGE_STATS": "1"},
    ),
    Row("harmless", "they only keep or move memory", "--enable-sleep-mode --enable-cumem-allocator"),
    Row("harmless", "they report or forbid what the server compiles", "--jit-monitor-*"),
)
