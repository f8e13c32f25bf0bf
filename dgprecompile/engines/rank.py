"""How an engine takes part in a rehearsal. The `rehearsal.py` in its folder has:

Rank              see below
SAME_WHEN_LIVE    the fields of its flags by which a live server finds a kept rehearsal
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from dgprecompile.core.stubs import Stub
from dgprecompile.engines.flags import Flags


class Limits(NamedTuple):
    """How far serving can go, as the engine has resolved it."""

    tokens: int  # of one step on one rank, in prefill or in decode
    replicas: int  # the ranks whose tokens a layer may gather
    requests: int  # of one step
    draft_tokens: int  # verified together for each request
    top_k: int  # the experts of one token; 0 if that is not known
    prefix: int  # the cached tokens that attention may expand in one GEMM
    latent: int  # the K of that GEMM
    longest_prompt: int
    sweeps: bool = False  # it launches every M of each GEMM at start-up, which the rehearsal cuts short


class Rerun(NamedTuple):
    """A further run that the rehearsal needs, as another rank or with other variables."""

    rank: int = 0
    variables: Mapping[str, str] = {}


class Batch(NamedTuple):
    name: str
    prompts: list[list[int]]
    new_tokens: int | list[int]  # for all, or for each
    sampling: Mapping[str, float] | None = None  # greedy by default
    live: bool = False  # take a live server's way through the graphs, not the one that shows the most calls

    @property
    def requests(self) -> list[tuple[list[int], int]]:
        lengths = self.new_tokens if isinstance(self.new_tokens, list) else [self.new_tokens] * len(self.prompts)
        return list(zip(self.prompts, lengths, strict=True))


class Rank(Protocol):
    """The real engine, as one rank in this process. Its methods are called in this order."""

    # Whether it reads small tensors back from the GPU, and needs what torch would have computed.
    reads_values: bool

    def stubs(self, thorough: bool) -> list[Stub]:
        """The engine's stubs.

        Also sets the variables that must precede its import. `thorough` cuts no warm-up short.
        """

    def import_engine(self, words: Sequence[str]) -> None: ...

    def resolve(self, words: Sequence[str], model: str, draft: str | None) -> Rerun | None:
        """Have the engine parse its flags; any error is a refusal. A run that is returned replaces this one."""

    def start(self, rank: int) -> Limits:
        """Load dummy weights, size the KV cache, and warm up."""

    def flags(self) -> Flags:
        """The resolved flags, as the plugin would read them in a live server."""

    def hidden_from_jits(self) -> list[tuple[str, str]]:
        """What a live server would compile and a rehearsal has turned off, each with the name of its JIT."""

    def serve(self, batch: Batch) -> None:
        """Put these requests through the scheduler together, and return when they are done."""

    def reruns(self) -> list[Rerun]:
        """A further run for each rank whose calls differ from this one's."""
