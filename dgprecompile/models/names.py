"""The lists of modules in a quantization config."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from dgprecompile.models.patterns import Patterns

# Checkpoints and engines disagree about these leading parts of a path.
_WRAPPERS = ("model", "language_model")
_PREFIXES = ("", "model.", "model.language_model.", "language_model.model.")


class Names:
    """Module names, matched by whole path parts so that `gate` never hits `gate_up_proj`, and `re:` patterns.

    `Linear` stands for every module. Only ModelOpt's lists take `wildcards`.
    """

    def __init__(self, names: Sequence[str] = (), origin: str = "", wildcards: bool = False) -> None:
        self.everything = "Linear" in names
        self.names = names = [name for name in names if name != "Linear"]
        self._patterns = Patterns([name[3:] for name in names if name.startswith("re:")], origin)
        self._wildcards = []
        self._runs = set()
        for name in (name for name in names if not name.startswith("re:")):
            if wildcards and "*" in name:
                self._wildcards.append(name)
            else:
                parts = name.strip(".").split(".")
                while len(parts) > 1 and parts[0] in _WRAPPERS:
                    del parts[0]
                self._runs.add(tuple(parts))
        self._by_spelling = bool(self._wildcards) or any(name.startswith("re:") for name in names)

    def among(self, paths: Iterable[str], through: str | None = None) -> set[str]:
        """The paths that the list names, other than by `Linear`. With `through`, a plain name must hold that part."""
        if not self.names:
            return set()
        spellings = {path: [prefix + path for prefix in _PREFIXES if self._by_spelling] for path in paths}
        texts = [text for each in spellings.values() for text in each]
        hits = self._patterns.matching(texts)
        for wildcard in self._wildcards:
            start = wildcard.partition("*")[0]
            hits.update(text for text in texts if text.startswith(start) and fnmatchcase(text, wildcard))
        return {path for path, each in spellings.items() if not hits.isdisjoint(each) or self._has(path, through)}

    def _has(self, path: str, through: str | None) -> bool:
        parts = tuple(path.split("."))
        runs = (parts[start:end] for end in range(1, len(parts) + 1) for start in range(end))
        return bool(self._runs) and any(run in self._runs and (through is None or through in run) for run in runs)
