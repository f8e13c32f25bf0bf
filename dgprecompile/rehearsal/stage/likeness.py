"""Tells whether two layers, or the arguments of two calls, are alike but for their place and their tensors' values."""

import re
import sys
import weakref
from collections.abc import Callable, Mapping
from enum import Enum
from functools import partial
from logging import Logger
from types import FunctionType, MethodType, ModuleType
from typing import Any, cast

SCALARS = (bool, int, float, str, bytes, type(None))
_DEEPEST = 6
_DEVICE_ADDRESSES = range(1 << 56, 1 << 58)  # those that the dry device hands out

# The names under which a layer, or a call of one, holds its place in the stack or in the KV cache.
_PLACE = re.compile(r"(.*_)?(layer|block)_?(ids?|idx|index|num|number)")
_NUMBER_IN_A_PATH = re.compile(r"(?<=\.)\d+(?=\.|$)|^\d+(?=\.)")
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")


def _parts_of(value: Any) -> Mapping[Any, Any] | None:
    """What an object holds, by name. None if that cannot be seen."""
    if isinstance(value, dict):
        return value
    if isinstance(value, list | tuple):
        return dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    if isinstance(value, FunctionType):
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        held = {name: cell.cell_contents for name, cell in cells}
        return {**held, "": (value.__code__, value.__defaults__, value.__kwdefaults__)}
    if isinstance(value, MethodType):
        return {"function": value.__func__, "of": value.__self__}
    if isinstance(value, partial):
        return {**value.keywords, "": (value.func, value.args)}
    if isinstance(value, weakref.ref):
        return {"": value()}
    slots = [name for base in type(value).__mro__ for name in vars(base).get("__slots__", ()) if name[:2] != "__"]
    if isinstance(value, type) or not (slots or hasattr(value, "__dict__")):
        return None
    return {**getattr(value, "__dict__", {}), **{name: getattr(value, name, None) for name in slots}}


def _layout_of(tensor: Any) -> tuple[Any, ...]:
    """All that a kernel can be chosen by."""
    misalignment = tensor.storage_offset() * tensor.element_size() % 16
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.is_cuda, misalignment


def _scalar(value: Any) -> Any:
    """A tensor's address, which an engine may note or hand to a kernel, counts only by its alignment."""
    return ("address", value % 16) if type(value) is int and value in _DEVICE_ADDRESSES else value


def outline(value: Any, key_of: Callable[[Any], Any], depth: int = 0) -> Any:
    """A key that is equal for values that are alike. `key_of` gives an object's key, or None to look inside it."""
    if type(value) in SCALARS or isinstance(value, Enum):
        return type(value), _scalar(value)
    if isinstance(value, sys.modules["torch"].Tensor):
        return _layout_of(value), *vars(value)
    if isinstance(value, tuple | list) and depth < 2 * _DEEPEST:
        return tuple([outline(item, key_of, depth + 1) for item in value])
    if depth > _DEEPEST or isinstance(value, ModuleType | type | Logger):
        return value if cast(Any, type(value)).__hash__ is object.__hash__ else object()  # like itself at most
    if not isinstance(value, dict) and (key := key_of(value)) is not None:
        return key
    if (parts := _parts_of(value)) is None:
        return _ADDRESS.sub("", repr(value))  # each CuTe DSL tensor holds a handle of its own
    return type(value), *[(name, outline(part, key_of, depth + 1)) for name, part in parts.items()]


def are_alike(one: Any, other: Any) -> bool:
    """Whether two layers are built alike. False where that cannot be told."""
    try:
        return _Comparison(one).of(one, other, "")
    except (RecursionError, RuntimeError, TypeError, ValueError):  # such as `==` of two arrays
        return False


class _Comparison:
    def __init__(self, layer: Any) -> None:
        self._torch, self._layer = sys.modules["torch"], layer
        self._inside: set[int] = set()
        self._seen: dict[tuple[int, int], Any] = {}

    def of(self, one: Any, other: Any, name: Any) -> bool:
        if type(one) is not type(other):
            return False
        if one is other or (id(one), id(other)) in self._seen:
            return True
        if isinstance(one, self._torch.Stream | self._torch.Event):  # each layer may have its own
            return True
        if isinstance(one, SCALARS):
            return _scalar(one) == _scalar(other) or _differ_by_place(one, other, name)
        self._seen[id(one), id(other)] = one, other  # kept, so that no other pair gets their ids
        if isinstance(one, self._torch.Tensor) and _layout_of(one) != _layout_of(other):
            return False
        if isinstance(one, self._torch.nn.Module) and self._is_a_neighbour(one):
            # A layer may hold the next one's norm. To follow that would compare the whole stack with itself.
            one, other = ([_layout_of(weight) for weight in module.parameters()] for module in (one, other))
        ours, theirs = _parts_of(one), _parts_of(other)
        if ours is None or theirs is None:
            return bool(one == other)
        return ours.keys() == theirs.keys() and all(
            part is theirs[key] or self.of(part, theirs[key], key) for key, part in ours.items()
        )

    def _is_a_neighbour(self, module: Any) -> bool:
        self._inside = self._inside or set(map(id, self._layer.modules()))
        return id(module) not in self._inside


def is_a_place(name: Any, value: Any) -> bool:
    return type(value) is int and bool(_PLACE.fullmatch(str(name)))


def _differ_by_place(one: Any, other: Any, name: Any) -> bool:
    if isinstance(one, str):
        return _NUMBER_IN_A_PATH.sub("", one) == _NUMBER_IN_A_PATH.sub("", other)
    return is_a_place(name, one)
