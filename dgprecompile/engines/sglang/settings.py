"""What a rehearsal does with each flag and variable of SGLang."""

import re

VARIABLES = re.compile(r"SGL(ANG)?_(?!.*(_KEY|_PORT|_IP\b|_HOST\b|LOG(_|G|\b)|TIMEOUT|RUN_ID|DEEPGEMM_PRECOMPILE))")

# These name addresses, files to write, code to import, or other processes. None changes a DeepGEMM call.
LEFT_OUT = re.compile(
    r"(^|_)(host|ports?|addr|address|endpoints?|urls?|dir|folder|key|ssl|log|metrics|trace|numa|parser|dump)(_|$)"
    r"|^(tokenizer_(path|worker_num)|served_model_name|(chat|completion)_template|lora_paths|forward_hooks|node_rank)"
    r"|hicache|hierarchical_cache|lmcache|^kv_events|^remote_instance|^weight_cache|^model_(loader|checksum)|revision$"
    r"|^(file_storage_path|base_gpu_id|gpu_id_step|enable_memory_saver|enable_torch_compile|sleep_on_idle|use_ray)$"
    r"|_ib_device$|watchdog|^init_expert_location$|^speculative_token_map$|^elastic_ep|^disaggregation_transfer"
    r"|^cuda_graph_persistence|^checkpoint_prepare|hi_engram|^paged_experts_(enable_disk|host)"
)
