"""Makes a function's calls again under the real torch.compile, in a build's own process."""

import copy
import dataclasses
import sys
from collections.abc import Callable, Sequence
from itertools import permutations
from pathlib import Path
from typing import Any, NamedTuple

from dgprecompile.core.stubs import replace
from dgprecompile.jits.inductor import entries
from dgprecompile.jits.inductor.untimed import NotStored
from dgprecompile.jits.protocol import TORCH_COMPILE, Builds

_OURS = str(Path(__file__).parents[2])


class Call(NamedTuple):
    compiled: Callable[[], Any]  # gives the function, under the real torch.compile
    args: Any
    kwargs: Any
    has_gradients: bool
    is_inference: bool

    @classmethod
    def made_now(cls, compiled: Callable[[], Any], args: Any, kwargs: Any) -> "Call":
        torch = sys.modules["torch"]
        return cls(compiled, args, kwargs, torch.is_grad_enabled(), torch.is_inference_mode_enabled())

    def make(self) -> None:
        torch = sys.modules["torch"]
        with torch.inference_mode(self.is_inference), torch.set_grad_enabled(self.has_gradients):
            self.compiled()(*self.args, **self.kwargs)

    def outline(self) -> tuple[Any, Any]:
        """What a graph with dynamic sizes goes by, and the sizes. Dynamo fixes 0 and 1, and joins equal sizes."""
        torch, sizes = sys.modules["torch"], list[int]()

        def of_size(size: int) -> object:
            sizes.append(size)
            return size if size < 2 else f"s{sizes.index(size)}"

        def of_value(value: Any) -> object:
            if isinstance(value, torch.Tensor):
                base = None if value._base is None else value._base.dim()
                layout = value.is_contiguous(), value.storage_offset() > 0, base
                return value.dtype, value.device.type, layout, tuple(map(of_size, value.shape))
            if type(value) is int:
                return of_size(value)
            return value if isinstance(value, bool | float | str | None) else type(value)

        leaves, nesting = torch.utils._pytree.tree_flatten((self.args, self.kwargs))
        return (str(nesting), self.has_gradients, self.is_inference, *map(of_value, leaves)), tuple(sizes)


def orders_of(calls: Sequence[Call]) -> list[Sequence[Call]]:
    """The orders in which traffic may bring some calls. A graph's key holds the names of its dynamic sizes.

    Dynamo chooses those by the calls that it has compiled before. Of more than four calls, only each pair is tried.
    """
    return [*permutations(calls)] if len(calls) <= 4 else [calls, *permutations(calls, 2)]


def compile_each(builds: Builds, name: str, orders: Sequence[Sequence[Call]], in_traffic: bool) -> list[Path]:
    """Compile each order of calls as a server would from here on, for each GPU of a node, and return the artifacts.

    Generated code names its GPU, so each has graphs of its own. They share Triton's kernels.
    """
    torch, root, keys = sys.modules["torch"], builds.root(TORCH_COMPILE), list[Path]()
    entries.take_baked_first(root, keys.append)
    replace("torch._inductor.compile_fx:compile_fx", lambda own: _checking(own, builds, name, in_traffic))
    replace("torch._subclasses.meta_utils:MetaTensorDescriber.describe_tensor", _on_the_current_gpu)
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, *map(len, orders))
    history = copy.deepcopy(torch._dynamo.pgo.get_code_state())  # of the sizes that have changed

    met: set[tuple[int, Path]] = set()  # a key may have several graphs, and a call's sizes choose among them

    def adds_a_graph(calls: Sequence[Call]) -> bool:
        known = len(met)
        torch._dynamo.reset_code_caches()
        torch._dynamo.pgo.get_code_state().update(copy.deepcopy(history))
        for call in calls:
            earlier = len(keys)
            call.make()
            met.update((id(call), key) for key in keys[earlier:])
        return len(met) > known

    for index in range(builds.graphs.devices):
        torch.cuda.set_device(index)
        # Most orders repeat the graphs of earlier ones, and would do so on the next GPU too.
        orders = list(filter(adds_a_graph, orders))
    if torch._dynamo.utils.counters["inductor"]["fxgraph_cache_bypass"]:
        raise NotStored("Inductor keeps no such graph in its cache")
    return [folder for key in sorted(set(keys)) for folder in entries.keep(root, key)]


def _checking(compile_graph: Any, builds: Builds, name: str, in_traffic: bool) -> Any:
    """Wrap Inductor so that a graph which cannot be stored runs as it is written, and costs the function no other."""
    torch = sys.modules["torch"]

    def compiled(graph: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return checked(graph, *args, **kwargs)
        except NotStored as why:
            builds.leave(TORCH_COMPILE, f"a graph of {name}, since {why}")
            return lambda *inputs: graph(*map(_moved_to_the_current_gpu, inputs))

    def checked(graph: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if any(code.co_filename.startswith(_OURS) for code in torch._guards.TracingContext.get_traced_code() or ()):
            raise NotStored("it calls what a rehearsal has to replace")
        is_fixed = not any(isinstance(value, torch.SymInt) for value in inputs)
        is_first = not torch._guards.CompileContext.current_compile_id().frame_compile_id
        if in_traffic and is_fixed and is_first and torch._dynamo.config.assume_static_by_default:
            builds.leave(TORCH_COMPILE, f"{name}, for the sizes of the first request that reaches it")
        return compile_graph(graph, inputs, *args, **kwargs)

    return compiled


def _on_the_current_gpu(describe: Any) -> Any:
    """Have Dynamo take the rehearsed rank's tensors for another's."""
    torch = sys.modules["torch"]

    def described(*args: Any, **kwargs: Any) -> Any:
        found, gpu = describe(*args, **kwargs), torch.device("cuda", torch.cuda.current_device())
        return dataclasses.replace(found, device=gpu) if found.device.type == gpu.type else found

    return described


def _moved_to_the_current_gpu(value: Any) -> Any:
    """torch's own operators compare their operands' GPUs. No kernel runs, so the values need not move."""
    if not getattr(value, "is_cuda", False):
        return value
    return sys.modules["torch"].empty_strided(value.shape, value.stride(), dtype=value.dtype, device="cuda")
