"""How an engine takes part in a rehearsal. The `rehearsal.py` in its folder has:

Rank              see below
SAME_WHEN_LIVE    the fields of its flags by which a live server finds a kept rehearsal
"""

import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from dgprecompile.core.stubs import Stub
from dgprecompile.engines.flags import Flags
from dgprecompile.jits.protocol import Builds
from dgprecompile.models.vision import MOST_IMAGE_TOKENS, Tower

_GPUS_OF_A_NODE = 8


class Served(NamedTuple):
    """What the engine is to load."""

    model: str  # a folder with its config
    draft: str | None = None
    adapters: Sequence[Mapping[str, Any]] = ()  # the adapter_config.json of each one that the flags name
    tower: Tower | None = None  # None leaves the model's images out
    has_own_config: bool = False  # the server may read a config with a checkpoint's own code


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
    grammars: bool = False  # a request may have one
    adapters: bool = False  # a request may name one for LoRA
    patches: int = 0  # of the images of one step; 0 if a request may have none

    @property
    def sizes(self) -> list[int]:
        """The largest value of each size that a batch has."""
        step = [self.requests, self.requests * self.draft_tokens, self.tokens]
        return [*step, *(size * self.replicas for size in step), self.longest_prompt, self.patches]


class Rerun(NamedTuple):
    """A further run that the rehearsal needs, as another rank or with other variables."""

    rank: int = 0
    variables: Mapping[str, str] = {}


class Prompt(NamedTuple):
    """One request."""

    tokens: list[int]
    new_tokens: int
    # By vLLM's names, and greedy by default. `regex` gives it a grammar, and `adapter` one for LoRA.
    options: Mapping[str, Any] = {}
    arrives: int = 0  # before this step of its batch
    image: tuple[int, int] | None = None  # its rows and columns of tokens. It follows the prompt's first token

    def with_image(self, tower: Tower) -> list[int]:
        return [self.tokens[0], *[tower.token] * tower.tokens(*self.image or (0, 0)), *self.tokens[1:]]


class Batch(NamedTuple):
    name: str
    prompts: list[Prompt]
    live: bool = False  # take a live server's way through the graphs, not the one that shows the most calls


class Rank(Protocol):
    """The real engine, as one rank in this process. Its methods are called in this order."""

    # Whether it reads small tensors back from the GPU, and needs what torch would have computed.
    reads_values: bool

    def stubs(self, builds: Builds, thorough: bool) -> list[Stub]:
        """The engine's stubs.

        Also sets the variables that must precede its import. `thorough` cuts no warm-up short.
        """

    def import_engine(self, words: Sequence[str]) -> None: ...

    def resolve(self, words: Sequence[str], served: Served) -> Rerun | None:
        """Have the engine parse its flags; any error is a refusal. A run that is returned replaces this one."""

    def ask_ahead(self) -> None:
        """Ask the JITs for the long builds that are sure to be needed, so that they start before the model loads."""

    def compile_model(self, builds: Builds) -> None:
        """Start the builds of the model's graph, if the engine compiles that whole."""

    def start(self, rank: int) -> Limits:
        """Load dummy weights, size the KV cache, and warm up."""

    def flags(self) -> Flags:
        """The resolved flags, as the plugin would read them in a live server."""

    def serve(self, batch: Batch) -> None:
        """Put these requests through the scheduler, and return when they are done."""

    def drop_requests(self) -> None:
        """Forget the requests of a batch that failed, so that the next can be served."""

    def reruns(self, thorough: bool) -> list[Rerun]:
        """A further run for each rank whose calls differ from this one's."""


def most_patches(tower: Tower, tokens: int) -> int:
    """The patches that a step of `tokens` can encode. An image that reaches into the step is encoded whole."""
    return (tokens + MOST_IMAGE_TOKENS) * tower.merge**2 // (tower.fixed_tokens or 1)


def on_one_node(group: Any, source_rank: int = 0) -> list[bool]:
    """Whether each rank of a group shares a node with `source_rank`. The group may be torch's kind, or vLLM's own."""
    size = getattr(group, "world_size", None)
    ranks = range(size) if size else sys.modules["torch"].distributed.get_process_group_ranks(group)
    nodes = [rank // _GPUS_OF_A_NODE for rank in ranks]
    return [node == nodes[source_rank] for node in nodes]
