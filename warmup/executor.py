"""Makes a shape's calls. The dry device and a real GPU run the same code."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from .adapter import DeepGemm
from .calls import Call, Dtype, Form, Operand, Target
from .kinds import KINDS
from .memory import backing_bytes
from .shapes import Shape

if TYPE_CHECKING:
    import torch

# Enough for one call, so that the next M finds the weights' views again.
_OPERANDS_KEPT = 16


def bind(value: Any, tensor: Callable[[Operand], torch.Tensor]) -> Any:
    """An argument with real tensors and dtypes in place of their descriptions."""
    cls = type(value)
    if cls is Operand:
        return tensor(value)
    if cls is tuple:
        return tuple([bind(item, tensor) for item in value])
    if cls is Dtype:
        import torch

        return getattr(torch, value.name)
    return value


class Executor:
    """Calls DeepGEMM for one shape."""

    def __init__(self, library: DeepGemm, shape: Shape, target: Target) -> None:
        self.library = library
        self.shape = shape
        self.target = target
        self.kind = KINDS[shape.kind]

    def alignments(self) -> list[int]:
        """Each row alignment that the shape is called under; 0 is DeepGEMM's own."""
        return [0, *self.library.fitted_alignments()] if self.shape.fitted else [0]

    def step(self) -> int:
        """What M must be a multiple of, under the settings now in force."""
        return self.library.alignment() if self.kind.aligned(self.shape) else 1

    def describe(self, m: int, form: Form) -> Call:
        return self.kind.call(self.shape, m, form.layout, self.target)

    def span(self, m: int, form: Form) -> int:
        """The size of the call's largest operand."""
        return max((operand.nbytes for operand in self.describe(m, form).operands()), default=0)

    def needs(self, m: int, form: Form, mirrored: bool) -> tuple[int, int]:
        """The memory behind the call's shared buffer, and what DeepGEMM allocates besides."""
        return backing_bytes(self.span(m, form), mirrored), self.describe(m, form).workspace

    @contextmanager
    def configured(self, alignment: int) -> Iterator[None]:
        """Put the shape's SM count and the row alignment in force."""
        # The server may be running under a reduced count of its own just now.
        settings = {"num_sms": self.target.num_sms, **self.kind.settings(self.shape)}
        if alignment:
            settings["alignment"] = alignment
        with self.library.configured(settings):
            yield

    def launcher(self, zeros: torch.Tensor) -> Callable[[int, Form], None]:
        """A function that makes the call for an M, with every operand a view of the bytes `zeros`.

        Operands can overlap, since GEMMs of zeros leave zeros, and zero is a valid index and count.
        The exception is the indexer's schedule, which gets a token for each request.
        """
        import torch

        typed: dict[str, torch.Tensor] = {}
        functions: dict[str, Callable[..., Any]] = {}

        @lru_cache(_OPERANDS_KEPT)
        def view(operand: Operand) -> torch.Tensor:
            dtype, shape, strides = operand
            if dtype not in typed:
                typed[dtype] = zeros.view(getattr(torch, dtype))
            return typed[dtype].as_strided(shape, strides)

        def launch(m: int, form: Form) -> None:
            name, args, kwargs, _ = self.describe(m, form)
            if name not in functions:
                functions[name] = self.library.function(name)
            if name == "get_paged_mqa_logits_metadata":
                # With every context empty, older builds read past the end of their shared memory.
                args = (torch.ones_like(view(args[0])), *args[1:])
            functions[name](*bind(args, view), **{key: bind(value, view) for key, value in kwargs.items()})

        return launch
