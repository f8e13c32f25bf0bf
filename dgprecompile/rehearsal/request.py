"""The inputs of a rehearsal, and the keys under which its result is kept."""

import json
import os
import platform
import re
import shutil
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from dgprecompile.core.fingerprint import NVCC_FLAGS, digest
from dgprecompile.core.secrets import is_secret
from dgprecompile.engines.engine import Engine
from dgprecompile.engines.flag_words import is_flag
from dgprecompile.engines.flags import Flags
from dgprecompile.engines.shell import UNKNOWN_VALUE
from dgprecompile.host.library import engine_version, package_folder
from dgprecompile.host.stack import Stack
from dgprecompile.models.config import Config

# Raise it when a rehearsal would see more than before, so that kept results are not trusted.
REVISION = 1

# Engines choose their kernels by which of these they find.
_KERNEL_PACKAGE = re.compile(
    r"torch|triton|flash|deep_|sgl|vllm|transformers|cutlass|tilelang|quack|compressed|kernels|modelopt|tokenspeed|pplx",
    re.IGNORECASE,
)

_JIT_VARIABLE = re.compile(r"(TRITON|FLASHINFER|TILELANG|CUTE_DSL|TVM_FFI|FLA)_(?!.*(CACHE|HOME|WORKSPACE|LOG|PRINT))")


class Checkpoint(NamedTuple):
    """A model without its weights, tokenizer or code."""

    name: str
    config: Config

    @property
    def files(self) -> dict[str, Any]:
        quant = {"hf_quant_config.json": self.config.quant_file} if self.config.quant_file else {}
        return {"config.json": self.config.data, **quant}

    def write(self, parent: Path, plain: bool) -> str:
        """Write the checkpoint without its `auto_map`, so no remote code is looked for. `plain` adds our own class."""
        # Engines go by the folder's name for some models.
        folder = parent / (re.sub(r"[^\w.-]", "_", os.path.basename(self.name.rstrip("/"))).strip(".") or "model")
        folder.mkdir(parents=True, exist_ok=True)
        files = json.loads(json.dumps(self.files), object_hook=_without_code)
        if plain:
            shutil.copy(Path(__file__).with_name("plain_config.py"), folder)
            files["config.json"]["auto_map"] = {"AutoConfig": "plain_config.PlainConfig"}
        for name, data in files.items():
            (folder / name).write_text(json.dumps(data))
        return str(folder)


def _without_code(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name != "auto_map"}


@dataclass(frozen=True)
class Request:
    engine: Engine[Any]
    stack: Stack
    model: Checkpoint
    draft: Checkpoint | None
    flags: Sequence[Sequence[str]]  # each with its values
    variables: Mapping[str, str] = field(repr=False)  # the server's whole environment

    @property
    def title(self) -> str:
        return f"{self.engine.title} {engine_version(self.engine.name) or ''}".strip()

    @property
    def key(self) -> str:
        matters = self.engine.part("settings").VARIABLES
        variables = {n: v for n, v in self.variables.items() if matters.match(n) and not v.startswith(("/", "~"))}
        flags = sorted(([name, *map(_contents, values)] for name, *values in self.flags), key=lambda flag: flag[0])
        models = [checkpoint and checkpoint.files for checkpoint in (self.model, self.draft)]
        machine = [self.stack.fingerprint.key, self.stack.gpu.cuda_name, self.stack.gpu.memory_gib, _packages()]
        return digest([REVISION, self.title, machine, models, flags, variables])[:32]

    @property
    def keys_for_other_jits(self) -> list[str]:
        """The keys of the other JITs' inventory, which also depend on the host's tools.

        A second key, which holds paths too, is that of a format 1 inventory.
        """
        variables = {name: value for name, value in self.variables.items() if _JIT_VARIABLE.match(name)}
        flags = {name: value for name in NVCC_FLAGS if (value := self.variables.get(name))}
        compiler, toolchain = shutil.which(self.variables.get("CXX") or "c++"), self.stack.toolchain
        tools = [toolchain.version_text, compiler and os.stat(compiler).st_size]
        key, python = self.key, [sys.version_info[:2], platform.machine()]
        older = [key, variables, [toolchain.home, *tools], [*python, str(package_folder(self.engine.name))]]
        return [digest(parts)[:32] for parts in ([key, variables | flags, tools, python], *[older] * (not flags))]


def passed_on(engine: Engine[Any], flags: Flags, folder: Path | None) -> list[list[str]]:
    """The flags that the engine gets, each with its values, and with files by their whole paths."""
    kept = []
    for name, *values in _groups(flags):
        found = [_located(value, folder) for value in values]
        # The flag reader has refused a missing file that matters.
        missing = any(re.fullmatch(r"[^{]*\.(json|ya?ml)", value) and not os.path.isfile(value) for value in found)
        if not (missing or is_secret(name) or _is_left_out(engine, name) or _has_unknown(values)):
            kept.append([_as_the_engine_spells(flags, name), *found])
    return kept


def withheld(engine: Engine[Any], flags: Flags) -> tuple[str, ...]:
    """The flags that may change kernels, that the rules do not follow, and that a rehearsal does not get either."""
    unknown = {name for name, *values in _groups(flags) if _has_unknown(values)}
    left_out = {name for name in flags.known().unchecked if _is_left_out(engine, name)}
    return tuple(name for name in flags.unchecked if name in unknown | left_out)


def _groups(flags: Flags) -> list[list[str]]:
    groups: list[list[str]] = []
    for word in flags.words:
        if is_flag(word):
            groups.append(word.split("=", 1))
        elif groups:
            groups[-1].append(word)
    return groups


def _is_left_out(engine: Engine[Any], flag: str) -> bool:
    return bool(engine.part("settings").LEFT_OUT.search(flag.lstrip("-").replace("-", "_").partition(".")[0]))


def _has_unknown(values: Sequence[str]) -> bool:
    return any(UNKNOWN_VALUE.search(value) and not value.startswith("{") for value in values)


def _as_the_engine_spells(flags: Flags, name: str) -> str:
    """A flag as this engine spells it. The rules take `--tp` and `-tp` for either, and each engine only one."""
    real = flags.known().values
    if any(other.startswith(name) for other in real):
        return name
    spellings = next((flag.spellings for flag in flags.table().values() if name in flag.spellings), [])
    return next((other for other in spellings if other in real), name)


def _located(value: str, folder: Path | None) -> str:
    places = (os.path.join(place, value) for place in (folder, os.getcwd()) if place and re.search(r"[./]", value))
    return next((os.path.abspath(place) for place in places if os.path.isfile(place)), value)


def _contents(value: str) -> str:
    """A flag's value for a key: the digest of the file that it names, or else the value itself."""
    return digest(Path(value).read_bytes().hex()) if os.path.isabs(value) and os.path.isfile(value) else value


def server_key(engine: Engine[Any], stack: Stack, config: Config, flags: Mapping[str, Any]) -> str:
    """A key of what a rehearsal and a live server's plugin both see. `flags` are as the engine has resolved them."""
    model = [config.get(name) for name in ("architectures", "hidden_size", "num_hidden_layers")]
    same = [flags.get(name) for name in engine.part("rehearsal").SAME_WHEN_LIVE]
    return digest([engine.name, engine_version(engine.name), stack.fingerprint.key, model, same])[:16]


def installed() -> dict[str, str]:
    """The versions of all that the other JITs' caches depend on."""
    packages = dict(name.removesuffix(".dist-info").rpartition("-")[::2] for name in _packages())
    return {**packages, "Python": "{}.{}".format(*sys.version_info), "the CPU": platform.machine()}


def _packages() -> list[str]:
    """The installed kernel packages, from their `.dist-info` names, which is far quicker than reading metadata."""
    found: set[str] = set()
    for folder in sys.path:
        with suppress(OSError):
            found.update(name for name in os.listdir(folder) if name.endswith(".dist-info"))
    # DeepGEMM is in the stack's fingerprint, for the GPUs on which it runs.
    return sorted(name for name in found if _KERNEL_PACKAGE.search(name) and "deep_gemm" not in name)
