"""Notes the arguments with which an engine launches Triton's kernels, and gives them back with other sizes."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from dgprecompile.jits.triton_variants import Changes, Launches, Size

_Path = tuple[str | int, ...]  # an argument's name, and then positions in its tuples


@dataclass
class _Pointer:
    """All that Triton reads of a tensor, so that a launch can be kept without its memory."""

    dtype: Any
    address: int

    def data_ptr(self) -> int:
        return self.address


@dataclass
class _Site:
    function: Any
    launches: Launches
    variants: dict[int, dict[str, Any]] = field(default_factory=dict)  # the arguments of one launch of each

    def other_launches(self, limits: Sequence[int]) -> Iterator[dict[str, Any]]:
        for changes in self.launches.changes(limits):
            yield from (_changed(arguments, changes) for arguments in self.variants.values())


class CallSites:
    """The launches so far, by kernel and by the line that launched it."""

    def __init__(self) -> None:
        self._sites: dict[object, _Site] = {}

    def note(self, batch: str, function: Any, arguments: Mapping[str, Any], grid: Any, variant: object) -> None:
        """`variant` is the object that Triton keeps for these arguments."""
        sizes = dict(_sizes(function, arguments, grid))
        if (key := (id(function), _caller(), *sizes)) not in self._sites:
            self._sites[key] = _Site(function, Launches(list(sizes)))
        site = self._sites[key]
        site.launches.note(batch, tuple(sizes.values()))
        if id(variant) not in site.variants:
            site.variants[id(variant)] = _changed(arguments, {})

    def other_launches(self, limits: Sequence[int]) -> Iterator[tuple[Any, Iterator[dict[str, Any]]]]:
        """For each line, its kernel and the arguments that other batches could give that."""
        return ((site.function, site.other_launches(limits)) for site in self._sites.values())


def _caller() -> tuple[Any, int]:
    frame: Any = sys._getframe()
    while frame.f_globals.get("__name__", "").startswith(("triton.", "dgprecompile.jits.")):
        frame = frame.f_back
    return frame.f_code, frame.f_lasti


def _sizes(function: Any, arguments: Mapping[str, Any], grid: Any) -> Iterator[tuple[Size, int]]:
    tensor = sys.modules["torch"].Tensor

    def within(path: _Path, value: Any, kind: Any) -> Iterator[tuple[Size, int]]:
        if type(value) is int:
            yield Size(path, kind), value
        elif isinstance(value, tensor):
            yield Size(path, "offset"), value.storage_offset() * value.element_size()
            yield from within(path, tuple(value.shape), "extent")
        elif type(value) is tuple:
            for position, item in enumerate(value):
                yield from within((*path, position), item, kind)

    for position, name in enumerate(function.arg_names):
        yield from within((name,), arguments.get(name), "constant" if position in function.constexprs else "value")
    yield from within((), tuple(grid) if isinstance(grid, tuple | list) else None, "extent")


def _changed(arguments: Mapping[str, Any], changes: Changes) -> dict[str, Any]:
    """The arguments with those changes, and with no tensor."""
    pointers, values = (sys.modules["torch"].Tensor, _Pointer), {size.path: value for size, value in changes.items()}

    def changed(path: _Path, value: Any) -> Any:
        if isinstance(value, pointers):
            return _Pointer(value.dtype, values.get(path, value.data_ptr()))
        if type(value) is tuple:
            return tuple(changed((*path, position), item) for position, item in enumerate(value))
        return values.get(path, value)

    return {name: changed((name,), value) for name, value in arguments.items()}
