"""The table that says what a rehearsal leaves out of a server's flags and variables, and what that costs.

Each engine has one, in its `settings.py`. A row both keeps a thing from the engine and lists it in the plan, so the two
cannot drift. What no row names reaches the engine, and is in the rehearsal's key.
"""

import re
from collections.abc import Callable, Mapping
from fnmatch import translate
from functools import cached_property
from typing import Any, Literal, NamedTuple

from dgprecompile.models.config import Config
from dgprecompile.models.vision import tower_of

# The variables of the other JITs start with one of these.
JIT_PREFIXES = (
    *("TRITON_", "FLASHINFER_", "TILELANG_", "CUTE_DSL_", "TVM_FFI_", "FLA_", "FLASH_ATTENTION_", "HUMMING_"),
    *("TORCHINDUCTOR_", "TORCHDYNAMO_", "TORCH_COMPILE_"),
)

ON_OTHER_GPUS = (
    "torch_compile: every graph, since generated code names its GPU's index. Choose GPUs with CUDA_VISIBLE_DEVICES."
)


class Row(NamedTuple):
    effect: Literal["harmless", "not_covered", "left_to_server"]
    text: str  # why it is harmless, or else what the server compiles
    names: str = ""  # globs of flags, in their first spelling, of FLAG=VALUE, and of variables
    sets: Mapping[str, Any] = {}  # the engine's arguments, and its variables in capitals, that a rehearsal overrules
    when: Callable[[Any, Config], object] | None = None  # it applies to these flags and this model, with no name given


def encoders_of(flags: Any, config: Config) -> list[str]:
    """Which of a vision tower and an audio tower the server runs."""
    if {"--language-model-only", "--language-only", "--disable-multimodal"} & set(flags.ignored):
        return []
    return [kind for kind in ("vision", "audio") if config.data.get(f"{kind}_config")]


# For either engine, and for the other JITs.
_COMMON = (
    Row("not_covered", "the kernels of the audio tower", when=lambda *server: "audio" in encoders_of(*server)),
    Row(
        "not_covered",
        "the kernels of a vision tower of another family than Qwen's, Kimi's or Gemma 3's",
        when=lambda flags, config: "vision" in encoders_of(flags, config) and tower_of(config) is None,
    ),
    Row(
        "not_covered",
        "the kernels of a JIT whose cache is turned off or replaced",
        "TRITON_ALWAYS_COMPILE TRITON_CACHE_MANAGER TILELANG_DISABLE_CACHE FLASHINFER_CUTE_DSL_DISABLE_CACHE "
        "SGLANG_JIT_FORCE_RECOMPILE",
    ),
    Row(
        "harmless",
        "Kubernetes sets these for each Service, whatever its name",
        "*_SERVICE_HOST *_SERVICE_PORT_* *_PORT_[0-9]*_TCP* *_PORT_[0-9]*_UDP* *_PORT_[0-9]*_SCTP*",
    ),
    Row("harmless", "addresses and time limits", "*_PORT *_IP *_TIMEOUT *_TIMEOUT_S *_TIMEOUT_SEC*S *_TIMEOUT_MS"),
    Row("harmless", "secrets", "*_API_KEY *_ACCESS_KEY *_SECRET *_PASSWORD *_HF_TOKEN *_AUTH_TOKEN *_ACCESS_TOKEN"),
    Row(
        "harmless",
        "a rehearsal has caches of its own, and writes nowhere else",
        "*_CACHE_DIR *_CACHE_ROOT *_DUMP_DIR *_LOG_DIR *_PROFILER_DIR TRITON_HOME FLASHINFER_WORKSPACE_BASE "
        "FLASHINFER_CUBIN_DIR TILELANG_TMP_DIR FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED",
    ),
    Row(
        "harmless",
        "logs, and the number of compilers",
        "*_LOG_LEVEL FLASHINFER_LOGLEVEL FLASHINFER_LOGDEST FLASHINFER_LOGGING_LEVEL FLASHINFER_JIT_BUILD_LOG "
        "FLASHINFER_NVCC_THREADS TRITON_PRINT_AUTOTUNING TILELANG_PRINT_ON_COMPILATION CUTE_DSL_LOG_TO_* "
        "TORCHINDUCTOR_COMPILE_THREADS TORCHINDUCTOR_WORKER_START TORCHDYNAMO_VERBOSE",
    ),
    Row("harmless", "they forbid compiling or downloading", "FLASHINFER_DISABLE_JIT FLASHINFER_NO_DOWNLOAD"),
    Row("harmless", "it keeps the autotuner's choices, and every candidate is baked", "TRITON_CACHE_AUTOTUNING"),
)


class Table:
    def __init__(self, prefixes: tuple[str, ...], *rows: Row) -> None:
        """`prefixes` are those of the engine's variables. Of the rows that name a thing, the first counts."""
        self.prefixes, self.rows = prefixes, (*rows, *_COMMON)

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        globs = ("|".join(map(translate, row.names.split())) or "(?!)" for row in self.rows)
        return re.compile("|".join(f"(?P<row{at}>{pattern})" for at, pattern in enumerate(globs)))

    def row_of(self, name: str, value: object = None) -> Row | None:
        """The row of a flag or a variable. One that names the value too goes first."""
        if value and (exact := [row for row in self.rows if f"{name}={value}" in row.names.split()]):
            return exact[0]
        found = self._pattern.match(name)
        return self.rows[int(str(found.lastgroup).removeprefix("row"))] if found else None

    def is_own(self, variable: str) -> bool:
        """Whether a variable is the engine's or a JIT's."""
        return variable.startswith((*self.prefixes, *JIT_PREFIXES))

    def may_change_kernels(self, variable: str) -> bool:
        return self.is_own(variable) and self.row_of(variable) is None

    def applying(self, flags: Any, config: Config) -> list[Row]:
        return [row for row in self.rows if row.when and row.when(flags, config)]

    @property
    def arguments(self) -> dict[str, Any]:
        """The arguments that a rehearsal gives the engine, whatever the server's are."""
        return {name: value for row in self.rows for name, value in row.sets.items() if name.islower()}

    @property
    def variables(self) -> dict[str, str]:
        """The same for its variables."""
        return {name: value for row in self.rows for name, value in row.sets.items() if name.isupper()}
