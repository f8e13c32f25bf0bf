"""Stands in for torch.compile, for the functions that an engine gives to Inductor.

Dynamo traces each call in the engine's process, so its own guards say when a server would compile again, and with which
sizes dynamic. A fork then makes that same call under the real torch.compile.
"""

import sys
import traceback
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial, wraps
from pathlib import Path
from typing import Any
from unittest.mock import patch

from dgprecompile.jits.inductor import entries, untimed
from dgprecompile.jits.protocol import TORCH_COMPILE, Builds

_OURS = str(Path(__file__).parents[2])
_BYTES = 1 << 30
# A server stops at 8 graphs of a function, but its traffic may bring any 8.
_MOST_GRAPHS = 64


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
        self._builds, self._tracing = builds, False
        self._graphs: list[tuple[list[Any], list[Any]]] = []  # of the last call: the code traced, and the inputs
        self._seen: set[str] = set()
        self._left: set[str] = set()

    def in_place_of(self, original: Any) -> Any:
        self._original = original
        return self._compile

    def _compile(self, function: Any = None, **options: Any) -> Any:
        if function is None:
            return partial(self._compile, **options)
        backend, name = options.get("backend") or "inductor", getattr(function, "__name__", type(function).__name__)
        if options.get("disable"):
            return function
        if backend != "inductor" and self._builds.building == TORCH_COMPILE:  # the engine's own, for its model
            return self._original(function, **options)
        if backend != "inductor" or isinstance(function, sys.modules["torch"].nn.Module):
            if backend != "eager":
                self._builds.leave(TORCH_COMPILE, f"{name}, since it is not a function that goes straight to Inductor")
            return function
        shapes = {name: options[name] for name in ("dynamic", "fullgraph") if name in options}
        traced = cache(lambda: self._original(function, backend=self._note, **shapes))

        @wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            if self._builds.takes(TORCH_COMPILE) and not (self._tracing or name in self._left or _is_inlined()):
                self._request(name, lambda: traced()(*args, **kwargs), partial(compiled, args, kwargs), options)
            return function(*args, **kwargs)

        def compiled(args: Any, kwargs: Any) -> None:
            self._original(function, **options)(*args, **kwargs)

        vars(call)["_torchdynamo_inline"] = function  # as the real wrapper has, so that Dynamo sees through it
        return call

    def _note(self, graph: Any, inputs: list[Any]) -> Any:
        self._graphs.append((list(sys.modules["torch"]._guards.TracingContext.get_traced_code() or ()), inputs))
        return graph.forward

    def _request(self, name: str, trace: Callable[[], None], compile_it: Callable[[], None], options: Any) -> None:
        builds, torch = self._builds, sys.modules["torch"]
        if builds.graphs.withheld:
            builds.leave(TORCH_COMPILE, builds.graphs.withheld)
            return
        self._graphs, self._tracing = [], True
        with builds.unstubbed():
            try:
                torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, _MOST_GRAPHS)
                trace()
            except Exception as error:
                traceback.print_exc()
                self._leave(name, f"Dynamo cannot trace it on the dry device ({untimed.first_line(error)})")
            if any(code.co_filename.startswith(_OURS) for codes, _ in self._graphs for code in codes):
                self._leave(name, "it calls what a rehearsal has to replace")
            if self._graphs and name not in self._left:
                is_dynamic = any(isinstance(own, torch.SymInt) for _, inputs in self._graphs for own in inputs)
                if builds.batch and name not in self._seen and not (is_dynamic or options.get("dynamic")):
                    builds.leave(TORCH_COMPILE, f"{name}, for the sizes of the first request that reaches it")
                self._seen.add(name)
                work = partial(untimed.build, builds, name, partial(self._on_each_device, compile_it))
                builds.now(TORCH_COMPILE, name, work, memory=_BYTES)
        self._graphs, self._tracing = [], False

    def _leave(self, name: str, why: str) -> None:
        self._left.add(name)
        self._builds.leave(TORCH_COMPILE, f"{name}, since {why}")

    def _on_each_device(self, compile_it: Callable[[], None]) -> list[Path]:
        """Compile for each GPU of a node, since the generated code names its own. They share Triton's kernels."""
        torch, root, keys = sys.modules["torch"], self._builds.root(TORCH_COMPILE), set[Path]()
        entries.take_baked_first(root, keys.add)
        for index in range(self._builds.graphs.devices):
            with patch("torch._dynamo.reset_code_state"):  # it would forget which sizes have become dynamic
                torch._dynamo.reset_code_caches()
            with torch.cuda.device(index), _tensors_seen_on(torch.device("cuda", index)):
                compile_it()
        if torch._dynamo.utils.counters["inductor"]["fxgraph_cache_bypass"]:
            raise untimed.NotStored("Inductor keeps no such graph in its cache")
        return [folder for key in sorted(keys) for folder in entries.keep(root, key)]


def _tensors_seen_on(device: Any) -> Any:
    """Have Dynamo take each tensor of this rank's GPU to be on another."""
    describer = sys.modules["torch._subclasses.meta_utils"].MetaTensorDescriber
    describe = describer.describe_tensor

    def described(*args: Any, **kwargs: Any) -> Any:
        found = describe(*args, **kwargs)
        return replace(found, device=device) if found.device.type == device.type else found

    return patch.object(describer, "describe_tensor", described)
