"""Reads a server's command line: the flags that change DeepGEMM's calls, and the names of the rest."""

import difflib
import json
import logging
import re
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from dgprecompile.core.errors import InputError
from dgprecompile.core.text_files import parse_json_or_file, read_text
from dgprecompile.engines import ENGINES
from dgprecompile.engines.engine import Engine, F

log = logging.getLogger(__name__)

# dgprecompile's own options, which arrive here when they are misspelt.
OWN_OPTIONS = (
    *("--allow-empty", "--cache-dir", "--deployments", "--engine", "--gpu", "--jobs", "--json", "--max-m"),
    *("--memory-budget", "--mode", "--no-batch", "--num-sms", "--on-gpu", "--replay", "--shape", "--shard"),
)
_UNITS = {"": 1, "k": 10**3, "K": 1 << 10, "m": 10**6, "M": 1 << 20}


def _is_flag(token: str) -> bool:
    return re.match(r"--?[A-Za-z][\w.+-]*(=|$)", token) is not None


def _grouped(tokens: Sequence[str]) -> Iterator[tuple[str, list[str]]]:
    """Each flag with the values that follow it. What comes before any flag has the name ''."""
    name = ""
    values: list[str] = []
    # Flags pasted from a web page may be joined by no-break spaces, at which no shell splits.
    for token in (part for word in tokens for part in (word.split("\xa0") if word.startswith("-") else [word])):
        if token.startswith(("\u2013", "\u2014", "\u2212")):
            raise InputError(f"{token!r} starts with a typographic dash; expected two hyphens. Type the flag again.")
        if _is_flag(token):
            yield name, values
            name, equals, value = token.partition("=")
            values = [value] if equals else []
        elif token.strip() not in ("--", "\\", "") or (token == "" and name and not values):
            values.append(token)
    yield name, values


class _Reader:
    def __init__(self, engine: Engine[Any]) -> None:
        self.engine, self.table, self.real = engine.name, engine.flags.table(), engine.flags.real()
        self.names: dict[str, str] = {
            spelling: name for name, flag in self.table.items() for spelling in flag.spellings
        }
        self.values: dict[str, Any] = {}
        self.ignored: list[str] = []

    def resolve(self, spelling: str) -> str | None:
        """The name of the flag if it matters, None if it does not."""
        if spelling in self.names:
            return self.names[spelling]
        if spelling in self.real or spelling.replace("--no-", "--", 1) in self.real:
            return None
        if any(spelling in flag.spellings for other in ENGINES.values() for flag in other.flags.table().values()):
            log.warning("%s is not a flag of %s, and is ignored. Is --engine right?", spelling, self.engine)
            return None
        # Both engines take any prefix of a flag that only one flag has.
        longer = {self.names.get(other) for other in self.real if other.startswith(spelling)}
        if len(longer) == 1:
            return longer.pop()
        everything = {flag for other in ENGINES.values() for flag in other.flags.real()}
        if spelling in everything:
            return None
        candidates = {other.lstrip("-"): other for other in (*sorted(everything), *OWN_OPTIONS, *reversed(self.names))}
        typed = spelling.lstrip("-").lower()
        close = difflib.get_close_matches(typed, candidates, 1, 0.78)
        close = close or [other for other in candidates if sorted(other) == sorted(typed)]
        meant = candidates[close[0]] if close else None
        if meant in self.names or (meant in OWN_OPTIONS and meant != spelling):
            raise InputError(f"{spelling} is not a flag of {self.engine} or of dgprecompile. Did you mean {meant}?")
        if meant == spelling:
            raise InputError(f"{spelling} is an option of dgprecompile that does not apply here. Leave it out.")
        return None

    def read(self, tokens: Sequence[str]) -> None:
        for typed, values in _grouped(tokens):
            if not typed:
                self.positional(values)
                continue
            spelling, _, key = typed.partition(".")
            spelling = spelling.replace("_", "-")
            negated = spelling.startswith("--no-") and spelling.replace("--no-", "--", 1) in self.names
            name = self.resolve(spelling.replace("--no-", "--", 1) if negated else spelling)
            if name is None:
                self.ignored.append(spelling)
            elif self.table[name].kind == "bool":
                said = values.pop(0).lower() if values and values[0].lower() in ("true", "false") else "true"
                self.values[name] = (said == "true") != negated
                self.positional(values)
            elif not values:
                raise InputError(f"{typed} has no value; expected one after it.")
            else:
                self.store(name, spelling, key, values[0])
                self.positional(values[1:])

    def positional(self, values: list[str]) -> None:
        """`vllm serve` takes the model without a flag."""
        for value in values:
            if self.values.setdefault("model", value) != value:
                raise InputError(f"found {value!r} where a flag was expected. Check the flag before it, or its quotes.")

    def store(self, name: str, spelling: str, key: str, text: str) -> None:
        flag, values = self.table[name], self.values
        if flag.kind == "dict":
            given = {key.replace("-", "_"): _json_or_text(text)} if key else parse_json_or_file(text, spelling)
            values[name] = {**values.get(name, {}), **given}
        elif flag.kind == "int":
            number = re.fullmatch(r"([-+]?[0-9_]{1,12}(?:\.[0-9]{1,3}(?=[km]))?)([kKmM]?)", text.strip())
            value = round(float(number[1].replace("_", "") or 0) * _UNITS[number[2]]) if number else None
            if value is None or not flag.least <= value <= 1 << 31:
                raise InputError(f"{spelling} is {text!r}; expected a whole number of at least {flag.least}.")
            values[name] = value
        else:
            # Later releases add choices, so only a near miss is refused.
            close = difflib.get_close_matches(text.lower(), flag.choices, 1, 0.8)
            if close and text not in flag.choices:
                raise InputError(f"{spelling} is {text!r}, which {self.engine} does not know. Did you mean {close[0]}?")
            if flag.choices and text not in flag.choices:
                log.warning("%s %s is unknown here, and is taken not to use DeepGEMM", spelling, text)
            values[name] = text


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def _config_tokens(path: str) -> list[str]:
    """Both engines take flags from a YAML file too."""
    import yaml

    try:
        data = yaml.safe_load(read_text(Path(path), "the server's YAML config"))
        if not isinstance(data, dict):
            raise yaml.YAMLError("it is not a mapping")
        pairs = ((name, value) for name, value in data.items() if value is not None)
        return [
            f"--{name}={value if isinstance(value, str) else json.dumps(value, default=str)}" for name, value in pairs
        ]
    except (yaml.YAMLError, RecursionError, ValueError, TypeError) as error:
        reason = " ".join(str(error).split())[:200]
        raise InputError(f"{path} cannot be read as flags and their values in YAML: {reason}. Correct it.") from None


def parse_flags(engine: Engine[F], flags: str | Sequence[str]) -> F:
    try:
        tokens = shlex.split(flags) if isinstance(flags, str) else [str(flag) for flag in flags]
    except ValueError as error:
        raise InputError(f"cannot split the flags {flags!r}: {error}. Check their quotes.") from None
    typed, from_file = _Reader(engine), _Reader(engine)
    typed.read(tokens)
    if "config" in typed.values:
        from_file.read(_config_tokens(typed.values["config"]))
    values = from_file.values | typed.values
    return engine.flags(**values, typed=tuple(values), ignored=tuple(dict.fromkeys(from_file.ignored + typed.ignored)))
