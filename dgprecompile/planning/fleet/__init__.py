"""Plans the deployments of files: our own TOML, Kubernetes or Compose YAML, and shell scripts."""

import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from dgprecompile.core.errors import InputError
from dgprecompile.core.plan import Plan
from dgprecompile.engines import choose_engine
from dgprecompile.planning.fleet.entry import Entry, is_elsewhere, located
from dgprecompile.planning.fleet.files import entries_in
from dgprecompile.planning.planner import plan_each
from dgprecompile.planning.server import read_servers, refuse_unknown

log = logging.getLogger(__name__)


class Fleet(NamedTuple):
    plans: list[Plan]
    skipped: list[str]  # each entry that was left out, with the reason


def read_fleets(
    paths: Iterable[str | os.PathLike[str]], defaults: Mapping[str, Any], only: Sequence[str] = ()
) -> Fleet:
    """One plan for each deployment and GPU. `defaults` are keywords of `plan_each`, and fill the gaps in each."""
    files = list(dict.fromkeys(map(Path, paths)))
    engine = choose_engine(defaults["engine"]).name if defaults.get("engine") else None
    entries = entries_in(files, engine)
    _refuse_patches(entries)
    fleet, servers = Fleet([], []), []
    for entry in _chosen(entries, only) if only else entries:
        why = entry.skipped or entry.unreadable
        if engine and entry.engine not in (None, engine):
            why = f"it is for {entry.engine}, and --engine is {engine}"
        elif entry.unreadable and not defaults.get("allow_partial"):
            raise InputError(f"{entry.path}, {entry.label}: {why} --allow-partial leaves it out.")
        if why:
            fleet.skipped.append(f"{entry.name or entry.label}: {why}")
        else:
            servers.append(entry)
    if not servers:
        kind = f"{engine} deployment" if any(entry.engine for entry in entries) and engine else "deployment"
        reasons = "".join(f"\n  skipped {line}" for line in fleet.skipped[:20])
        raise InputError(
            f"{_listed(map(str, files))}: found no {kind} to plan; expected a table, container or service that starts "
            f"a server. Give a file that has one.{reasons}"
        )
    for entry in _with_model(servers, defaults["model"], engine) if defaults.get("model") else servers:
        with located(entry.path, entry.label):
            plans = _plans_of(entry, {**defaults, "model": None})
        fleet.plans.extend(plan for plan in plans if engine in (None, plan.engine))
        others = dict.fromkeys(plan.deployment for plan in plans if engine not in (None, plan.engine))
        fleet.skipped.extend(f"{entry.name or entry.label}: it also starts {other}" for other in others)
    for line in fleet.skipped:
        log.warning("skipped %s", line)
    return fleet


def _listed(names: Iterable[str]) -> str:
    every = list(names)
    return ", ".join(every[:100]) + ", ..." * (len(every) > 100)


def _refuse_patches(entries: list[Entry]) -> None:
    """Refuse a patch to another entry of the same name, since neither is right alone. Whole servers may share one."""
    first: dict[str, Entry] = {}
    for entry in entries:
        other = first.setdefault(entry.name, entry)
        is_part = any(each.skipped or each.lacks_image for each in (entry, other))
        if entry.name and other is not entry and is_part and not (other.skipped and entry.skipped):
            raise InputError(
                f"{entry.name} is in both {other.path} and {entry.path}, and one seems to change the other; expected "
                "whole deployments. Give what `kustomize build` or `docker compose config` prints."
            )


def _with_model(entries: list[Entry], model: str, engine: str | None) -> list[Entry]:
    """Put `--model` in place of the one model that is only on the servers' own disks."""
    absent: dict[int, set[str]] = {}
    for at, entry in enumerate(entries):
        own, flags, command, env, files = map(entry.options.get, ("model", "flags", "command", "env", "files"))
        with suppress(InputError):  # the planner says what is wrong with it
            servers = read_servers(
                own, flags or (), command, entry.engine or engine, env, entry.path.parent, files=files
            )
            absent[at] = {server.model for server in servers if server.model and is_elsewhere(server.model)}
    if len(models := sorted(set[str]().union(*absent.values()))) > 1:
        raise InputError(f"--model names one model, and {_listed(models)} are not here. Choose one with --only.")
    if not models:
        raise InputError("--deployments names its own models, and each can be read here. Leave --model out.")
    return [
        replace(entry, options={**entry.options, "model": model, "revision": None}) if absent.get(at) else entry
        for at, entry in enumerate(entries)
    ]


def _chosen(entries: list[Entry], only: Sequence[str]) -> list[Entry]:
    """The entries that `--only` names: by whole name, or else by some parts of one, such as the object's name."""
    chosen: set[int] = set()
    for name in only:
        found = [entry for entry in entries if name and entry.name == name]
        found = found or [entry for entry in entries if name and f"/{name}/" in f"/{entry.name}/"]
        if not found:
            names = _listed(entry.name for entry in entries if entry.name and not entry.skipped)
            expected = f"expected one of {names}." if names else "no deployment has a name. Give each a `name`."
            raise InputError(f"--only is {name!r}; {expected}")
        chosen.update(map(id, found))
    return [entry for entry in entries if id(entry) in chosen]


def _plans_of(entry: Entry, defaults: Mapping[str, Any]) -> list[Plan]:
    options = {**defaults, **entry.options, "folder": entry.path.parent}
    options["env"] = {**(defaults.get("env") or {}), **entry.options.get("env", {})}
    options["engine"] = entry.engine or defaults.get("engine")
    if defaults.get("from_engine") is False:  # --no-from-engine forbids it, whatever the file says
        options |= {"from_engine": False, "all_jits": False, "multi_gpu_graphs": False}
    given = options.pop("gpu", None)
    named = [gpu for gpu in (given if isinstance(given, list | tuple) else [given]) if gpu is not None]
    nodes, unknown = entry.placement, entry.unknown
    if nodes.unknown and not named:
        sentence = f"it asks for {nodes.unknown}, so its GPU is not known. Give --gpu, such as h200 or sm90:60."
        unknown = (*unknown, sentence)
    if not options.get("allow_partial"):
        refuse_unknown(unknown)
    plans = plan_each([*nodes.gpus, *(named if nodes.others else ())], **options)
    distinct = [plan for at, plan in enumerate(plans) if plan not in plans[:at]]  # a label and --gpu may agree
    return [replace(plan, name=entry.name, unknown=(*plan.unknown, *unknown)) for plan in distinct]
