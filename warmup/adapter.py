"""Every difference between DeepGEMM's builds, as seen from Python."""

import importlib.util
import inspect
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any, NamedTuple

# Builds spell some functions differently; each has at least one of the spellings.
_OTHER_SPELLINGS = {
    "m_grouped_fp8_gemm_nt_masked": "fp8_m_grouped_gemm_nt_masked",
    "m_grouped_bf16_gemm_nt_masked": "bf16_m_grouped_gemm_nt_masked",
}
_OTHER_SPELLINGS |= {other: usual for usual, other in _OTHER_SPELLINGS.items()}


class Setting(NamedTuple):
    setter: str
    getter: str  # not every build has it; `default` stands in
    default: Any


# DeepGEMM's process-wide settings that are part of a kernel.
SETTINGS = {
    "num_sms": Setting("set_num_sms", "get_num_sms", 0),
    "alignment": Setting("set_mk_alignment_for_contiguous_layout", "get_mk_alignment_for_contiguous_layout", 128),
    "tc_util": Setting("set_tc_util", "get_tc_util", 100),
    "deterministic": Setting("use_deterministic_algorithms", "get_deterministic_algorithms", False),
    "ignore_compile_dims": Setting("set_ignore_compile_dims", "get_ignore_compile_dims", False),
    "block_multiple": Setting("set_block_size_multiple_of", "get_block_size_multiple_of", 1),
}


def import_deep_gemm(name: str, folder: str) -> ModuleType:
    """Import the DeepGEMM in `folder` as `name`. vLLM's copy loads this way without the rest of vLLM."""
    if name in sys.modules or name.partition(".")[0] in sys.modules:
        return importlib.import_module(name)
    name = "deep_gemm"  # a relative import would otherwise import the parent packages
    if name in sys.modules:
        return sys.modules[name]
    spec = importlib.util.spec_from_file_location(name, os.path.join(folder, "__init__.py"))
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


class DeepGemm:
    """An imported DeepGEMM, whichever build it is."""

    # The same table, for callers outside this package.
    SETTINGS = SETTINGS

    def __init__(self, module: ModuleType) -> None:
        self.module = module

    def find(self, name: str) -> Callable[..., Any] | None:
        for owner in (self.module, getattr(self.module, "_C", None)):
            for spelling in (name, _OTHER_SPELLINGS.get(name, name)):
                found: Callable[..., Any] | None = getattr(owner, spelling, None)
                if callable(found):
                    return found
        return None

    def function(self, name: str) -> Callable[..., Any]:
        found = self.find(name)
        if found is None:
            raise NotImplementedError(f"this DeepGEMM has no {name}")
        return found

    def compiled_dims(self, name: str) -> str:
        """The dimensions that a function compiles into its kernel unless it is told others."""
        try:
            return str(inspect.signature(self.function(name)).parameters["compiled_dims"].default)
        except (KeyError, NotImplementedError, ValueError):  # no such parameter, function or signature
            return ""

    def get(self, name: str) -> Any:
        getter = self.find(SETTINGS[name].getter)
        return getter() if getter else SETTINGS[name].default

    def quick_getter(self, name: str) -> Callable[[], Any]:
        """A setting's getter for a hot path: where it is a torch operator, this skips its Python wrapper."""
        getter = self.function(SETTINGS[name].getter)
        return getattr(getter, "_op", getter)

    def alignment(self) -> int:
        """The multiple to which each group's rows are padded."""
        value = self.get("alignment")
        return int(value[0] if isinstance(value, tuple | list) else value)

    def fitted_alignments(self) -> list[int]:
        """The smaller alignments that DeepGEMM suggests for groups of few rows; Hopper has none."""
        suggest = self.find("get_theoretical_mk_alignment_for_contiguous_layout")
        usual = self.alignment()
        if suggest is None:
            return []
        return sorted({value for rows in range(1, usual + 1) if (value := int(suggest(rows))) < usual})

    @contextmanager
    def configured(self, settings: Mapping[str, Any]) -> Iterator[None]:
        """Change global settings, and put them back whatever happens."""
        with ExitStack() as undo:
            for name, value in settings.items():
                if name == "deterministic" and not self.find(SETTINGS[name].setter):  # older builds always are
                    continue
                setter, before = self.function(SETTINGS[name].setter), self.get(name)
                setter(value)
                undo.callback(setter, before)
            yield
