"""Reads one word of a script into its parts: text, and the expansions within it."""

import re
from functools import cache
from typing import Any, NamedTuple

from dgprecompile.core.errors import InputError
from dgprecompile.engines.shell import never_closed
from dgprecompile.engines.shell.context import Reading


class Part(NamedTuple):
    kind: str  # text, parameter, command, arithmetic; or assignment, which the parts of its value follow
    text: str  # or the variable's name
    quoted: bool = False
    inner: Any = None  # a Parameter, a Node, a Word or a Target


Word = tuple[Part, ...]


class Parameter(NamedTuple):
    prefix: str = ""  # `#` or `!`
    subscript: Word | None = None
    operator: str = ""
    argument: Word = ()
    replacement: Word = ()
    assigned: bool = False  # earlier in the text, so that the script does not expect to be given it


class Target(NamedTuple):
    indexed: bool
    appends: bool
    items: tuple[Word, ...] | None  # of an array


WORD_ENDS = " \t\n;&|()<>"

_SIMPLE = re.compile(r"\$([A-Za-z_]\w*|[0-9@*#?$!-])", re.ASCII)
_BRACED = re.compile(r"\$\{([#!](?!\}))?([A-Za-z_]\w*|[0-9]+|[@*#?$!-])", re.ASCII)
_OPERATOR = re.compile(r":?[-=?+]|##?|%%?|/[/#%]?|\^\^?|,,?|[:@*]|")
_ANSI = re.compile(r"\$'([^'\\]*(?:\\.[^'\\]*)*)'", re.DOTALL)
_BACKTICKS = re.compile(r"`([^`\\]*(?:\\.[^`\\]*)*)`", re.DOTALL)
ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "e": "\x1b", "a": "\a", "\\": "\\", "'": "'", '"': '"'}


@cache
def _plain(ends: str) -> re.Pattern[str]:
    return re.compile(rf"""[^\\'"$`{re.escape(ends)}]+|.""", re.DOTALL)


def literal(word: Word) -> str | None:
    """The word's text, if it has no quotes and no expansions."""
    return "".join(part.text for part in word) if all(p.kind == "text" and not p.quoted for p in word) else None


class WordReader:
    def __init__(self, text: str, reading: Reading) -> None:
        self.text, self.reading, self.at = text, reading, 0

    def substitution(self, text: str | None = None) -> Any:
        """The commands in `text`, or else those from here to the closing parenthesis."""
        raise NotImplementedError

    def refusal(self, at: int | None = None) -> InputError:
        line = self.text.count("\n", 0, self.at if at is None else at) + 1
        return InputError(
            f"line {line} of the script is not shell syntax that is read here. "
            "Correct it, or give the server's own command."
        )

    def takes(self, text: str) -> bool:
        found = self.text.startswith(text, self.at)
        self.at += len(text) * found
        return found

    def parts(self, ends: str, quoted: bool = False, escaped: str = '$`"\\') -> Word:
        """Read a word up to one of `ends`. Where it is `quoted`, a backslash escapes only what is in `escaped`."""
        text, parts = self.text, list[Part]()
        while self.at < len(text) and (first := text[self.at]) not in ends:
            self.reading.spend(1)
            start, following = self.at, text[self.at + 1 : self.at + 2]
            if first == "\\" and following and (not quoted or following in escaped + "\n"):
                parts += [Part("text", following, True)] * (following != "\n")
                self.at += 2
            elif first == "'" and not quoted:
                if (end := text.find("'", start + 1)) < 0:
                    raise never_closed(text, start)
                parts.append(Part("text", text[start + 1 : end], True))
                self.at = end + 1
            elif first == '"' and '"' in escaped:
                self.at += 1
                parts += self.closed('"', start, quoted=True) or [Part("text", "", True)]
            elif first == "$" and following == '"' and not quoted:
                self.at += 1
            elif first in "$`" and (part := self._expansion(quoted)):
                parts.append(part)
            elif found := _plain(ends).match(text, start):
                parts.append(Part("text", found[0], quoted))
                self.at = found.end()
        return tuple(parts)

    def closed(self, end: str, start: int, quoted: bool = False, escaped: str = '$`"\\') -> Word:
        parts = self.parts(end, quoted, escaped)
        if not self.takes(end):
            raise never_closed(self.text, start)
        return parts

    def arithmetic(self) -> Word:
        """Read an arithmetic expression, from after `((` to after `))`."""
        start, parts, depth = self.at - 1, list[Part](), 0
        while True:
            parts += self.parts("()", quoted=True)
            if depth == 0 and self.takes("))"):
                return tuple(parts)
            if self.at == len(self.text):
                raise never_closed(self.text, start)
            if (depth := depth + (1 if self.text[self.at] == "(" else -1)) < 0:
                raise self.refusal()
            parts.append(Part("text", self.text[self.at], True))
            self.at += 1

    def _expansion(self, quoted: bool) -> Part | None:
        text, start = self.text, self.at
        if self.takes("$(("):
            return Part("arithmetic", "", quoted, self.arithmetic())
        if self.takes("$["):
            return Part("arithmetic", "", quoted, self.closed("]", start + 1, quoted=True))
        if self.takes("$("):
            return Part("command", "", quoted, self.substitution())
        if text.startswith("${", start):
            return self._braced(quoted)
        if found := _SIMPLE.match(text, start):
            self.at = found.end()
            return Part("parameter", found[1], quoted, Parameter(assigned=found[1] in self.reading.assigned))
        if text[start] == "`":
            if not (found := _BACKTICKS.match(text, start)):
                raise never_closed(text, start)
            self.at = found.end()
            inside = re.sub(r'\\([$`\\"])' if quoted else r"\\([$`\\])", r"\1", found[1])
            return Part("command", "", quoted, self.substitution(inside))
        if quoted or not text.startswith("$'", start):
            return None
        if not (found := _ANSI.match(text, start)):
            raise never_closed(text, start + 1)
        self.at = found.end()
        decoded = re.sub(r"\\(.)", lambda each: ESCAPES.get(each[1]) or self.reading.unknown("$(...)"), found[1])
        return Part("text", decoded, True)

    def _braced(self, quoted: bool) -> Part:
        start = self.at + 1
        if not (found := _BRACED.match(self.text, self.at)):
            raise self.refusal()
        self.at = found.end()
        subscript = self.closed("]", self.at - 1) if self.takes("[") else None
        operator = (_OPERATOR.match(self.text, self.at) or [""])[0]
        self.at += len(operator)
        replacement: Word = ()
        if operator.startswith("/"):
            argument = self.parts("/}")
            self.takes("/")
            replacement = self.closed("}", start)
        else:  # a pattern is read as if no quotes were around it
            argument = self.closed("}", start, quoted and operator[-1:] in "-=?+", '$`"\\}')
        if argument and not operator:
            raise self.refusal()
        given = Parameter(found[1] or "", subscript, operator, argument, replacement, found[2] in self.reading.assigned)
        return Part("parameter", found[2], quoted, given)
