"""Works out which programs a shell script would start, without running any of it.

`tokens` and `grammar` read the text, and `evaluator` follows it. They are imported only when there is a script.
"""

import re

from dgprecompile.core.errors import InputError

MAX_CHARACTERS = 1 << 20

ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL | re.ASCII)
# What is left of a variable or a substitution whose value is not known.
UNKNOWN_VALUE = re.compile(r"\$[{(]{0,3}[A-Za-z_@*]\w*|\$[{(]|`")

# Spaces after the backslash are a slip of pasting.
CONTINUATION = r"\\[ \t]*\r?(?:\n|\Z)"
_FLAG_PIECE = (
    rf"""(?P<join>{CONTINUATION})|(?P<space>[ \t\r\n]+)|(?P<single>'[^']*')|(?P<double>"[^"\\]*(?:\\.[^"\\]*)*")"""
    r"""|(?P<escape>\\.)|(?P<plain>[^ \t\r\n'"\\]+)"""
)


def check_length(characters: int) -> None:
    if characters > MAX_CHARACTERS:
        raise InputError(f"the command is over the limit of {MAX_CHARACTERS} characters. Check that it is one.")


def never_closed(text: str, at: int) -> InputError:
    """The error for an unclosed quote or bracket. It does not show the text, which may hold a key."""
    line = text.count("\n", 0, at) + 1
    return InputError(f"the {text[at]} on line {line} of the command is never closed. Check its quotes.")


def split_flags(text: str) -> list[str]:
    """Split flags at spaces and new lines, with a shell's quotes, continuations and comments. `$` and `;` are text."""
    check_length(len(text))
    pattern = re.compile(_FLAG_PIECE, re.DOTALL)
    words: list[list[str]] = [[]]
    at = 0
    while at < len(text):
        if text[at] == "#" and not words[-1]:
            at = end if (end := text.find("\n", at)) >= 0 else len(text)
            continue
        if (found := pattern.match(text, at)) is None:
            raise never_closed(text, at)
        kind, piece, at = found.lastgroup, found[0], found.end()
        if kind == "space":
            words.append([])
        elif kind == "double":
            words[-1].append(re.sub(r'\\(["\\])|\\\n', r"\1", piece[1:-1]))
        elif kind != "join":
            words[-1].append(piece[1:-1] if kind == "single" else piece[1:] if kind == "escape" else piece)
    return ["".join(word) for word in words if word]
