"""Turns the engine's calls into calls of our kinds, extended to every M that serving can reach."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from dgprecompile.core.calls import GemmCall
from dgprecompile.core.fingerprint import digest
from dgprecompile.core.gpus import Gpu
from dgprecompile.core.kernels import KernelMap
from dgprecompile.core.warmup import KINDS, MAX_M, MSet, Shape, Target, recorded, shape_problem, under_its_kind
from dgprecompile.engines.engine import Engine
from dgprecompile.engines.rank import Limits
from dgprecompile.rehearsal.driver import Observed

# Calls each shape at these Ms, and leaves out those that DeepGEMM rejects.
Probe = Callable[[Mapping[Shape, MSet]], Mapping[Shape, KernelMap]]

# The entries that a shape was seen to launch, each set with the Ms that did.
_Launches = dict[frozenset[str], list[int]]

_ROW_ALIGNMENT = 128
_MOST_PROBED = 16384


def read(shown: Observed, engine: Engine[Any], gpu: Gpu, probe: Probe) -> tuple[list[GemmCall], list[KernelMap]]:
    """The calls that can be made again, and the kernels of those that cannot.

    A kind stands for a call only if DeepGEMM gives both the same kernels. Otherwise the call is replayed as it
    was made, and if even that gives other kernels, the engine's own are kept.
    """
    seen: dict[Shape, _Launches] = defaultdict(lambda: defaultdict(list))
    for_text: set[Shape] = set()
    for call in shown.calls:
        if call.line and call.entries:
            template, m = recorded.to_shape(call.line)
            for_text |= set() if call.for_images else {template}
            seen[template][frozenset(call.entries)].append(min(MAX_M, m or _rows(call.line)))
    guesses = {template: _guesses(template, seen, engine, gpu) for template in seen}

    calls: dict[Shape, GemmCall] = {}
    reached: set[str] = set()
    for candidates in (guesses, None):
        # A call whose kernels the kinds reach anyway needs no replay, and nor does one like an earlier one.
        candidates = candidates if candidates is not None else {t: [t] for t in _distinct(seen, reached)}
        wanted: dict[Shape, MSet] = defaultdict(MSet)
        for template, shapes in candidates.items():
            for shape in shapes:
                wanted[shape] |= MSet.of(ms[0] for ms in seen[template].values())
                # A warm-up may ask for the kernel of a large M with a small one, as vLLM's does for the pre-norm.
                if shown.limits and not (shape.template or KINDS[shape.kind].counts_requests(shape)):
                    wanted[shape] |= MSet.span(64, min(shown.limits.tokens, _MOST_PROBED), 64)
        found = probe(wanted) if wanted else {}
        for template, shapes in candidates.items():
            entries = frozenset().union(*seen[template])
            for shape in [s for s in shapes if s in found and entries <= found[s].sources.keys()][:1]:
                ms = MSet.of(m for ms in seen[template].values() for m in ms)
                earlier = calls[shape].seen if shape in calls else MSet()
                if template not in for_text and shown.limits:  # it is the vision tower's
                    ms |= MSet.of([min(MAX_M, shown.limits.patches)])
                calls[shape] = GemmCall(recorded.function_of(template), shape, 0, seen=earlier | ms)
                reached |= found[shape].sources.keys()
    return _stretched(calls.values(), shown.limits), _fixed(shown, reached)


def _rows(line: dict[str, Any]) -> int:
    """The rows of a call's first tensor, which stand for M in a call that is replayed only as it was seen."""
    first = (line["args"] or [None])[0]
    first = first[0] if isinstance(first, list) and first else first
    return max(1, first["shape"][0]) if isinstance(first, dict) and first.get("shape") else 1


def _guesses(template: Shape, others: Iterable[Shape], engine: Engine[Any], gpu: Gpu) -> list[Shape]:
    shape = under_its_kind(template, gpu.target)
    if shape.kind == "paged_metadata":  # the rules name it by the heads of the logits that follow it
        logits = (under_its_kind(other, gpu.target) for other in others)
        partner = next((s for s in logits if (s.kind, s.groups) == ("paged_logits", shape.groups)), shape)
        shape = replace(shape, n=partner.n, k=partner.k, style=partner.style)
    shapes = dict.fromkeys([*engine.variants(shape), shape]) if shape.kind != "recorded" else {}
    return [shape for shape in shapes if not shape_problem(shape, gpu.target)]


def _distinct(seen: Mapping[Shape, _Launches], reached: set[str]) -> list[Shape]:
    templates, covered = [], set(reached)
    for template, launches in seen.items():
        if new := frozenset().union(*launches) - covered:
            templates.append(template)
            covered |= new
    return templates


def _fixed(shown: Observed, reached: set[str]) -> list[KernelMap]:
    functions = {entry: call.function for call in shown.calls for entry in call.entries}
    by_function: dict[str, dict[str, str]] = defaultdict(dict)
    for entry, kernel in shown.kernels.items():
        if entry not in reached:
            by_function[functions.get(entry) or entry.split(".")[-2]][entry] = kernel.source_digest
    one, maps = MSet.of([1]), []
    for function, sources in sorted(by_function.items()):
        name = json.dumps({"function": function, "kernels": digest(sorted(sources))[:16]})
        maps.append(
            KernelMap(Shape("engine", 1, 1, template=name), one, {"seen": dict.fromkeys(sources, one)}, sources)
        )
    return maps


def _stretched(calls: Iterable[GemmCall], limits: Limits | None) -> list[GemmCall]:
    merged: dict[Shape, GemmCall] = {}
    calls = list(calls)
    shapes = {call.shape for call in calls}
    for call in calls:
        shape = call.shape
        fitted = replace(shape, fitted=True)
        shape = fitted if fitted in shapes else shape
        # An overlap that takes SMs away is skipped for some batches.
        for variant in {shape, shape if shape.template else replace(shape, num_sms=0)}:
            seen = call.seen | (merged[variant].seen if variant in merged else MSet())
            merged[variant] = call._replace(shape=variant, seen=seen)
    # A server that only decodes has not shown which calls see the tokens of the other ranks too.
    whole_step = limits is not None and any(call.seen.last >= limits.tokens for call in calls if call.shape.groups == 1)
    return [_stretch(call, limits, whole_step) for _, call in sorted(merged.items())]


def _stretch(call: GemmCall, limits: Limits | None, whole_step: bool) -> GemmCall:
    shape, kind, top = call.shape, KINDS[call.shape.kind], call.seen.last
    if shape.template and kind.call(shape, 1, "served", Target(0, 0)) == kind.call(
        shape, 2, "served", Target(0, 0)
    ):  # no M
        return call._replace(seen=MSet())
    if limits is None:  # the engine did not get as far as telling them
        return call._replace(max_m=top)
    gathered = limits.tokens * limits.replicas
    if kind.counts_requests(shape):
        most = limits.requests * limits.draft_tokens // shape.groups
    elif kind.aligned(shape):  # every token picks this rank's experts, and each expert is padded
        most = gathered * min(limits.top_k or shape.groups, shape.groups) + _ROW_ALIGNMENT * (shape.groups + 1)
    elif shape.kind.endswith("masked"):
        most = gathered
    elif shape.k == limits.latent or top > gathered:
        most = max(gathered, limits.prefix)
    else:
        most = limits.tokens if whole_step and top <= limits.tokens else gathered
    swept = limits.sweeps and shape.kind.endswith(("normal", "block32", "contiguous", "masked"))
    return call._replace(max_m=min(MAX_M, max(top, most)), swept=swept)
