"""Stands in for torch.compile, for the functions that an engine gives to Inductor.

At start-up, Dynamo traces each call in the engine's process, so its own guards say when a server would compile again,
and with which sizes dynamic. A fork then makes that same call under the real torch.compile. A call in traffic that none
of those graphs fits is kept, and is compiled when the traffic is over.
"""

import sys
import traceback
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial, wraps
from typing import Any

from dgprecompile.jits.inductor import replay, untimed
from dgprecompile.jits.inductor.replay import Call
from dgprecompile.jits.protocol import TORCH_COMPILE, Builds

_BYTES = 1 << 30
_MOST_KEPT = 12


def in_one_graph(model: Any, *args: Any, **kwargs: Any) -> Any:
    """Run a model that a server compiles whole. The functions that it calls then have no graphs of their own."""
    return model.forward(*args, **kwargs)


def _is_inlined() -> bool:
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code is in_one_graph.__code__:
            return True
        if frame.f_globals.get("__name__") == "torch._ops":  # Dynamo does not look into an operator
            break
    return False


class Functions:
    def __init__(self, builds: Builds) -> None:
        self._builds, self._tracing, self._graphs = builds, False, 0
        self._untraceable: set[str] = set()
        # For each function, and each outline of its arguments, the calls by their sizes.
        self._kept: dict[str, dict[Any, dict[Any, Call]]] = defaultdict(lambda: defaultdict(dict))

    def in_place_of(self, original: Any) -> Any:
        self._original = original
        self._builds.after_traffic(TORCH_COMPILE, self._compile_kept)
        return self._compile

    def _compile(self, function: Any = None, **options: Any) -> Any:
        if function is None:
            return partial(self._compile, **options)
        backend = options.get("backend") or "inductor"
        name = getattr(function, "__qualname__", type(function).__name__)
        if options.get("disable"):
            return function
        if backend != "inductor" and self._builds.building == TORCH_COMPILE:  # the engine's own, for its model
            return self._original(function, **options)
        if backend != "inductor" or isinstance(function, sys.modules["torch"].nn.Module):
            if backend != "eager":
                self._builds.leave(TORCH_COMPILE, f"{name}, since it is not a function that goes straight to Inductor")
            return function
        shapes = {option: options[option] for option in ("dynamic", "fullgraph") if option in options}
        traced = cache(lambda: self._original(function, backend=self._count, **shapes))
        compiled = partial(self._original, function, **options)

        @wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            if self._builds.takes(TORCH_COMPILE) and not (self._tracing or name in self._untraceable or _is_inlined()):
                self._request(name, traced, Call.made_now(compiled, args, kwargs), options)
            return function(*args, **kwargs)

        vars(call)["_torchdynamo_inline"] = function  # as the real wrapper has, so that Dynamo sees through it
        return call

    def _count(self, graph: Any, inputs: list[Any]) -> Any:
        self._graphs += 1
        return graph.forward

    def _request(self, name: str, traced: Callable[[], Any], call: Call, options: Mapping[str, Any]) -> None:
        if withheld := self._builds.graphs.withheld:
            self._builds.leave(TORCH_COMPILE, withheld)
            return
        self._tracing = True
        with self._builds.unstubbed():
            if not self._builds.batch:
                self._at_start(name, traced(), call)
            elif not _fits_a_graph(traced(), call):
                self._keep(name, call, options.get("dynamic"))
        self._tracing = False

    def _at_start(self, name: str, traced: Any, call: Call) -> None:
        earlier = self._graphs
        try:
            traced(*call.args, **call.kwargs)
        except Exception as error:
            traceback.print_exc()
            self._untraceable.add(name)
            why = f"Dynamo cannot trace it on the dry device ({untimed.first_line(error)})"
            self._builds.leave(TORCH_COMPILE, f"{name}, since {why}")
        else:
            if self._graphs > earlier:
                self._build(name, [[call]], in_traffic=False)

    def _keep(self, name: str, call: Call, dynamic: bool | None) -> None:
        """Keep the first call of each outline. Unless all sizes are dynamic at once, a second makes some so."""
        kept = self._kept[name]
        outline, sizes = call.outline()
        if sizes not in kept[outline] and len(kept[outline]) < (1 if dynamic else 2):
            if sum(map(len, kept.values())) < _MOST_KEPT:
                kept[outline][sizes] = call
            else:
                self._builds.leave(TORCH_COMPILE, f"{name}, beyond the first {_MOST_KEPT} ways that traffic calls it")

    def _compile_kept(self, limits: Sequence[int]) -> None:
        with self._builds.unstubbed():
            for name, kept in self._kept.items():
                calls = [call for by_sizes in kept.values() for call in by_sizes.values()]
                self._build(name, replay.orders_of(calls), in_traffic=True)

    def _build(self, name: str, orders: Sequence[Sequence[Call]], in_traffic: bool) -> None:
        work = partial(replay.compile_each, self._builds, name, orders, in_traffic)
        self._builds.now(TORCH_COMPILE, name, partial(untimed.build, self._builds, name, work), memory=_BYTES)


def _fits_a_graph(traced: Any, call: Call) -> bool:
    with suppress(RuntimeError), sys.modules["torch"].compiler.set_stance("fail_on_recompile"):
        traced(*call.args, **call.kwargs)
        return True
    return False
