"""Finds the rank among a kernel's parameters. A rehearsal runs rank 0, and the others may need other code."""

import re
import sys
from collections.abc import Mapping

_RANK = re.compile(r"(\w*_)?rank", re.IGNORECASE)


def ranks_among(values: Mapping[str, object]) -> dict[str, int]:
    """The names that hold the rank, each with the number of ranks in its group. A LoRA adapter's rank is not 0."""
    distributed = sys.modules["torch"].distributed
    world = distributed.get_world_size() if distributed.is_initialized() else 1
    numbers = {name.lower(): value for name, value in values.items() if type(value) is int}
    found = {}
    for name in values:
        if (match := _RANK.fullmatch(name)) and numbers.get(name.lower()) == 0:
            prefix = (match[1] or "").lower()
            sizes = (f"{prefix}world_size", f"{prefix}world", f"{prefix or 'tp_'}size")
            found[name] = min(world, next((numbers[size] for size in sizes if size in numbers), world))
    return {name: size for name, size in found.items() if size > 1}
