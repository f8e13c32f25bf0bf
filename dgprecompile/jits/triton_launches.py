"""Notes the arguments with which an engine launches Triton's kernels, and gives them back with other sizes."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, product
from typing import Any

from dgprecompile.jits.protocol import Builds
from dgprecompile.jits.ranks import ranks_among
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
    """The launches of one line that had the same arguments, none of them None in one and not in another."""

    sizes: set[Size]
    launches: Launches
    variants: dict[int, dict[str, Any]] = field(default_factory=dict)  # the arguments of one launch of each

    def ranks(self) -> Iterator[Changes]:
        """The changes that turn a launch into each rank's. Of a rank that is no constant, Triton tells three apart."""
        groups = {name: size for own in self.variants.values() for name, size in ranks_among(own).items()}
        sizes = [size for size in self.sizes if len(size.path) == 1 and size.path[0] in groups]
        ranks = (range(groups[str(size.path[0])])[: None if size.kind == "constant" else 3] for size in sizes)
        return (dict(zip(sizes, chosen, strict=True)) for chosen in product(*ranks))

    def launches_with(self, changes: Changes) -> Iterator[dict[str, Any]]:
        own = {size: value for size, value in changes.items() if size in self.sizes}
        return (_changed(arguments, own) for arguments in self.variants.values())


class CallSites:
    """The launches so far, by kernel and by the line that launched it."""

    def __init__(self) -> None:
        self._lines: dict[object, tuple[Any, dict[object, _Site]]] = {}

    def note(self, builds: Builds, function: Any, arguments: Mapping[str, Any], grid: Any, variant: object) -> None:
        """`variant` is the object that Triton keeps for these arguments."""
        sizes = _sizes(function, arguments, grid)
        _, sites = self._lines.setdefault((id(function), _caller()), (function, {}))
        if (key := tuple(sizes)) not in sites:
            named = [Size(*size) for size in key]
            sites[key] = _Site(set(named), Launches(named))
        site = sites[key]
        site.launches.note(builds.batch, tuple(sizes.values()), builds.reach)
        if id(variant) not in site.variants:
            site.variants[id(variant)] = _changed(arguments, {})

    def other_launches(self, limits: Sequence[int]) -> Iterator[tuple[Any, Iterator[dict[str, Any]]]]:
        """For each line, its kernel and the arguments that other batches could give that.

        A size that follows the batch does so whichever optional arguments are given. A kernel that is given its rank
        comes once for each rank.
        """
        for function, sites in self._lines.values():
            for site in sites.values():
                others = sorted(sites.values(), key=lambda other: other is not site)
                for rank in site.ranks():
                    as_seen: list[Changes] = [{}] if any(rank.values()) else []  # the first rank's are asked for
                    changes = chain(as_seen, *(other.launches.changes(limits) for other in others))
                    yield function, chain.from_iterable(site.launches_with(change | rank) for change in changes)


def _caller() -> tuple[Any, int]:
    frame: Any = sys._getframe()
    while frame.f_globals.get("__name__", "").startswith(("triton.", "dgprecompile.jits.")):
        frame = frame.f_back
    return frame.f_code, frame.f_lasti


def _sizes(function: Any, arguments: Mapping[str, Any], grid: Any) -> dict[tuple[_Path, Any], int]:
    """A launch's integers, by the fields of their `Size`. It runs under a tracer, so it makes few calls."""
    tensor, constants = sys.modules["torch"].Tensor, function.constexprs
    found: dict[tuple[_Path, Any], int] = {}
    waiting: list[tuple[_Path, Any, str]] = [((), tuple(grid) if isinstance(grid, tuple | list) else None, "extent")]
    for position, name in reversed(list(enumerate(function.arg_names))):
        waiting.append(((name,), arguments.get(name), "constant" if position in constants else "value"))
    while waiting:
        path, value, kind = waiting.pop()
        if type(value) is int:
            found[path, kind] = value
        elif isinstance(value, tensor):
            found[path, "offset"] = value.storage_offset() * value.element_size()
            for axis, extent in enumerate(value.shape):
                found[(*path, axis), "extent"] = extent
        elif type(value) is tuple:
            waiting += [((*path, position), value[position], kind) for position in reversed(range(len(value)))]
    return found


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
