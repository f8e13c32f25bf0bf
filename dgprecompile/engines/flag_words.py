"""Turns flags as people paste and list them into one flag or value a word."""

import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from dgprecompile.core.errors import InputError
from dgprecompile.core.text_files import read_text, yaml_documents
from dgprecompile.engines.shell import split_flags

_NAME = r"--?[A-Za-z][\w.+-]*"
_DASHES = "\u2013\u2014\u2212"


def is_flag(word: str) -> bool:
    return re.match(rf"{_NAME}(=|\Z)", word) is not None


def _parts(word: str) -> list[str]:
    """A list's item may be a whole line, such as `--tp 8`."""
    line = word.strip().removesuffix("\\").strip()
    if not line.startswith("-"):
        return [word]
    # Flags pasted from a web page may be joined by no-break spaces, at which no shell splits.
    line = line.replace("\xa0", " ")
    if found := re.fullmatch(rf"({_NAME})\s+([{{\[].*[}}\]])", line, re.DOTALL):
        return [found[1], found[2]]
    if re.match(rf"{_NAME}(=[^\s{{\[]*\s+(\\\s+)?--?[A-Za-z]|\s)", line):
        return split_flags(line)
    return [line if is_flag(line) else word]


def normalised(flags: str | Sequence[str], awaits_value: Callable[[str], bool]) -> list[str]:
    """The value of a flag that `awaits_value` stays whole, whatever it looks like."""
    words: list[str] = []
    for word in split_flags(flags) if isinstance(flags, str) else map(str, flags):
        after_flag = bool(words) and is_flag(words[-1]) and "=" not in words[-1]
        if after_flag and awaits_value(words[-1]) and word.strip() not in ("\\", "--") and word == word.lstrip():
            words.append(word)
            continue
        for part in _parts(word):
            if part.startswith(tuple(_DASHES)):
                name = re.split(r"[=\s]", part)[0]
                raise InputError(f"{name!r} starts with a typographic dash; expected two hyphens. Type the flag again.")
            if part == "#" and not isinstance(flags, str):
                raise InputError("found a lone # among the flags; a list of words has no comments. Take it out.")
            if part.strip() not in ("--", "\\", "") or (part == "" and after_flag):
                words.append(part)
    return words


def words_in_config(path: str) -> list[str]:
    """Both engines take flags from a YAML file too."""
    documents = yaml_documents(read_text(Path(path), "the server's YAML config"), path)
    try:
        [data] = documents
        pairs = [(name, value) for name, value in data.items() if value is not None]
        return [f"--{name}={v if isinstance(v, str) else json.dumps(v, default=str)}" for name, v in pairs]
    except (AttributeError, ValueError, TypeError):
        raise InputError(f"{path} is not one mapping of flags to their values, in YAML. Correct it.") from None
