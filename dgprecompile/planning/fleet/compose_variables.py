"""Fills in variables, and reads files of them, as the Compose specification says."""

import re
from collections import ChainMap
from collections.abc import Mapping
from pathlib import Path

from dgprecompile.core.errors import InputError
from dgprecompile.core.text_files import MAX_DEPTH, read_text
from dgprecompile.engines.shell import MAX_CHARACTERS
from dgprecompile.planning.fleet.entry import Budget

_PIECE = re.compile(r"\$\$|\$([A-Za-z_]\w*)|\$\{([A-Za-z_]\w*)(\}|:?[-+?])|\$\{|[{}]", re.ASCII)
_ASSIGNMENT = re.compile(r"(?:export[ \t]+)?([\w.-]+)[ \t]*(?:([=:])[ \t]*|(?=\n|\Z))")
_BETWEEN = re.compile(r"\s+|#.*")
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "\\": "\\", '"': '"', "$": "$$"}


def interpolated(text: str, variables: Mapping[str, str], budget: Budget) -> str:
    """Fill in `$NAME` and `${...}`.

    A variable that has neither a value nor a default stays as `${NAME}`: the shell that deploys may set it.
    """
    budget.spend(1, len(text))
    opened: list[tuple[str, str, list[str]]] = []  # each `${NAME:-` or plain `{` within one, and what came before it
    parts: list[str] = []
    at, room = 0, MAX_CHARACTERS
    for found in _PIECE.finditer(text) if "$" in text else ():
        parts.append(text[at : found.start()])
        at, name, operator, value = found.end(), found[1] or found[2], found[3], found[0]
        if value == "${" or len(opened) > MAX_DEPTH:
            raise InputError("found a `${` that Compose does not read; expected ${NAME} or ${NAME:-default}.")
        if (operator and operator != "}") or (value == "{" and opened):
            opened.append((name, operator, parts))
            parts, value = [], ""
        elif value == "}" and opened:
            word = "".join(parts)
            name, operator, parts = opened.pop()
            value = _chosen(name, operator, word, variables) if name else f"{{{word}}}"
        elif name:
            value = variables.get(name, f"${{{name}}}")
        elif value == "$$":
            value = "$"
        budget.spend(1, len(value))
        if (room := room - len(value)) < 0:
            raise InputError(f"its variables expand past the limit of {MAX_CHARACTERS} characters. Check them.")
        parts.append(value)
    if opened:
        raise InputError("a `${` is never closed; expected ${NAME} or ${NAME:-default}.")
    return "".join([*parts, text[at:]])


def _chosen(name: str, operator: str, word: str, variables: Mapping[str, str]) -> str:
    is_set = bool(variables.get(name)) if operator[0] == ":" else name in variables
    if operator[-1] == "+":
        return word if is_set else ""
    return variables[name] if is_set else word if operator[-1] == "-" else f"${{{name}}}"


def read_env_file(path: Path, variables: Mapping[str, str], budget: Budget, raw: bool = False) -> dict[str, str]:
    text = read_text(path, "a file of NAME=VALUE lines", may_be_empty=True)
    env: dict[str, str] = {}
    known = ChainMap(variables, env)  # type: ignore[arg-type]
    at = 0
    budget.spend(0, len(text))
    while at < len(text):
        budget.spend(1)
        if between := _BETWEEN.match(text, at):
            at = between.end()
            continue
        found = _ASSIGNMENT.match(text, at)
        quote = text[found.end() : found.end() + 1] if found and found[2] and not raw else ""
        end = found and _end_of_value(text, found.end(), quote, budget)
        if not found or end is None:
            line = text.count("\n", 0, at) + 1
            raise InputError(f"{path}, line {line}: expected NAME=VALUE, with its quotes closed. Correct it there.")
        name, value, at = found[1], text[found.end() : end], end
        if not found[2]:
            env |= {name: variables[name]} if name in variables else {}
        elif raw:
            env[name] = value
        elif quote == "'":
            env[name] = value[1:-1].replace("\\'", "'")
        elif quote == '"':
            env[name] = interpolated(re.sub(r"\\(.)", lambda m: _ESCAPES.get(m[1], m[0]), value[1:-1]), known, budget)
        else:
            env[name] = interpolated(value.partition(" #")[0].rstrip(), known, budget)
    return env


def _end_of_value(text: str, start: int, quote: str, budget: Budget) -> int | None:
    if quote not in ("'", '"'):
        return end if (end := text.find("\n", start)) >= 0 else len(text)
    for found in re.compile(rf"\\.|{quote}", re.DOTALL).finditer(text, start + 1):
        budget.spend(1)
        if found[0] == quote:
            return found.end()
    return None
