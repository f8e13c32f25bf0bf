"""What the tuner chooses between."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor

PLAIN, SYMMETRIC = "plain", "symmetric"


@dataclass(frozen=True)
class Candidate:
    """One way to sum a tensor over the ranks, in place."""

    name: str
    run: Callable[[Tensor], object]  # raises if it refuses
    sizes: range = range(1, sys.maxsize)  # the messages that it takes, in bytes
    # Every rank calls this before the first run. Only a candidate that has it may refuse, and several may share one.
    connect: Callable[[], object] | None = None
    memory: Tensor | None = None  # bytes to tune it on, in place of ordinary memory


def plain(group: Any) -> Candidate:
    import torch.distributed as dist

    return Candidate(PLAIN, lambda tensor: dist.all_reduce(tensor, group=group))


def run_in(buffer: Tensor, run: Callable[[Tensor], object], tensor: Tensor) -> None:
    """Copy a tensor to the start of a buffer of bytes, sum it there, and copy it back.

    It is for algorithms that need registered memory, at the same place on every rank.
    """
    import torch

    with torch.inference_mode():  # which alone may write to any tensor, as a collective does
        copy = buffer[: tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor)
        run(copy)
        tensor.copy_(copy)


def granule(ranks: int) -> int:
    """The bytes that a message must be a multiple of, for each rank's share to be whole 16-byte vectors."""
    return 16 * ranks
