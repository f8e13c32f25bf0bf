"""Reads a server's flags. Each changes DeepGEMM's calls, is known not to, or is unknown."""

import difflib
import json
import logging
import os
import re
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from dgprecompile.core.errors import InputError
from dgprecompile.core.secrets import hide, is_secret, note_secrets
from dgprecompile.core.text_files import MAX_DEPTH, parse_json_or_file
from dgprecompile.engines import ENGINES
from dgprecompile.engines.engine import Engine, F
from dgprecompile.engines.flag_words import is_flag, normalised, words_in_config, words_of
from dgprecompile.engines.shell import UNKNOWN_VALUE

log = logging.getLogger(__name__)

# dgprecompile's own options, which arrive here when they are misspelt.
OWN_OPTIONS = (
    *("--all-jits", "--allow-empty", "--allow-partial", "--cache-dir", "--deployments", "--engine", "--from-engine"),
    *("--gpu", "--jobs", "--json", "--max-m", "--memory-budget", "--mode", "--no-batch", "--num-sms", "--on-gpu"),
    *("--remote", "--replay", "--shape", "--shard"),
)
_SECTION_FILE, _SECTION_KEY = "--disagg-config", "--disagg-config-key"  # Dynamo's
_MOST_COMPARED = 12  # unknown flags, since each search for a near miss takes milliseconds
UNITS = {"": 1, "k": 10**3, "K": 1 << 10, "m": 10**6, "M": 1 << 20}
_GIVE_IT = "Write the value in, or set that variable."


def _spelling(word: str) -> str:
    return re.split(r"[=.]", word)[0].replace("_", "-")


@cache
def _read_by_any_engine() -> set[str]:
    return {name for engine in ENGINES.values() for flag in engine.flags.table().values() for name in flag.spellings}


class _Reader:
    def __init__(self, engine: Engine[Any], folder: Path | None) -> None:
        self.engine, self.table, self.known, self.folder = (
            engine.name,
            engine.flags.table(),
            engine.flags.known(),
            folder,
        )
        self.names: dict[str, str] = {
            spelling: name for name, flag in self.table.items() for spelling in flag.spellings
        }
        self.ordered = sorted(self.known.values)
        self.words: list[str] = []
        self.values: dict[str, Any] = {}
        self.dotted: dict[str, dict[str, Any]] = {}  # JSON values that are given key by key
        self.assumed: list[str] = []
        self.section: dict[str, str] = {}
        self.config_at: list[int] = []
        self.ignored: list[str] = []
        self.unchecked: list[str] = []
        self.unknown: list[str] = []
        self.absent: dict[str, str] = {}  # flags whose file is not here
        self.model_at: list[int] = []  # the words that give the model
        self.unknown_at: list[int] = []  # the words that stand for flags which are not known here
        self.spare: list[int] = []  # words that the flag before them does not take

    def real(self, spelling: str) -> list[str]:
        """The engine's flags that this may be: both engines take any prefix that only one flag has."""
        for exact in (spelling, spelling.replace("--no-", "--", 1)):
            if exact in self.names or exact in self.known.values:
                return [exact]
        return self.ordered[bisect_left(self.ordered, spelling) : bisect_left(self.ordered, spelling + "~")]

    def takes(self, spelling: str) -> str:
        counts = {self.known.values.get(other, "unknown") for other in self.real(spelling)}
        return counts.pop() if len(counts) == 1 else "unknown"

    def switched_off(self, spelling: str) -> str | None:
        """The switch that this is the opposite of: vLLM has both --no-enable-x and --disable-x."""
        opposite = spelling.replace("--no-", "--", 1)
        if opposite == spelling and spelling in self.known.values:
            opposite = spelling.replace("--disable-", "--enable-", 1)
        name = None if spelling in self.names else self.names.get(opposite)
        return name if name and self.table[name].kind == "bool" else None

    def resolve(self, spelling: str) -> str | None:
        """The name of the flag if it matters, None if it does not or is unknown."""
        if name := self.names.get(spelling) or self.switched_off(spelling):
            return name
        real = self.real(spelling)
        if spelling.startswith("--no-") and len(real) == 1 and real[0] in self.names:
            real = []
        if real != [spelling] and spelling in _read_by_any_engine():
            log.warning("%s is not a flag of %s. Is --engine right?", spelling, self.engine)
            real = []
        elif len(names := {self.names.get(other) for other in real}) == 1 and None not in names:
            return names.pop()
        elif len(names) != 1 and len(self.unchecked) < _MOST_COMPARED and not spelling.startswith(self.known.launchers):
            self.refuse_near_miss(spelling)
        if (len(real) != 1 or real[0] in self.known.unchecked) and not spelling.startswith(self.known.launchers):
            self.unchecked.append(spelling)
        return None

    def refuse_near_miss(self, spelling: str) -> None:
        everything = {flag for other in ENGINES.values() for flag in other.flags.real()}
        if spelling in everything:
            return
        candidates = {other.lstrip("-"): other for other in (*sorted(everything), *OWN_OPTIONS, *reversed(self.names))}
        typed = spelling.lstrip("-").lower()[:100]
        close = difflib.get_close_matches(typed, candidates, 1, 0.78)
        close = close or [other for other in candidates if sorted(other) == sorted(typed)]
        meant = candidates[close[0]] if close else None
        if meant in self.names or (meant in OWN_OPTIONS and meant != spelling):
            raise InputError(f"{spelling} is not a flag of {self.engine} or of dgprecompile. Did you mean {meant}?")
        if meant == spelling:
            raise InputError(
                f"{spelling} is an option of dgprecompile that does not apply here. Put it before `--`, or drop it."
            )

    def awaits_value(self, flag: str) -> bool:
        spelling = _spelling(flag)
        return is_secret(spelling) or (spelling not in self.names and self.takes(spelling) == "one")

    def grouped(self) -> Iterator[tuple[int | None, list[int]]]:
        """The index of each flag, with the indices of the values that follow it."""
        flag, values = None, list[int]()
        for at, word in enumerate(self.words):
            # A key may start with a hyphen.
            is_key = at > 0 and is_secret(self.words[at - 1]) and len(self.real(_spelling(word))) != 1
            if is_flag(word) and not is_key:
                yield flag, values
                flag, values = at, []
            else:
                values.append(at)
        yield flag, values

    def read(self, words: list[str]) -> None:
        self.words = words
        note_secrets(words)
        for at, places in self.grouped():
            if at is None:
                self.positional(places)
                continue
            typed, equals, value = words[at].partition("=")
            spelling = _spelling(typed)
            places = [at] * bool(equals) + places
            first = value if equals else words[places[0]] if places else None
            if first and spelling in (_SECTION_FILE, _SECTION_KEY):
                self.section[spelling] = first
                self.config_at += [at, places[0]]
                self.positional(places[1:])
            elif (name := self.resolve(spelling)) is None:
                self.ignored.append(spelling)
                if f"{spelling}={first}" in self.known.harmless:
                    self.unchecked.remove(spelling)
                self.pass_over(spelling, places, bool(equals))
            elif self.table[name].kind == "bool":
                said = first is not None and first.lower() in ("true", "false")
                if equals and not said:
                    raise InputError(f"{spelling} is {value!r}; expected true, false or no value.")
                negated = self.switched_off(spelling) is not None
                self.values[name] = (not said or str(first).lower() == "true") != negated
                self.positional(places[said:])
            elif first is None:
                raise InputError(f"{typed} has no value; expected one after it.")
            else:
                text = self.store(name, spelling, typed.partition(".")[2], first)
                self.config_at += [at, places[0]] if name == "config" else []
                if name == "config" and equals:
                    self.unknown.append(f"{self.engine} ignores {spelling}=FILE. Put a space in place of the =.")
                words[places[0]] = f"{typed}={text}" if equals else text
                self.model_at += [at, places[0]] if name == "model" else []
                self.positional(places[1:])

    def pass_over(self, spelling: str, places: list[int], joined: bool) -> None:
        takes = "one" if joined else self.takes(spelling)
        for at in places[takes != "none" :]:
            if _may_be_flags(self.words[at]):
                self.note_unknown(at)
            elif takes in ("none", "one") and not re.fullmatch(r"(?i)true|false|[-\d.]*", self.words[at]):
                self.spare.append(at)

    def note_unknown(self, at: int) -> None:
        found = UNKNOWN_VALUE.search(self.words[at])
        name = found[0].lstrip("${(`") if found else ""
        self.unknown.append(f"the value of {name or 'a substitution'} is not known, nor any flags in it. {_GIVE_IT}")
        self.unknown_at.append(at)

    def positional(self, places: list[int]) -> None:
        """Read the words that belong to no flag, since `vllm serve` takes the model without one."""
        for at in places:
            refuse_variable(value := self.words[at], "a flag or a model")
            if _may_be_flags(value) and (at or not self.may_be_the_model(value)):
                self.note_unknown(at)
            elif self.values.setdefault("model", value) != value:
                raise InputError(f"found {value!r} where a flag was expected. Check the flag before it, or its quotes.")
            else:
                self.model_at.append(at)

    def words_but(self, places: list[int]) -> list[str]:
        """The words, less those at `places`, the model, and those whose value is not known."""
        left_out = {*places, *self.model_at, *self.unknown_at}
        return [word for at, word in enumerate(self.words) if at not in left_out]

    def may_be_the_model(self, word: str) -> bool:
        """Whether a first word whose value is not known may be the model, and not more flags."""
        named = any(self.names.get(_spelling(other)) == "model" for other in self.words)
        return not (named or re.search(r"(?i)^-|args|flags|opts|options|params|extra|\$\{?[@*]", word))

    def store(self, name: str, spelling: str, key: str, text: str) -> str:
        """Parse and keep a flag's value. Returns its text, with a file's path as it was found."""
        flag, values = self.table[name], self.values
        refuse_variable(text, f"the value of {spelling}")
        if (found := UNKNOWN_VALUE.search(text)) and name != "model" and not os.path.isfile(text):
            shown = text if len(text) < 80 else found[0]
            self.unknown.append(f"{spelling} is {shown!r}, whose value is not known here. {_GIVE_IT}")
            self.assumed.append(name)
            return text
        if self.folder and not key and (name == "config" or flag.kind == "dict") and os.path.isfile(self.folder / text):
            text = str(self.folder / text)
        if flag.kind == "dict" and not key and not re.match(r"\s*([{\['\"]|$)", text) and not os.path.isfile(text):
            self.absent[flag.spellings[0]] = text
        elif flag.kind == "dict" and key:
            given: Any = text.split(",") if key.endswith("+") else _json_or_text(text)
            for part in reversed(key.rstrip("+").replace("-", "_").split(".", MAX_DEPTH)):
                given = {part: given}
            merge(self.dotted.setdefault(name, {}), given)
        elif flag.kind == "dict":
            values[name] = parse_json_or_file(text, spelling)
        elif flag.kind == "int":
            number = re.fullmatch(r"([-+]?[0-9][0-9_]{0,11}(?:\.[0-9]{1,3}(?=[km]))?)([kKmM]?)", text.strip())
            value = round(float(number[1].replace("_", "")) * UNITS[number[2]]) if number else None
            if value is None or not flag.least <= value <= 1 << 31:
                raise InputError(f"{spelling} is {text!r}; expected a whole number of at least {flag.least}.")
            values[name] = value
        else:
            # Later releases add choices, so only a near miss is refused.
            close = difflib.get_close_matches(text.lower(), flag.choices, 1, 0.8)
            if close and text not in flag.choices:
                raise InputError(f"{spelling} is {text!r}, which {self.engine} does not know. Did you mean {close[0]}?")
            if flag.choices and text not in flag.choices:
                self.unchecked.append(f"{spelling} {hide(text)} is unknown here, and is taken not to use DeepGEMM")
            values[name] = text
        return text


def refuse_variable(word: str, expected: str) -> None:
    """Refuse a misplaced NAME=VALUE. The value is not shown, since it may be a secret."""
    if (found := re.match(r"([A-Z_][A-Z0-9_]*)=", word)) and not os.path.exists(word):
        raise InputError(f"found the variable {found[1]} where {expected} was expected. Put it before the program.")


def _may_be_flags(word: str) -> bool:
    return bool(UNKNOWN_VALUE.search(word) if word.startswith("-") else UNKNOWN_VALUE.match(word))


def merge(values: dict[str, Any], more: Mapping[str, Any]) -> dict[str, Any]:
    """Merge `more` into `values`, as vLLM joins dotted keys."""
    for key, value in more.items():
        if isinstance(value, dict) and isinstance(values.get(key), dict):
            merge(values[key], value)
        elif isinstance(value, list) and isinstance(values.get(key), list):
            values[key] += value
        else:
            values[key] = value
    return values


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def _words(engine: Engine[Any], flags: str | Sequence[str] | Mapping[str, Any], reader: _Reader) -> list[str]:
    return words_of(engine, flags) if isinstance(flags, Mapping) else normalised(flags, reader.awaits_value)


def takes_all(engine: Engine[Any], flags: str | Sequence[str] | Mapping[str, Any]) -> bool:
    """Whether each of these flags is one of the engine's."""
    words = _words(engine, flags, _Reader(engine, None))
    return all(engine.flags.takes(_spelling(word)) for word in words if is_flag(word))


def parse_flags(
    engine: Engine[F],
    flags: str | Sequence[str] | Mapping[str, Any],
    folder: Path | None = None,
    *,
    needs_model: bool = True,
    files: Mapping[str, str] | None = None,
) -> F:
    """Parse a server's flags. Files are looked for in `files`, which a script wrote, and then in `folder`.

    If it `needs_model`, a word that no flag takes may be the model.
    """
    typed, from_file, files = _Reader(engine, folder), _Reader(engine, folder), files or {}
    typed.read(_words(engine, flags, typed))
    if needs_model and "model" not in typed.values:
        typed.positional(typed.spare[:1])
    if len(typed.section) == 1:
        raise InputError(f"found only one of {_SECTION_FILE} and {_SECTION_KEY}. Give both.")
    path, section = typed.section.get(_SECTION_FILE) or typed.values.get("config"), typed.section.get(_SECTION_KEY)
    if path is not None and (found := re.search(rf"(?m)^(?:{UNKNOWN_VALUE.pattern})", files.get(path, ""))):
        typed.unknown.append(
            f"the script makes {path} from {found[0].lstrip('${(')}, which is not known here. Write it out."
        )
        typed.assumed.append("config")
    elif path is not None:
        beside = str(folder / path) if folder and os.path.isfile(folder / path) else path
        from_file.read(words_in_config(engine, beside, files.get(path), section))
    words = [*from_file.words_but([]), *typed.words_but(typed.config_at)]
    # Dotted keys, from wherever they come, replace a whole JSON value.
    values = from_file.values | typed.values | merge(from_file.dotted, typed.dotted)
    for spelling, path in (from_file.absent | typed.absent).items():
        switch = typed.known.only_with.get(spelling)
        if switch is None or values.get(typed.names[switch]):
            raise InputError(f"{spelling} is {path!r}: no such file. Copy it here, or give its JSON in its place.")
        typed.ignored.append(spelling)
    return engine.flags(
        **values,
        typed=tuple(values),
        ignored=tuple(dict.fromkeys(from_file.ignored + typed.ignored)),
        unchecked=tuple(dict.fromkeys(from_file.unchecked + typed.unchecked)),
        unknown=tuple(dict.fromkeys(from_file.unknown + typed.unknown)),
        assumed=(*from_file.assumed, *typed.assumed),
        words=tuple(words),
    )
