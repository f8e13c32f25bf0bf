"""What a rehearsal does with each flag and variable of vLLM."""

import re

VARIABLES = re.compile(r"VLLM_(?!.*(_KEY|_PORT|_IP|_HOST|LOGGING|USAGE|TIMEOUT))")

# These name addresses, files to write, code to import, or other processes. None changes a DeepGEMM call.
LEFT_OUT = re.compile(
    r"(^|_)(host|port|uds|addr|address|endpoint|dir|key|ssl|log|logging|metrics|traces|profiler|numa|plugin|parser)(_|$)"
    r"|^(hf_token|tokenizer|served_model_name|chat_template|lora_modules|logits_processors|worker_extension_cls)"
    r"|^(kv|ec|weight)_(transfer|events|offloading)|^(nnodes|node_rank|headless|api_server_count|enable_sleep_mode)$"
    r"|^data_parallel_(rank|start_rank|size_local|backend|.*_lb)$|_executor_backend$|^model_(loader|share)"
    r"|^safetensors|revision$|^(hf_config_path|generation_config|device_ids|enable_elastic_ep|enable_cumem_allocator)$"
)
