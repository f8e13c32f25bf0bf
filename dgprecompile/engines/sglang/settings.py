"""What a rehearsal leaves out of SGLang's flags and variables."""

from dgprecompile.engines.settings import ON_OTHER_GPUS, Row, Table

TABLE = Table(
    ("SGL_", "SGLANG_"),
    Row("left_to_server", ON_OTHER_GPUS, "--base-gpu-id --gpu-id-step"),
    Row(
        "not_covered",
        "the kernels that move the KV cache between the GPU and the host",
        "--enable-hierarchical-cache --enable-lmcache --enable-flexkv",
    ),
    Row(
        "not_covered",
        "the kernels that DeepEP v2 compiles for the links between the GPUs",
        when=lambda flags, _: flags.all_to_all == "deepep_v2",
    ),
    Row("not_covered", "the kernels of elastic expert parallelism", "--elastic-ep-backend"),
    Row("not_covered", "the kernels that follow a given placement of the experts", "--init-expert-location"),
    Row("not_covered", "the kernels for a draft model's smaller vocabulary", "--speculative-token-map"),
    Row("not_covered", "the kernels that fetch n-gram embeddings from the host", "--enable-hi-engram"),
    Row("not_covered", "whatever the server's own code compiles", "--forward-hooks"),
    Row(
        "not_covered",
        "the kernels of a format that only the weights show",
        "--load-format=gguf --load-format=bitsandbytes --load-format=expert_pack --load-format=flash_rl",
    ),
    Row(
        "harmless",
        "they only set up what a row above has listed",
        "--hicache-* --lmcache-* --flexkv-* --elastic-ep-* --elastic-ep-backend=none --hi-engram-config",
    ),
    Row(
        "harmless",
        "the configs are in the key, and the weights are dummies",
        "--revision --speculative-draft-model-path --speculative-draft-model-revision --model-config-parser "
        "--*load-format --download-dir --model-loader-extra-config --model-checksum --custom-weight-loader "
        "--*weight-loader-* --weight-cache-* --weight-version --modelexpress-config --delete-ckpt-after-loading "
        "--checkpoint-* --paged-experts-enable-disk --paged-experts-host-memory-gb --lora-paths "
        "SGLANG_USE_MODELSCOPE",
        sets={"load_format": "dummy", "speculative_draft_load_format": None},
    ),
    Row(
        "harmless",
        "the HTTP server and the tokenizer launch no kernel",
        "--skip-tokenizer-init --tokenizer-* --*tokenizer-batch-* --*batch-tokenizer* --detokenizer-worker-num "
        "--*chat-template* --completion-template --reasoning-parser --tool-call-parser --tool-server --stream-* "
        "--incremental-streaming-output --batch-notify-size --served-model-name --fastapi-root-path --*http2* "
        "--enable-http-worker-reuseport --*grpc-* --sidecar* --enable-cache-report --return-*put-ids "
        "--enable-response-store --allow-auto-truncate --allow*-media-* --media-url-* --skip-server-warmup --warmups "
        "--sampling-defaults --preferred-sampling-params SGLANG_TOOL_STRICT_LEVEL SGLANG_TIMEOUT_KEEP_ALIVE "
        "SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION",
        sets={"skip_tokenizer_init": True, "SGLANG_RUST_SERVER": "0"},
    ),
    Row(
        "harmless",
        "they choose among requests and tokens, and the kernels serve any",
        "--random-seed --schedule-policy --schedule-conservativeness --*priority* --max-queued-requests "
        "--retraction-policy --radix-eviction-policy* --load-balance-method --scheduler-recv-interval",
    ),
    Row(
        "harmless",
        "addresses, secrets, time limits, and where the processes run",
        "--host --port --*-port --dist-init-addr --*-endpoint --*-endpoints --*-urls --*-ib-device --ssl-* --*-ssl-* "
        "--*api-key --*-timeout --node-rank --numa-node --use-ray --sleep-on-idle --gc-* "
        "--enable-p2p-check SGLANG_HOST_IP SGLANG_NCCL_SO_PATH SGLANG_RUN_ID SGLANG_*NUMA_BIND* "
        "SGLANG_SET_CPU_AFFINITY",
        sets={"watchdog_timeout": 1e6, "SGLANG_HOST_IP": "127.0.0.1", "SGLANG_SET_CPU_AFFINITY": "0"},
    ),
    Row(
        "harmless",
        "these channels wait for the other ranks, and carry no tensors",
        "SGLANG_USE_MESSAGE_QUEUE_BROADCASTER SGLANG_OPT_SCHEDULER_SHM_SYNC",
        sets={"SGLANG_USE_MESSAGE_QUEUE_BROADCASTER": "0", "SGLANG_OPT_SCHEDULER_SHM_SYNC": "0"},
    ),
    Row(
        "harmless",
        "it saves reading variables again, and a rehearsal changes one between batches",
        "SGLANG_OPT_FREEZE_ENV_READS",
        sets={"SGLANG_OPT_FREEZE_ENV_READS": "0"},
    ),
    Row("harmless", "the libraries that send the KV cache have no JIT", "--disaggregation-transfer-backend"),
    Row(
        "harmless",
        "logs, metrics, traces and files to write",
        "--log-* --*-log-* --*-logging --*metric* --*-buckets --bucket-* --collect-tokens-histogram --show-time-cost "
        "--enable-trace --trace-modules --otlp-* --kv-events-config --load-snapshot-publish-interval --*-dump-* "
        "--*-dir --file-storage-path SGLANG_LOG_* SGLANG_LOGGING_CONFIG_PATH SGLANG_JIT_LOG_* SGLANG_OTLP_* "
        "SGLANG_PROFILE_* SGLANG_CUDA_COREDUMP* SGLANG_PYSPY_DUMP_BEFORE_CRASH SGLANG_*_RECORDER_DIR SGLANG_*_FILE_DIR "
        "SGLANG_HICACHE_*_DIR SGLANG_HICACHE_*_PATH SGLANG_BUILD_* SGLANG_IMAGE_TAG",
    ),
    Row("harmless", "they only keep or move memory", "--enable-memory-saver --cuda-graph-persistence*"),
    Row(
        "harmless",
        "they forbid the server to compile or to load a kernel, or turn off a sweep that the plan covers",
        "SGLANG_CRASH_ON_JIT_COMPILE SGLANG_CRASH_ON_TRITON_LOAD_AFTER_READY SGL*_DEEPGEMM_PRECOMPILE*",
    ),
)
