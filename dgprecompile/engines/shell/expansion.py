"""Turns a script's words into the arguments that a program gets."""

import re
from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatchcase
from os.path import expanduser

from dgprecompile.engines.shell.arithmetic import calculate
from dgprecompile.engines.shell.context import UNKNOWN, Reading, is_known
from dgprecompile.engines.shell.grammar import Node
from dgprecompile.engines.shell.state import State, first_unknown
from dgprecompile.engines.shell.words import Parameter, Part, Word, literal

Piece = tuple[str, str]  # text, and whether it is quoted, plain, to be split, or the gap between two items
_BLANKS = " \t\n"
_MOST_NESTING = 8


class Expander:
    def __init__(self, reading: Reading, name: str, output_of: Callable[[Node, State], str]) -> None:
        self.reading, self.name, self.output_of = reading, name, output_of
        self.seeks_default = False  # as in `[ -z "$TP" ] && TP=8`, which is read like `${TP:=8}`

    def fields(self, words: Sequence[Word], state: State, globs: bool = False) -> list[str]:
        """Expand words into arguments. A glob stays as it is written; with `globs` it becomes an unknown value."""
        fields: list[str] = []
        size = 0
        for word in map(self.unbraced, words):
            field: str | None = None
            for text, kind in self.pieces(word, state):
                self.reading.spend(1 + len(text) // 32)
                self.reading.fits(size) if (size := size + len(text)) >> 20 else None
                if globs and kind != "quoted" and re.search(r"[*?[]", text):
                    text = self.reading.unknown("$(ls)", id(word))
                items = self._split(text, state) if kind == "split" else ["", ""] if kind == "gap" else [text]
                for index, item in enumerate(items):
                    if index and field is not None:
                        fields.append(field)
                        field = None
                    field = (field or "") + item if item or kind == "quoted" else field
            fields += [] if field is None else [field]
        return fields

    def text(self, word: Word, state: State, assigned: bool = False) -> str:
        texts, size = [], 0
        for text, _ in self.pieces(word, state, assigned):
            texts.append(text)
            self.reading.fits(size) if (size := size + len(text)) >> 20 else None
        self.reading.fits(size)
        return "".join(texts)

    def pattern(self, word: Word, state: State) -> str:
        """Expand a word into an `fnmatch` pattern, or an unknown value if that would read it otherwise than bash."""
        pieces = list(self.pieces(word, state))
        if any(kind != "quoted" and re.search(r"[\\(]|\[[:=.]", text) for text, kind in pieces):
            return self.reading.unknown("$(...)", id(word))
        texts = (re.sub(r"[*?[]", r"[\g<0>]", t) if kind == "quoted" else t.replace("[^", "[!") for t, kind in pieces)
        return "".join(texts)

    def matches(self, text: str, pattern: str) -> bool:
        self.reading.spend(1 + len(pattern) + (len(text) + 1) * len(pattern) // 512)
        return fnmatchcase(text, pattern)

    def number(self, text: str, state: State) -> int | str:
        """Evaluate arithmetic. An unknown result is its placeholder character."""
        values = [text]

        def get(name: str, depth: int = 0) -> int:
            values.append(value := self.text((Part("parameter", name, True, Parameter()),), state))
            self.reading.spend(8 + len(value))
            if depth > _MOST_NESTING or _assigns(value):
                raise ValueError
            return calculate(value, lambda inner: get(inner, depth + 1), state.assign)

        self.reading.spend(8 + len(text))
        try:
            return calculate(text, get, state.assign)
        except ValueError:
            unknown = self.reading.unknown(self.reading.written(first_unknown(*values)) or "$((...))", text)
            for name in re.findall(r"\b[A-Za-z_]\w*", " ".join(filter(_assigns, values))):
                state.assign(name, unknown)
            return unknown

    def pieces(self, word: Word, state: State, assigned: bool = False) -> Iterator[Piece]:
        for index, part in enumerate(word):
            kind = "quoted" if part.quoted else "split"
            if part.kind == "text":
                tilde = "~" in part.text and not part.quoted
                yield self._home(word, index, state, assigned) if tilde else (part.text, kind.replace("split", "plain"))
            elif part.kind == "parameter":
                yield from self._parameter(part, state)
            elif part.kind == "arithmetic":
                yield str(self.number(self.text(part.inner, state), state)), kind
            elif part.kind == "command":
                output = self.output_of(part.inner, state)
                yield self.reading.unknown("$(...)", part.inner) if part.text else output.rstrip("\n"), kind

    def _home(self, word: Word, index: int, state: State, assigned: bool) -> Piece:
        ends = r"(?=[:/])" if word[index + 1 : index + 2] else r"(?=[:/]|$)"
        assigned = assigned or (not word[0].quoted and re.match(r"[A-Za-z_]\w*=", word[0].text) is not None)
        starts = [r"^", r"^[A-Za-z_]\w*="] * (index == 0) + [":"] * assigned
        home = (state.find("HOME") or [None])[0]
        folder = home if isinstance(home, str) else expanduser("~")
        return re.sub(f"({'|'.join(starts) or '(?!)'})~{ends}", lambda at: at[1] + folder, word[index].text), "plain"

    def _split(self, text: str, state: State) -> list[str]:
        separators = state.variables.get("IFS", [None])[0]
        separators = separators if isinstance(separators, str) else _BLANKS
        if not is_known(separators) or any(each in text for each in separators if each not in _BLANKS):
            return [self.reading.unknown("$IFS", text)]
        items = re.split(f"[{re.escape(separators)}]+", text) if separators else [text]
        self.reading.spend(len(items) // 2)
        return items

    def unbraced(self, word: Word) -> Word:
        """Replace a brace expansion, such as `{a,b}` or `{1..4}`, with an unknown value."""
        plain = "".join(part.text if part.kind == "text" and not part.quoted else " " for part in word)
        inside = plain.partition("{")[2].rpartition("}")[0]
        return (Part("text", self.reading.unknown("${...}", id(word))),) if "," in inside or ".." in inside else word

    def _stored(self, name: str, state: State) -> str | tuple[str, ...] | None:
        arguments = state.arguments
        if name in ("0", "BASH_SOURCE"):
            return self.name if name == "0" or name not in state.variables else state.variables[name].value
        if name in ("@", "*", "#") or name.isdigit():
            if arguments is None:
                return self.reading.unknown(f"${{{name}}}" if name != "@" else "$@", "arguments")
            if name.isdigit():
                return arguments[int(name) - 1] if len(name) < 9 and 0 < int(name) <= len(arguments) else None
            return str(len(arguments)) if name == "#" else arguments
        if name == "?" and state.status is not None:
            return str(state.status)
        if name in ("?", "$", "!") or state.is_set_elsewhere(name):
            return self.reading.unknown(f"${name}") if name[0].isalpha() else self.reading.unknown(f"${{{name}}}", 0)
        if name in ("-", "PWD"):
            return state.context.folders[0] if name == "PWD" else "hB"
        found = state.find(name)
        return self.reading.unknown(f"${name}", 0) if found and "?" in found.marks else found and found.value

    def _parameter(self, part: Part, state: State) -> Iterator[Piece]:
        name, kind = part.text, "quoted" if part.quoted else "split"
        prefix, subscript, operator, argument, _, assigned = given = part.inner
        value, every = self._stored(name, state), name if subscript is None else literal(subscript)
        assigned = assigned or (self.seeks_default and name in self.reading.assigned)
        absent = name.isidentifier() and state.find(name) is None and not assigned and name != "PS1"
        if value is None and absent and operator[-1:] not in ("-", "="):
            value = self.reading.unknown(f"${name}")
        items = [] if value is None else [value] if isinstance(value, str) else list(value)
        self.reading.spend(len(items) // 8)
        opaque = first_unknown(value) if isinstance(value, str) else ""  # which may be a whole array
        if every not in ("@", "*"):
            index = 0 if subscript is None else self.number(self.text(subscript, state), state)
            if isinstance(index, str) or (opaque and index):
                items = [self.reading.unknown(self.reading.written(opaque or str(index)), id(part))]
            else:
                items = [items[index]] if -len(items) <= index < len(items) else []
        whole = " ".join(items)
        result: list[str] | None = items
        if prefix == "#" and not operator:
            counted = every in ("@", "*")
            result = None if opaque or not (counted or whole.isascii()) else [str(len(items if counted else whole))]
            every = None
        elif prefix:
            result = None
        elif operator[-1:] in ("-", "=", "+", "?"):
            missing = not items or (operator[0] == ":" and not whole)
            if whole and not UNKNOWN.sub("", whole):
                result = items if operator[-1] == "?" else None
            elif missing and operator[-1] == "?":
                state.jump, state.status = ("exit", 0), 1
            elif missing and operator[-1] == "=":
                state.assign(name, (result := [self.text(argument, state)])[0])
            elif missing != (operator[-1] == "+"):
                yield "", kind
                yield from ((text, how.replace("plain", kind)) for text, how in self.pieces(argument, state))
                return
            elif operator[-1] == "+":
                result = items and [""]
        elif operator == ":" and name == "@" and not opaque and re.fullmatch("[1-9]", literal(argument) or ""):
            result = items[int(argument[0].text) - 1 :]
        elif operator:
            edited = [self._edited(item, given, state) for item in items]
            result = None if None in edited or operator == ":" else [str(item) for item in edited]
        if result is None:
            result = [self.reading.unknown(self.reading.written(first_unknown(whole)) or f"${name}", id(part))]
        if every == "*" and part.quoted:
            separators = state.variables.get("IFS", [None])[0]
            result = [(separators[:1] if isinstance(separators, str) else " ").join(result)]
        for index, item in enumerate(result or [""] * (every != "@")):
            yield from [(" ", "gap")] * bool(index)
            yield item, kind

    def _edited(self, text: str, given: Parameter, state: State) -> str | None:
        operator = given.operator
        if text.isascii() and operator in ("^^", ",,") and not given.argument:
            return text.upper() if operator == "^^" else text.lower()
        if not text.isascii() or operator not in ("#", "##", "%", "%%", "/", "//"):
            return None
        pattern, new = self.pattern(given.argument, state), self.text(given.replacement, state)
        if not is_known(pattern):
            return None
        lengths = range(len(text) + 1)[:: -1 if operator[1:] else 1]
        if operator[0] == "#":
            return next((text[n:] for n in lengths if self.matches(text[:n], pattern)), text)
        if operator[0] == "%":
            return next((text[:at] for n in lengths if self.matches(text[(at := len(text) - n) :], pattern)), text)
        if "&" in new or not pattern or re.search(r"[*?[]|^[#%]", pattern):
            return None
        self.reading.fits(len(text) + text.count(pattern) * len(new))
        return text.replace(pattern, new, -1 if operator == "//" else 1)


def _assigns(arithmetic: str) -> bool:
    return re.search(r"(?<![=!<>])=(?!=)|<<=|>>=|\+\+|--", arithmetic) is not None
