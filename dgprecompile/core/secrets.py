"""Takes keys, tokens and passwords out of text. Every error, log line, result and event passes through `hide`."""

import os
import re
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import pairwise
from typing import Any
from urllib.parse import unquote

HIDDEN = "***"

_NAME = (
    r"(?:(?:api|access|secret|private|auth|hf|admin)?(?:keys?|token)|key[-_](?:b|id)|secret|pass(?:word|wd|phrase)?"
    r"|credentials?|signature|sig|auth|authorization|cookie|dsn|otlp_(?:\w{1,9}_)?headers)"
)
# Engines take any prefix that only one flag has.
_FLAG = rf"--(?:(?:[\w.-]{{0,80}}[-_.])?{_NAME}|(?:admin[-_])?api[-_](?:ke?)?|hf[-_]t\w{{0,3}}|ssl[-_]keyfile[-_]p\w*)"
_IN_JSON = (
    rf"""(?<![a-z]){_NAME}(?P<quote>\\{{0,15}}["'])\s{{0,9}}:\s{{0,9}}(?P=quote)(?P<secret>(?:(?!(?P=quote))\\?.)+)"""
)
_ASSIGNED = rf"""(?<![a-z]){_NAME}=(?P<quote>['"])?(?!\$)(?P<secret>(?(quote)[^'"\n]+|[^\s'"\\&;]+))"""
_KNOWN_TOKEN = r"(?-i:(?<![\w-])(?P<secret>(?:hf_|gh[pousr]_|A[KS]IA)[A-Za-z0-9]{16,}|(?:sk-|nvapi-|eyJ)[\w.-]{20,}))"
# Each comes with a sign that any match holds. Most text lacks those, and compiling every pattern slows each command.
_PATTERNS = (
    ("@", r"\w:/{1,2}[^\s/:@]{0,256}:(?P<secret>(?:(?!:/)\S){1,1024})(?=@)"),
    ("@", r"\w:/{1,2}(?P<secret>[\w.%~-]{20,1024})(?=@)"),
    ("@", r"(?<![\w.%-])[\w.%-]{1,256}:(?!//)(?P<secret>[^\s:@'\"]{1,256})(?=@(?!sha256:)\w)"),
    ("[?&]", rf"[?&][\w-]{{0,40}}{_NAME}=(?P<secret>[^\s&'\"]+)"),
    ("['\"]", _IN_JSON),
    ("bearer|basic", r"\b(?:bearer|authorization.{1,4}basic)(?: |%20)(?P<secret>[^\s'\"\\,]+)"),
    ("=", _ASSIGNED),
    ("", _KNOWN_TOKEN),
)
# A message may quote flags that were not split, or only speak of the flag.
_AFTER_FLAG = rf"""(?<![\w-]){_FLAG} (?!is |has |may |--?[a-z]|\$|'\*\*\*')(?P<secret>.+?)(?= -|['"][;:,. ]|$)"""

# Shorter values are words such as `vllm` or `EMPTY`, which other text holds by chance.
_LEAST_CHARACTERS, _MOST_CHARACTERS, _MOST_NOTED = 8, 4096, 256
_noted: dict[str, None] = {}


def is_secret(flag: str) -> bool:
    return re.fullmatch(_FLAG, flag, re.IGNORECASE) is not None


def is_secret_variable(name: str) -> bool:
    return re.search(rf"(?<![a-z]){_NAME}$", name[-40:], re.IGNORECASE) is not None


def note_secrets(words: Sequence[str] = (), variables: Mapping[str, str | None] | None = None) -> None:
    """Remember the secrets of a command, so that `hide` knows them where a library quotes one without its name."""
    found = [value for flag, value in pairwise(words) if flag[:2] == "--" and is_secret(flag)]
    found += [value for name, value in (variables or {}).items() if value and is_secret_variable(name)]
    text = "\n".join([*words, *filter(None, (variables or {}).values())])
    for sign, pattern in _PATTERNS:
        if re.search(sign, text, re.IGNORECASE):
            found += [each["secret"] for each in re.finditer(pattern, text, re.IGNORECASE)]
    for value in found[-_MOST_NOTED:]:
        if _LEAST_CHARACTERS <= len(value) <= _MOST_CHARACTERS and not value.startswith(("--", "$")):
            _noted.update({} if os.path.exists(value) else dict.fromkeys((value, unquote(value), repr(value)[1:-1])))
    for value in list(_noted)[:-_MOST_NOTED]:
        _noted.pop(value, None)


@cache
def _note_own_variables() -> None:
    note_secrets((), {name: value for name, value in os.environ.items() if is_secret_variable(name)})


def hide(text: str) -> str:
    def hidden(found: re.Match[str]) -> str:
        return found[0][: found.start("secret") - found.start()] + HIDDEN

    _note_own_variables()
    for value in sorted(_noted, key=len, reverse=True):
        if value in text:
            text = re.sub(rf"(?<![A-Za-z0-9]){re.escape(value)}(?![A-Za-z0-9-])", HIDDEN, text)
    for sign, pattern in (*_PATTERNS, ("--", _AFTER_FLAG)):
        if re.search(sign, text, re.IGNORECASE):
            text = re.sub(pattern, hidden, text, flags=re.IGNORECASE | re.MULTILINE)
    return text


def hide_in_values(data: Any) -> Any:
    """A copy of JSON data with the secrets in its strings hidden."""
    if isinstance(data, dict):
        return {key: hide_in_values(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return list(map(hide_in_values, data))
    return hide(data) if isinstance(data, str) else data


def as_line(text: str) -> str:
    """Hide secrets and escape control characters, so that users' text cannot control a terminal or start a line."""
    return re.sub(r"[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]", lambda at: ascii(at[0])[1:-1], hide(text))


def as_message(text: str) -> str:
    """Apply `as_line` to each line, and indent the later ones so that none can pass for a log line of its own."""
    first, *more = map(as_line, hide(text).split("\n"))
    return "\n".join([first, *(line if line.startswith("  - ") else f"  | {line}" for line in more)])
