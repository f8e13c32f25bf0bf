"""Reads what a server's LoRA adapters mean for its kernels: the rank and the target modules of each."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from dgprecompile.core.errors import InputError
from dgprecompile.core.text_files import parse_json, read_bytes
from dgprecompile.engines.flags import Flags
from dgprecompile.engines.given_flags import given_flags, plain, values_of
from dgprecompile.planning.server import located

_FILE = "adapter_config.json"


class Adapters(NamedTuple):
    configs: tuple[dict[str, Any], ...] = ()  # each distinct `r` with its `target_modules`
    not_covered: tuple[str, ...] = ()


def adapters_of(flags: Flags, folder: Path | None) -> Adapters:
    """Flags that fix both the rank and the targets stand for every adapter, so a bake needs none in reach."""
    if not any("lora" in word for word in flags.words):
        return Adapters()
    values = values_of(given_flags(flags, folder))
    named = _listed(values.get("--lora-paths") or values.get("--lora-modules"))
    if not (values.get("--enable-lora") or values.get("--lora-paths")):
        return Adapters()
    rank, targets = values.get("--max-lora-rank"), sorted(map(str, _listed(values.get("--lora-target-modules"))))
    if usual := flags.known().defaults[""].get("--max-lora-rank"):  # vLLM pads each adapter, and wraps every module
        rank, targets = rank or plain(usual), targets or ["all"]
    if rank and targets:
        return Adapters(({"r": rank, "target_modules": targets},))
    found = {path: _read(located(path, folder)) for path in map(_path_in, named)}
    distinct = {json.dumps(config): config for config in found.values() if config}
    remedy = "Copy that file here, or give --max-lora-rank and --lora-target-modules."
    absent = (path for path, config in found.items() if not config)
    return Adapters(
        tuple(distinct[text] for text in sorted(distinct)),
        tuple(f"the LoRA adapter {path}, whose {_FILE} is out of reach. {remedy}" for path in absent),
    )


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value in (None, True) else [value]


def _path_in(named: Any) -> str:
    """The path in PATH, NAME=PATH, or a JSON object."""
    return str(named.get("lora_path") or named.get("path")) if isinstance(named, dict) else str(named).split("=", 1)[-1]


def _read(adapter: str) -> dict[str, Any] | None:
    path = Path(os.path.expanduser(adapter), _FILE)
    if not os.path.isfile(path) and not adapter.startswith(("/", ".", "~")):
        from huggingface_hub import hf_hub_download

        with suppress(Exception):  # its HTTP client's errors differ between releases
            path = Path(hf_hub_download(adapter, _FILE))
    if not os.path.isfile(path):
        return None
    config = parse_json(read_bytes(path, f"an adapter's {_FILE}"), str(path))
    rank, targets = config.get("r"), config.get("target_modules")
    if type(rank) is not int or rank < 1 or not isinstance(targets, str | list):
        raise InputError(f"{path} lacks a rank or targets; expected `r` and `target_modules`. Use the adapter's own.")
    return {"r": rank, "target_modules": targets if isinstance(targets, str) else sorted(map(str, targets))}
