"""Skips the layers that would only repeat an earlier one, so that a rehearsal does not grow with a model's depth.

Every layer is still built, so the engine sizes its KV cache and its kernels for all of them. In each forward pass, the
first and the last run. Another is skipped, and hands on its input, only if all of this holds for an earlier layer, its
*twin*:

- The two are built alike.
- The twin has run in this pass, on inputs that are alike, and its output is like what is handed on.
- For each function that the twin has just run, there was a pass in which it ran that function and both were traced.
- In no such pass did the layer run a function, or make a request of a JIT, that the twin did not.

The last two are for what no attribute shows, as when a layer looks up its window by its index.
"""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, is_dataclass
from functools import cached_property, partial
from operator import is_
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakValueDictionary

from dgprecompile.core.stubs import Stub
from dgprecompile.rehearsal.stage.likeness import SCALARS, are_alike, is_a_place, outline
from dgprecompile.rehearsal.stage.tracer import Function, Trace, traced


class _Run(NamedTuple):
    """A call of a layer that later ones may repeat."""

    layer: int
    trace: Trace
    output: Any  # its outline


@dataclass
class _Pass:
    """One forward pass through a stack."""

    shared: list[Any]  # the objects that every layer so far was given, such as the batch
    index: int = -1
    skips: bool = True
    runs: dict[Any, list[_Run]] = field(default_factory=lambda: defaultdict(list))  # by kind and outline of inputs
    output: Any = None  # of the last layer that ran
    output_outline: Any = None
    last_run: int = -1  # that layer, or its twin
    inputs_outline: Any = None
    is_handed_on: bool = False  # the inputs hold that output
    _given: list[Any] = field(default_factory=list)

    def arrive(self, index: int, args: Any, kwargs: dict[str, Any]) -> None:
        self.index, given = index, [*args, *kwargs, *kwargs.values()]
        if len(given) == len(self._given) and all(map(is_, given, self._given)):
            return  # the last layer was given the same, and was skipped
        leaves, handed = list(_leaves(given)), list(_leaves(self.output))
        self._given, self.shared = given, [leaf for leaf in self.shared if _is_among(leaf, leaves)]
        self.is_handed_on = bool(handed) and _is_among(handed[0], leaves)

        def key_of(value: Any) -> Any:
            if _is_among(value, self.shared):
                return id(value)
            # What only some layers get, such as a collector of hidden states for a draft model, is like no other.
            return self.output_outline if _is_among(value, handed) else object()

        # A layer's place may be among them. If that reaches a kernel, the traces differ.
        named = {name: value for name, value in kwargs.items() if not is_a_place(name, value)}
        self.inputs_outline = outline((args, named), key_of)

    def leave(self, output: Any) -> None:
        self._given, self.last_run, self.output = [], self.index, output
        self.output_outline = outline(output, _of_a_result)


class _Stack:
    """The layers of one `ModuleList`."""

    def __init__(self) -> None:
        self.layers: WeakValueDictionary[int, Any] = WeakValueDictionary()
        self._pass: _Pass | None = None
        self._functions: dict[int, set[Function]] = defaultdict(set)  # all that each layer has been seen to run
        # For each layer and twin, the twin's functions in the passes in which they were compared.
        self._twins: dict[int, dict[int, set[Function]]] = defaultdict(dict)
        self._unlike: set[tuple[int, int]] = set()

    @cached_property
    def _kinds(self) -> dict[int, int]:
        """For each inner layer that is built like another, the first of those."""
        firsts: dict[int, list[int]] = {}
        for index in sorted(self.layers)[1:-1]:
            alike = (first for first in firsts if are_alike(self.layers[first], self.layers[index]))
            firsts.setdefault(next(alike, index), []).append(index)
        return {index: first for first, indices in firsts.items() if len(indices) > 1 for index in indices}

    def call(self, index: int, run: Callable[[], Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if not self._kinds:  # found now, since a layer that has run may have attributes which the others still lack
            return run()
        if (this := self._pass) is None or index <= this.index:
            this = self._pass = _Pass(shared=list(_leaves((args, kwargs))))
        this.arrive(index, args, kwargs)
        if index not in self._kinds:
            this.leave(run())
        elif not self._may_skip(this, earlier := this.runs[self._kinds[index], this.inputs_outline]):
            with traced() as trace:
                output = run()
            this.leave(output)
            self._compare(this, _Run(index, trace, this.output_outline), earlier)
        if index + 1 not in self.layers:  # or the engine would count the pass's tensors as memory in use
            self._pass = None
        return this.output

    def _may_skip(self, this: _Pass, earlier: list[_Run]) -> bool:
        twins = self._twins[this.index]
        return (
            this.skips
            and this.is_handed_on
            and any(
                run.layer in twins
                and run.trace.functions <= twins[run.layer]
                and run.output == this.output_outline
                # A layer may leave work to the next one, in the batch. So one that will run must follow the right kind.
                and (run.layer == this.last_run or self._twins[this.index + 1])
                for run in earlier
            )
        )

    def _compare(self, this: _Pass, run: _Run, earlier: list[_Run]) -> None:
        """Note which of the pass's earlier runs this one repeated. If none, later ones may repeat it."""
        twins, known = self._twins[run.layer], self._functions[run.layer]
        if not run.trace.functions <= known:  # its twins will have to be compared again, each after its own neighbour
            this.skips = False
            known |= run.trace.functions
        repeats = False
        for other in earlier:
            if not other.trace.covers(run.trace) or other.output != run.output:
                self._unlike.add((run.layer, other.layer))
                twins.pop(other.layer, None)
            elif (run.layer, other.layer) not in self._unlike:
                twins.setdefault(other.layer, set()).update(other.trace.functions)
                repeats, this.last_run = True, other.layer
        if not repeats:
            earlier.append(run)


def _of_a_result(value: Any) -> Any:
    """A record is compared by its fields. Anything else is a part of the layer or the engine, and goes by its type."""
    return None if is_dataclass(value) or hasattr(value, "__struct_fields__") else type(value)


def _is_among(value: Any, others: list[Any]) -> bool:
    return any(value is other for other in others)


def _leaves(value: Any) -> Iterator[Any]:
    """The tensors and other objects among some arguments or results."""
    if isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _leaves(item)
    elif not isinstance(value, SCALARS):
        yield value


class Layers:
    """Finds the model's stacks of layers as they are built, and takes each call of a layer."""

    def __init__(self) -> None:
        self._stacks: WeakKeyDictionary[Any, _Stack] = WeakKeyDictionary()
        self._places: WeakKeyDictionary[Any, tuple[_Stack, int]] = WeakKeyDictionary()
        self._in_a_layer = False

    def stubs(self) -> list[Stub]:
        why = "layers that are alike ask for the same kernels"
        return [
            Stub("torch.nn:ModuleList.add_module", self._noting, why),
            Stub("torch.nn:Module._call_impl", self._skipping, why),
        ]

    @contextmanager
    def lifted(self) -> Iterator[None]:
        """Run every layer, and trace none."""
        module, tracer = sys.modules["torch"].nn.Module, sys.gettrace()
        skipping, module._call_impl = module._call_impl, self._call_impl
        sys.settrace(None)
        try:
            yield
        finally:
            module._call_impl = skipping
            sys.settrace(tracer)

    def _noting(self, add_module: Any) -> Any:
        def add(layers: Any, name: str, layer: Any) -> None:
            add_module(layers, name, layer)
            if layer is not None and layer not in self._places:  # a slice of the list adds it again
                stack, index = self._stacks.setdefault(layers, _Stack()), len(layers) - 1
                self._places[layer], stack.layers[index] = (stack, index), layer

        return add

    def _skipping(self, call_impl: Any) -> Any:
        self._call_impl = call_impl

        def call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            if self._in_a_layer or module not in self._places:
                return call_impl(module, *args, **kwargs)
            (stack, index), self._in_a_layer = self._places[module], True
            try:
                return stack.call(index, partial(call_impl, module, *args, **kwargs), args, kwargs)
            finally:
                self._in_a_layer = False

        return call
