"""Asks for a module that is built as FlashInfer's TensorRT-LLM modules are. Usage: cubin_headers bake|serve FOLDER

The real flashinfer-cubin takes 2 GB, so FOLDER gets a package of that name with just these headers.
"""

import json
import os
import sys
from hashlib import sha256
from importlib.metadata import version

from dgprecompile.host.processes import ChildProcesses
from dgprecompile.jits import OTHER_JITS
from tests.programs.other_jits import FOLDER, MODE, bake

PACKAGE, HEADER = FOLDER / "site" / "flashinfer_cubin", b"#define ANSWER 42\n"


def install():
    PACKAGE.mkdir(parents=True, exist_ok=True)
    code = f"__version__ = {version('flashinfer-python')!r}\nget_cubin_dir = lambda: __path__[0] + '/cubins'\n"
    (PACKAGE / "__init__.py").write_text(code)
    sys.path.append(str(PACKAGE.parent))


def ask():
    import sglang.srt.environ  # noqa: F401  # it moves FlashInfer's cache
    from flashinfer.jit import fused_moe, gen_jit_spec

    if MODE == "bake":
        fused_moe.gen_trtllm_gen_routing_module().build_and_load()  # its headers are not there yet
    folder = PACKAGE / "cubins" / fused_moe.ArtifactPath.TRTLLM_GEN_BMM
    (headers := folder / "include" / "trtllmGen_bmm_export").mkdir(parents=True, exist_ok=True)
    (headers / "answer.h").write_bytes(HEADER)
    (folder / "checksums.txt").write_bytes(checksums := f"{sha256(HEADER).hexdigest()} answer.h".encode())
    fused_moe.BMM_EXPORT_HEADERS, fused_moe.CheckSumHash.TRTLLM_GEN_BMM = ["answer.h"], sha256(checksums).hexdigest()
    (source := FOLDER / "answer.cpp").write_text(
        '#include "flashinfer/trtllm/batched_gemm/trtllmGen_bmm_export/answer.h"\nint answer() { return ANSWER; }\n'
    )
    folders = fused_moe.gen_trtllm_gen_routing_module().extra_include_dirs
    gen_jit_spec("answer", [source], extra_include_paths=folders).build_and_load()


del os.environ["LD_PRELOAD"]  # not for the compilers
install()
if MODE == "bake":
    with ChildProcesses() as children:
        print(json.dumps(bake(children, ask)["flashinfer"]))
else:
    OTHER_JITS["flashinfer"].patch_server()
    ask()
    print(json.dumps("loaded"))
