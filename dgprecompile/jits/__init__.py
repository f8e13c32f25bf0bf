"""The compilers beside DeepGEMM's that an engine runs at first use. Each has a module here, and a line below."""

import os
from collections.abc import Mapping

from dgprecompile.jits.cute import Cute
from dgprecompile.jits.flashinfer import FlashInfer
from dgprecompile.jits.inductor import Inductor
from dgprecompile.jits.protocol import OtherJit
from dgprecompile.jits.sglang_jit import SglangJit
from dgprecompile.jits.tilelang import TileLang
from dgprecompile.jits.triton import Triton
from dgprecompile.jits.vllm_registry import VllmRegistry

JITS: dict[str, OtherJit] = {
    jit.name: jit for jit in (Triton(), SglangJit(), FlashInfer(), TileLang(), Cute(), Inductor(), VllmRegistry())
}


def folders_for(variables: Mapping[str, str]) -> dict[str, str]:
    """Where each JIT that keeps a cache will look, in a server with these variables."""
    home = variables.get("HOME") or os.path.expanduser("~")
    folders = {name: jit.folder(variables) for name, jit in JITS.items()}
    return {
        name: os.path.abspath(home + folder[1:] if folder.startswith("~/") else folder)
        for name, folder in folders.items()
        if folder
    }
