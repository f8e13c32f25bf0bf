"""Splits shell text into commands and words. Nothing is ever run, so `$(...)` stays as it is written."""

import os
import re
from collections.abc import Iterator, Mapping

from dgprecompile.core.errors import InputError

MAX_CHARACTERS = 1 << 20

ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL | re.ASCII)
# What is left of a variable or a substitution whose value is not known.
UNKNOWN_VALUE = re.compile(r"\$[{(]*[A-Za-z_@*]\w*|\$[{(]|`")

# Spaces after the backslash are a slip of pasting.
_CONTINUATION = r"\\[ \t]*\r?(?:\n|\Z)"
_DOLLAR = r"\$\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)|`[^`]*`|\$\{(?:[^{}]|\{[^{}]*\})*\}|\$[A-Za-z_]\w*"
_FLAG_PIECE = (
    rf"""(?P<join>{_CONTINUATION})|(?P<space>[ \t\r\n]+)|(?P<single>'[^']*')|(?P<double>"(?:[^"\\]|\\.)*")"""
    r"""|(?P<escape>\\.)|(?P<plain>[^ \t\r\n'"\\]+)"""
)
# Within double quotes the look-ahead takes each piece once, or an unclosed quote would take exponential time.
_SCRIPT_PIECE = (
    rf"""(?P<join>{_CONTINUATION})|(?P<space>[ \t\r]+)|(?P<single>'[^']*')"""
    rf"""|(?P<double>"(?:(?=(?P<inner>{_DOLLAR}|[^"\\]|\\.))(?P=inner))*")|(?P<escape>\\.)|(?P<dollar>{_DOLLAR})"""
    r"""|(?P<document><<-?[ \t]*['"\\]?(?P<mark>\w+)['"]?)|(?P<redirect>&?[<>]+[&|]?)|(?P<end>[\n;&|()])"""
    r"""|(?P<plain>[^ \t\r\n'"\\$`;&|()<>]+|\$)"""
)


def _pieces(text: str, grammar: str) -> Iterator[tuple[str, str]]:
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"the command is over the limit of {MAX_CHARACTERS} characters. Check that it is one.")
    pattern = re.compile(grammar, re.DOTALL)
    at, in_word, marks = 0, False, []
    while at < len(text):
        if text[at] == "#" and not in_word:
            at = end if (end := text.find("\n", at)) >= 0 else len(text)
            continue
        found = pattern.match(text, at)
        if found is None:  # the text is not quoted here, since it may hold a key
            line = text.count("\n", 0, at) + 1
            raise InputError(f"the {text[at]} on line {line} of the command is never closed. Check its quotes.")
        kind, at = str(found.lastgroup), found.end()
        if kind == "document":
            marks.append(found["mark"])
        while marks and found[0] == "\n":
            last = re.compile(rf"^\t*{marks.pop(0)}$", re.MULTILINE).search(text, at)
            at = last.end() if last else len(text)
        if kind != "join":
            in_word = kind not in ("space", "end")
            yield kind, found[0]


def _unquoted(kind: str, piece: str) -> str:
    if kind == "double":
        return re.sub(r'\\(["\\])|\\\n', r"\1", piece[1:-1])
    return piece[1:-1] if kind == "single" else piece[1:] if kind == "escape" else piece


def split_flags(text: str) -> list[str]:
    """Quotes, continuations and comments count. A new line is a space, and `$` and `;` are ordinary letters."""
    words: list[list[str]] = [[]]
    for kind, piece in _pieces(text, _FLAG_PIECE):
        if kind == "space":
            words.append([])
        else:
            words[-1].append(_unquoted(kind, piece))
    return ["".join(word) for word in words if word]


class _Expander:
    def __init__(self, variables: Mapping[str, str | None]) -> None:
        self.variables, self.room = variables, MAX_CHARACTERS

    def value(self, piece: str) -> str:
        found = re.fullmatch(r"\$(\w+)|\$\{(\w+)(?:(:?)([-=?])(.*))?\}", piece, re.DOTALL)
        if found is None:
            return piece
        value = self.variables.get(found[1] or found[2])
        if found[4] in ("-", "=") and (value is None or (found[3] and not value)):
            value = self.text(found[5].strip("\"'"))
        self.room -= len(value or "")
        if self.room < 0:
            raise InputError(f"the command's variables expand past the limit of {MAX_CHARACTERS} characters.")
        return piece if value is None else value

    def text(self, quoted: str) -> str:
        def replace(found: re.Match[str]) -> str:
            return found[0][1:].strip("\n") if found[0][0] == "\\" else self.value(found[0])

        return re.sub(rf'\\["\\$`\n]|{_DOLLAR}', replace, quoted)


def split_script(text: str, variables: Mapping[str, str | None]) -> Iterator[list[str]]:
    """Each simple command, without its redirections. `variables` may be changed between one and the next."""
    expander = _Expander(variables)
    words: list[str] = []
    word: str | None = None
    is_target = False
    for kind, piece in (*_pieces(text, _SCRIPT_PIECE), ("end", "")):
        if kind in ("space", "end", "redirect", "document"):
            if word is not None:
                words += [] if is_target or (kind == "redirect" and word.isdigit()) else [word]
                is_target = False
            word, is_target = None, kind == "redirect" or (is_target and kind == "space")
            if kind == "end" and words:
                yield words
                words = []
        elif kind == "dollar":
            value = expander.value(piece)
            whole = value == piece or ASSIGNMENT.match(word or "")
            for index, part in enumerate([value] if whole else re.split(r"\s+", value)):
                if index and word is not None:
                    words.append(word)
                    word = None
                word = (word or "") + part if part else word
        elif kind == "plain" and word is None and (home := re.match(r"(\w+=)?~(?=/|$)", piece)):
            word = (home[1] or "") + (variables.get("HOME") or os.path.expanduser("~")) + piece[home.end() :]
        else:
            word = (word or "") + (expander.text(piece[1:-1]) if kind == "double" else _unquoted(kind, piece))
