"""Carries out a script's simple commands, and reports each program that it would start."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import takewhile

from dgprecompile.core.errors import InputError
from dgprecompile.engines.shell import builtins
from dgprecompile.engines.shell.context import Context, Reading, is_known
from dgprecompile.engines.shell.flow import Flow
from dgprecompile.engines.shell.grammar import Node
from dgprecompile.engines.shell.state import State, Variable, first_unknown
from dgprecompile.engines.shell.tokens import DECLARATIONS, parse
from dgprecompile.engines.shell.words import literal

Start = Callable[[list[str], Context], None]

_MAX_NESTING = 64
# These choose a Python or define `module`, and set nothing that an engine reads.
_SETS_UP_PYTHON = r"(.*/)?(bin/activate|activate|(conda|mamba|modules|lmod)\.sh|init/(ba)?sh|\.local/bin/env)"
_HOOK = r"\s*\$\((conda|mamba|micromamba|pyenv)\)\s*"


class Shell(Flow):
    def __init__(self, reading: Reading, start: Start, name: str = "bash") -> None:
        super().__init__(reading, name)
        self.start, self.nesting = start, 0

    def run(self, text: str, context: Context, arguments: Sequence[str] | None, options: str = "") -> None:
        """Follow a script, executing nothing. With no `arguments`, the text was pasted and no shell will read it."""
        variables = {name: Variable(value, "" if value is None else "x") for name, value in context.variables.items()}
        variables["IFS"] = Variable(" \t\n")
        state = State(context, variables, None if arguments is None else tuple(arguments), options=frozenset(options))
        self.follow(parse(text, self.reading, pasted=arguments is None), [state])

    def _simple(self, node: Node, state: State) -> list[State]:
        assignments = list(takewhile(lambda word: word[0].kind == "assignment", node.words))
        words = node.words[len(assignments) :]
        if words and (command := literal(words[0])) in DECLARATIONS:
            builtins.declare(str(command), words[1:], state, self.expander)
            return [replace(state, status=state.status if state.jump else 0)]
        given = self.expander.fields(words, state)
        hidden = {word[0].text: state.variables.get(word[0].text) for word in assignments if given}
        for word in assignments:
            name, value = word[0].text, builtins.value_of(word, state, self.expander)
            state.assign(name, value)
            state.variables.update({name: Variable(value, "tx")} if given else {})
        if state.jump or not given:
            substituted = any(part.kind == "command" for word in node.words for part in word)
            return [state if substituted or state.jump else replace(state, status=0)]
        ends = self._command(given, node, state)
        for end in ends:  # what a function declares of such a variable may outlast the call
            lasting = {name for name in hidden if "t" not in end.variables.get(name, Variable(None)).marks}
            _restored(end, hidden | dict.fromkeys(lasting, Variable("", "?x")))
        return ends

    def _command(self, given: list[str], node: Node, state: State, functions: bool = True) -> list[State]:
        name, *rest = given
        if functions and name in state.context.functions:
            return self._call(state.context.functions[name], rest, state)
        if name in ("command", "builtin") and rest and not rest[0].startswith("-"):
            return self._command(rest, node, state, functions=False)
        if name in DECLARATIONS:
            state.doubt(f"the script runs `{name}` indirectly, which is not followed. Write it plainly.")
        elif name in ("[", "test"):
            return self._test(node, state, rest[: -1 if name == "[" else None])
        elif name in ("exit", "return", "break", "continue"):
            number = int(rest[0]) if rest and re.fullmatch(r"[0-9]{1,9}", rest[0]) else None
            loops = name in ("break", "continue")
            state.jump = (name, number or 1 if loops else 0)
            state.status = 0 if loops else state.status if not rest else number and number % 256
        elif name in ("source", ".") and rest:
            return self._source(rest[0], rest[1:], state)
        elif name == "eval":
            return self._evaluate(" ".join(rest), state)
        elif not builtins.change(name, rest, state, self.expander):
            self._program(given, node, state)
        return [state]

    def _program(self, given: list[str], node: Node, state: State) -> None:
        name, *rest = given
        self.reading.spend(8 + len(state.variables) // 4)
        if name not in ("echo", "printf") and (name != "exec" or rest):
            self.start(given, state.exported())
            state.jump = ("exit", 0) if name == "exec" else None
        for path in builtins.overwritten(name, rest):
            self._write(path, self.reading.unknown(f"$({name})", node), False, state)
        wanted = state.output is not None or name == "tee"
        text = builtins.output(name, rest, state) if wanted else None
        state.status = 0 if text is not None or name in ("echo", "printf") else None
        if wanted:
            shown = re.sub(r"[^\w.-]", "", os.path.basename(name))[:40] or "..."
            state.say(text := self.reading.unknown(f"$({shown})", node) if text is None else text)
            self.reading.fits(len(state.output or ""))
            for path in (word for word in rest if name == "tee" and not word.startswith("-")):
                self._write(path, text, "-a" in rest, state)

    def _nested(self, node: Node, state: State, returns: bool = True) -> list[State]:
        if self.nesting >= _MAX_NESTING:
            raise InputError(f"the script's calls nest over {_MAX_NESTING} deep. {builtins.GIVE_THE_COMMAND}")
        self.nesting += 1
        ends = self.follow(node, [state])
        self.nesting -= 1
        return [replace(end, jump=None) if returns and end.jump == ("return", 0) else end for end in ends]

    def _call(self, body: Node, arguments: list[str], state: State) -> list[State]:
        before = state.arguments
        ends = self._nested(body, replace(state, arguments=tuple(arguments), frames=(*state.frames, {})))
        return [_restored(replace(end, arguments=before, frames=end.frames[:-1]), end.frames[-1]) for end in ends]

    def _source(self, path: str, arguments: list[str], state: State) -> list[State]:
        if re.fullmatch(_SETS_UP_PYTHON, path):
            return [replace(state, status=None)]
        if (text := state.context.read(path)) is None or not is_known(text):
            state.doubt(
                f"the script reads {self.reading.written(path)}, which may set the server's variables and is not known "
                "here. Copy it here, or write its lines in."
            )
            return [replace(state, status=None)]
        before, hidden = state.arguments, {"BASH_SOURCE": state.variables.get("BASH_SOURCE")}
        state.variables["BASH_SOURCE"] = Variable(state.context.find(path) or path)
        ends = self._nested(parse(text, self.reading), replace(state, arguments=tuple(arguments) or before))
        return [_restored(replace(end, arguments=before) if arguments else end, hidden) for end in ends]

    def _evaluate(self, text: str, state: State) -> list[State]:
        if re.fullmatch(_HOOK, self.reading.written(text)):
            return [replace(state, status=None)]
        if text.strip() and first_unknown(text.strip()[0]):
            source = self.reading.written(text.strip()[0])
            state.doubt(f"the script gives {source} to `eval`, and that is not known here. Write its lines in.")
        return self._nested(parse(text, self.reading), state, returns=False)


def _restored(state: State, hidden: Mapping[str, Variable | None]) -> State:
    for name, old in hidden.items():
        if old is None:
            state.variables.pop(name, None)
        else:
            state.variables[name] = old
    return state
