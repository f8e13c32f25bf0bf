"""A model's layers before any engine has sharded them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

# Engines shard each role over a group of ranks of its own.
Role = Literal["attention", "mlp", "shared"]


class Part(NamedTuple):
    """A weight of the checkpoint. Engines fuse those that share an input into one GEMM."""

    name: str
    rows: int
    heads: int = 0  # it is split between heads only
    replicable: bool = False  # with more ranks than heads, ranks share a head


@dataclass(frozen=True)
class Linear:
    """A linear layer. `split` is the dimension that tensor parallelism divides, if any."""

    path: str  # within a decoder layer
    parts: tuple[Part, ...]
    k: int
    role: Role
    split: Literal["n", "k"] | None
    layers: Sequence[int]  # the decoder layers that have it; none for a module outside them
    rows_per_token: int = 1

    @property
    def name(self) -> str:
        return self.path.rpartition(".")[2]


@dataclass(frozen=True)
class Experts:
    path: str
    count: int
    top_k: int
    width: int
    layers: Sequence[int]
    shared_width: int = 0
    fp4: bool = False


class Indexer(NamedTuple):
    """Sparse attention's scorer."""

    heads: int
    head_dim: int
    rope_interleaved: bool


class Latent(NamedTuple):
    """Multi-head latent attention."""

    heads: int
    kv_rank: int
    nope_dim: int
    v_dim: int


class GroupedOutput(NamedTuple):
    """DeepSeek-V4's first output projection, one weight for each group of heads."""

    groups: int
    n: int
    k: int


@dataclass(frozen=True)
class Layers:
    family: str
    hidden: int
    linears: Sequence[Linear]
    experts: Experts | None = None
    latent: Latent | None = None
    indexer: Indexer | None = None
    grouped_output: GroupedOutput | None = None
    hyper_streams: int = 0
    draft_linears: Sequence[Linear] = ()  # what the built-in draft layer has besides a decoder layer
    not_covered: Sequence[str] = ()
