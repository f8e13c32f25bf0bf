"""Finds the containers in Kubernetes objects, whatever their kind."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from dgprecompile.core.errors import InputError
from dgprecompile.planning.fleet.containers import Container, no_server, with_container
from dgprecompile.planning.fleet.entry import (
    Entry,
    Placement,
    Table,
    list_at,
    located,
    table_at,
    tables_at,
    text_at,
    text_of,
)
from dgprecompile.planning.fleet.nodes import gpu_count, other_accelerator, placement
from dgprecompile.planning.fleet.objects import Object, Objects, Pod
from dgprecompile.planning.fleet.operators import MODEL_MOUNT, group_pods, operated_pods
from dgprecompile.planning.fleet.pod_variables import expanded, mounted_files, variables_of

_REMEDY = "Give its ConfigMap or Secret with another --deployments, or write it under `value`."
_COST = 20  # of reading a container, in values


def entries_of(found: Object, objects: Objects, engine: str | None) -> Iterator[Entry]:
    with located(found.path, found.title or found.place):
        pods = []
        for pod in operated_pods(found, objects) or _pods_in(found.body, ()):
            containers = [(each, key) for key in ("initContainers", "containers") for each in tables_at(pod.spec, key)]
            objects.budget.spend(sum(_COST + len(list_at(each, "env")) for each, _ in containers))
            pods.append((pod, containers))
    seen = Counter[str]()

    def entry_at(*place: str) -> Entry:
        label = "/".join(filter(None, [found.title or found.place, *place]))
        seen[label] += 1
        label += f"-{seen[label]}" if seen[label] > 1 else ""
        return Entry(found.path, label, label if found.title else "")

    for pod, containers in pods:
        if pod.skipped or pod.unreadable:
            yield replace(entry_at(*pod.place), skipped=pod.skipped, unreadable=pod.unreadable)
        for number, (container, key) in enumerate(containers, 1):
            name = container.get("name", number)
            entry = entry_at(*pod.place, str(name if isinstance(name, str) else number))
            with located(entry.path, entry.label):
                # An init container has to end, so it is no server, unless it is a sidecar.
                lasts = key == "containers" or container.get("restartPolicy") == "Always"
                entry = _read(entry, container, lasts and gpu_count(container) > 0, pod, found, objects, engine)
            yield entry


def _pods_in(node: Any, place: tuple[str, ...]) -> Iterator[Pod]:
    if isinstance(node, list):
        for item in node:
            name = item.get("name") or item.get("groupName") if isinstance(item, dict) else None
            if isinstance(item, dict | list):
                yield from _pods_in(item, (*place, name[:253]) if isinstance(name, str) else place)
    elif isinstance(node.get("containers"), list):
        yield Pod(place, node)
    elif "leaderWorkerTemplate" in node:  # a LeaderWorkerSet, or a role of a DisaggregatedSet
        yield from group_pods(place, table_at(node, "leaderWorkerTemplate"))
    else:
        parts = (value for key, value in node.items() if key != "status" and isinstance(value, dict | list))
        pods = [pod for part in parts for pod in _pods_in(part, place)]
        # Some other operator's object may stand for a container itself.
        yield from pods or ([Pod(place, {**node, "containers": [{**node, "name": ""}]})] if _wants_gpu(node) else [])


def _wants_gpu(node: Table) -> bool:
    try:
        return "resources" in node and gpu_count(node) > 0
    except InputError:  # its `resources` are something else, such as a Role's
        return False


def _read(
    entry: Entry, container: Table, wants_gpu: bool, pod: Pod, owner: Object, objects: Objects, engine: str | None
) -> Entry:
    command, args = ([text_of(word, key) for word in list_at(container, key)] for key in ("command", "args"))
    if resource := other_accelerator(container):
        return replace(entry, skipped=f"it asks for {resource}, and DeepGEMM runs only on NVIDIA's GPUs")
    if not command and not args:
        return no_server(entry, False, wants_gpu)
    env, unknown = variables_of(container, pod, owner, objects)
    command, args = ([expanded(word, env, objects.budget) for word in words] for words in (command, args))
    if pod.evaluated:
        command, args = ["bash", "-c"], [" ".join(" ".join([*command, *args]).split())]
    files = mounted_files(container, pod.spec, owner, objects)
    read = Container(text_at(container, "image"), command or None, args, env, wants_gpu, _REMEDY, files)
    entry = with_container(replace(entry, unknown=(*pod.unknown, *unknown)), read, engine)
    if entry.unreadable and pod.has_leader and _only_joins_ray(" ".join([*command, *args])):
        return replace(
            entry, unreadable="", skipped="it joins its leader's Ray cluster, which the leader's plan covers"
        )
    if not entry.engine:
        return entry
    objects.spend_on([pod.spec.get("nodeSelector"), pod.spec.get("affinity")])
    nodes = placement(pod.spec, container)
    if pod.unknown_gpu and nodes.others:
        nodes = Placement(nodes.gpus, unknown=pod.unknown_gpu)
    entry = replace(entry, placement=nodes)
    if not pod.model_uri:
        return entry
    text = " ".join([*command, *args, *files.values()])
    objects.budget.spend(0, len(text))
    by_variable = any(value == MODEL_MOUNT and name in text for name, value in env.items())
    return (
        _with_model(entry, pod.model_uri) if by_variable or re.search(rf"{MODEL_MOUNT}/?(?![\w/.-])", text) else entry
    )


def _only_joins_ray(command: str) -> bool:
    """Whether the command only joins a Ray cluster, by `ray start` or by the script in vLLM's image."""
    joins = re.search(r"\bray start [^;&|\n]{0,200}--address|(multi-node-serving|ray_init)\.sh worker\b", command)
    return bool(joins) and not re.search(r"(vllm|sglang)( serve|\.)", command)


def _with_model(entry: Entry, uri: str) -> Entry:
    """The entry with the model at `uri`, which the operator would fetch and mount for the server."""
    if found := re.fullmatch(r"hf://([^:@]+?)/?(?:[:@](.+))?", uri):
        return replace(entry, options={**entry.options, "model": found[1], "revision": found[2]})
    return entry if os.path.exists(MODEL_MOUNT) else replace(entry, options={**entry.options, "model": uri})
