"""The compilers that an engine runs at first use. Each has a module here, and a line below."""

from dgprecompile.jits.cute import Cute
from dgprecompile.jits.deep_gemm import DeepGemm
from dgprecompile.jits.flashinfer import FlashInfer
from dgprecompile.jits.humming import Humming
from dgprecompile.jits.inductor import Inductor
from dgprecompile.jits.protocol import Jit, OtherJit
from dgprecompile.jits.sglang_jit import SglangJit
from dgprecompile.jits.tilelang import TileLang
from dgprecompile.jits.triton import Triton
from dgprecompile.jits.trtllm import Trtllm
from dgprecompile.jits.vllm_registry import VllmRegistry

_OTHERS = (Triton(), SglangJit(), FlashInfer(), Trtllm(), TileLang(), Cute(), Humming(), Inductor(), VllmRegistry())
OTHER_JITS: dict[str, OtherJit] = {jit.name: jit for jit in _OTHERS}
JITS: dict[str, Jit] = {"deep_gemm": DeepGemm(), **OTHER_JITS}
