"""Loads the plugins as an engine's own command does, and only then imports DeepGEMM. Usage: entry_point ENGINE"""

import importlib
import json
import os
import sys

FIRST_IMPORTS = {"sglang": ["sglang.launch_server", "sglang.cli.serve"], "vllm": ["vllm.entrypoints.cli.main"]}
LOADERS = {"sglang": ("sglang.srt.plugins", "load_plugins"), "vllm": ("vllm.plugins", "load_general_plugins")}

engine = sys.argv[1]
for name in FIRST_IMPORTS[engine]:
    importlib.import_module(name)
module, function = LOADERS[engine]
getattr(importlib.import_module(module), function)()
patched = "dgprecompile.launch.patching" in sys.modules
importlib.import_module("deep_gemm" if engine == "sglang" else "vllm.third_party.deep_gemm")
extensions = importlib.import_module("torch.utils.cpp_extension")
variable = "SGLANG_DG_CACHE_DIR" if engine == "sglang" else "DG_JIT_CACHE_DIR"
homes = [os.environ.get("CUDA_HOME"), extensions.CUDA_HOME]
print(json.dumps({"patched": patched, "CUDA_HOME": homes, "cache": os.environ[variable]}))
