"""Follows a script along every way that it may take, and reports each program that it would start."""

import os
import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from itertools import takewhile

from dgprecompile.core.errors import InputError
from dgprecompile.engines.shell import builtins
from dgprecompile.engines.shell.conditions import Answers, Condition, both_ways, matching
from dgprecompile.engines.shell.context import Context, Reading, is_known
from dgprecompile.engines.shell.expansion import Expander
from dgprecompile.engines.shell.grammar import Node
from dgprecompile.engines.shell.state import State, Variable, distinct, first_unknown, widened
from dgprecompile.engines.shell.tokens import DECLARATIONS, parse
from dgprecompile.engines.shell.words import literal

Start = Callable[[list[str], Context], None]

_MAX_NESTING = 64
_ROUNDS, _UNKNOWN_ROUNDS = 300, 2  # of a loop, after which what it changes is taken as unknown
# These choose a Python or define `module`, and set nothing that an engine reads.
_SETS_UP_PYTHON = r"(.*/)?(bin/activate|activate|(conda|mamba|modules|lmod)\.sh|init/(ba)?sh|\.local/bin/env)"
_HOOK = r"\s*\$\((conda|mamba|micromamba|pyenv)\)\s*"


class Shell:
    def __init__(self, reading: Reading, start: Start, name: str = "bash") -> None:
        self.reading, self.start = reading, start
        self.expander = Expander(reading, name, self._output_of)
        self.tested = 0  # above 0, a failure does not end the script under `set -e`
        self.nesting = 0

    def run(self, text: str, context: Context, arguments: Sequence[str] | None, options: str = "") -> None:
        """With no `arguments`, the text was pasted and no shell will read it."""
        variables = {name: Variable(value, "" if value is None else "x") for name, value in context.variables.items()}
        variables["IFS"] = Variable(" \t\n")
        state = State(context, variables, None if arguments is None else tuple(arguments), options=frozenset(options))
        self.follow(self._parsed(text, pasted=arguments is None), [state])

    def _parsed(self, text: str, pasted: bool = False) -> Node:
        node = parse(text, self.reading, pasted)
        for name, value in re.findall(r"(?<![\w$-])([A-Za-z_]\w*)(?:\+=|=(?=([^\n;]{0,200})))", text):
            if not re.search(rf"\$\{{?{name}\b", value) if name in value else True:
                self.expander.own.add(name)
        return node

    def follow(self, node: Node, states: list[State]) -> list[State]:
        results: list[State] = []
        for state in states:
            self.reading.spend(2)
            results += [state] if state.jump else self._redirected(node, state)
        if node.kind in ("simple", "pipeline", "subshell", "test", "arithmetic") and not self.tested:
            for state in results:
                state.jump = state.jump or (("exit", 0) if state.status and "e" in state.options else None)
        return distinct(results, self.reading)

    def _redirected(self, node: Node, state: State) -> list[State]:
        step: Callable[[Node, State], list[State]] = getattr(self, f"_{node.kind}")
        if not node.redirects:
            return step(node, state)
        before, stdin, target, appends = (state.context.stdin, state.output), state.context.stdin, None, False
        for redirect in node.redirects:
            symbol, text = redirect.operator.lstrip("01&"), self.expander.text(redirect.word, state)
            if symbol in ("<<", "<<-", "<<<", "<"):
                stdin = state.context.read(text) if symbol == "<" else text + "\n" * (symbol == "<<<")
            elif symbol in (">", ">>", ">|", ">&") and text != "1":
                target, appends = "/dev/null" if symbol == ">&" else text, symbol == ">>"
        state.context, state.output = replace(state.context, stdin=stdin), state.output if target is None else ""
        results = step(node, state)
        for each in results:
            each.context = replace(each.context, stdin=before[0])
            if target is not None:
                self._write(target, each.output or "", appends, each)
                each.output = before[1]
        return results

    def _write(self, path: str, text: str, appends: bool, state: State) -> None:
        context = state.context
        if not path.startswith("/dev/"):
            text = (context.read(path) or "" if appends else "") + text
            self.reading.fits(len(text) + len(context.files))
            state.context = replace(context, files={**context.files, context.full_path(path): text})

    def _answers(self, node: Node, states: list[State]) -> tuple[list[State], list[State]]:
        """The ways on which it succeeds, and the others."""
        self.tested += 1
        ways: tuple[list[State], list[State]] = ([], [])
        for state in states:
            for each, holds in self._asked(node, state):
                each.status = each.status if each.jump or (each.status and not holds) else int(not holds)
                ways[not holds].append(each)
        self.tested -= 1
        return ways

    def _asked(self, node: Node, state: State) -> Answers:
        """Unlike `follow`, it does not join the ways of a test, which would lose what each takes to be true."""
        while node.kind in ("sequence", "link") and len(node.children) == 1 and not node.redirects:
            node = node.children[0]
        answers: Answers = []
        for each in [state] if state.jump else self._redirected(node, state):
            unknown = each.status is None and not each.jump
            answers += both_ways(each, self.expander) if unknown else [(each, each.status == 0 and not each.jump)]
        return answers

    def _sequence(self, node: Node, state: State) -> list[State]:
        states = [state]
        state.status = state.status if node.children else 0
        for child in node.children:
            states = self.follow(child, states)
        return states

    _link = _sequence

    def _chain(self, node: Node, state: State) -> list[State]:
        good, bad = self._answers(node.children[0], [state])
        for link in node.children[1:-1]:
            passed, failed = self._answers(link, good if link.text == "&&" else bad)
            good, bad = (passed, bad + failed) if link.text == "&&" else (good + passed, failed)
            good, bad = distinct(good, self.reading), distinct(bad, self.reading)
        last = node.children[-1]
        return self.follow(last, good) + bad if last.text == "&&" else good + self.follow(last, bad)

    def _not(self, node: Node, state: State) -> list[State]:
        good, bad = self._answers(node.children[0], [state])
        for each in good + bad:
            each.status = each.status if each.jump else int(not each.status)
        return good + bad

    def _apart(self, node: Node, state: State, **changes: str | None) -> list[State]:
        """In a subshell, from which only the status, the output and the files come back."""
        self.reading.spend(4 + len(state.variables) // 16)
        child = state.copy()
        child.output = changes.get("output", state.output)
        child.context = replace(child.context, stdin=changes.get("stdin", state.context.stdin))
        child.options -= {"e"} if "substituted" in changes else set()
        results = []
        for end in self.follow(node, [child]):
            results.append(each := state.copy())
            each.status, each.output, each.facts = end.status, end.output, end.facts
            each.context = replace(state.context, files=end.context.files)
        return results

    def _subshell(self, node: Node, state: State) -> list[State]:
        return self._apart(node.children[0], state)

    def _background(self, node: Node, state: State) -> list[State]:
        return [replace(each, status=0) for each in self._subshell(node, state)]

    def _pipeline(self, node: Node, state: State) -> list[State]:
        before, states = state.output, [replace(state, output=state.context.stdin)]
        for child in node.children:
            output = before if child is node.children[-1] else ""
            states = [end for each in states for end in self._apart(child, each, stdin=each.output, output=output)]
            states = distinct(states, self.reading)
        return [replace(each, status=None) if "pipefail" in each.options else each for each in states]

    def _output_of(self, node: Node, state: State) -> str:
        ends = self._apart(node, state, output="", substituted="")
        state.status = ends[0].status if len({end.status for end in ends}) == 1 else None
        # A way that fails with no output, as `cd X && pwd` may, gives no value to start a server with.
        outputs = {end.output or "" for end in ends if end.output or not end.status} or {""}
        return outputs.pop() if len(outputs) == 1 else self.reading.unknown("$(...)", node)

    def _if(self, node: Node, state: State) -> list[State]:
        done, waiting = list[State](), [state]
        for condition, body in zip(node.children[::2], node.children[1::2], strict=False):
            good, waiting = self._answers(condition, waiting)
            done += self.follow(body, good)
        return done + self.follow(node.children[-1] if len(node.children) % 2 else Node("sequence"), waiting)

    def _case(self, node: Node, state: State) -> list[State]:
        text = self.expander.text(node.words[0], state)
        done, waiting, entered = list[State](), [state], list[State]()
        for item in node.children:
            for word in item.words:
                answers = [a for s in waiting for a in matching(text, self.expander.pattern(word, s), s, self.expander)]
                entered += [each for each, holds in answers if holds]
                waiting = [each for each, holds in answers if not holds]
            done, entered = done + self.follow(item.children[0], entered), []
        return done + self.follow(Node("sequence"), waiting)

    def _round(self, body: Node, states: list[State], done: list[State]) -> list[State]:
        """Follows a loop's body once. The ways that leave the loop go to `done`, and the others are returned."""
        going: list[State] = []
        for each in self.follow(body, states):
            kind, levels = each.jump or ("continue", 1)
            each.jump = each.jump if kind in ("exit", "return") else (kind, levels - 1) if levels > 1 else None
            (going if (kind, levels) == ("continue", 1) else done).append(each)
        return going

    def _repeat(
        self, enter: Callable[[list[State], int], tuple[list[State], list[State]]], body: Node, state: State
    ) -> list[State]:
        """Until no way is left that has not been seen. `enter` gives the ways that go round, and those that stop."""
        done, going, seen, number, unknown = list[State](), [state], set[Hashable](), 0, 0
        while going:
            before = [each.copy() for each in going]
            seen.update(each.key() for each in going)
            self.reading.spend(sum(8 + len(each.variables) // 4 for each in going))
            inside, stopped = enter(going, number)
            left = [replace(each, status=each.status if each.jump else None if number else 0) for each in stopped]
            going = self._round(body, inside, left)
            done, number, unknown = done + left, number + 1, unknown + bool(left)
            if going and (number > _ROUNDS or unknown > _UNKNOWN_ROUNDS):
                going = widened(going + before, self.reading)
            going = [each for each in going if number < 2 or each.key() not in seen]
        return done

    def _while(self, node: Node, state: State) -> list[State]:
        def enter(states: list[State], number: int) -> tuple[list[State], list[State]]:
            good, bad = self._answers(node.children[0], states)
            return (good, bad) if node.kind == "while" else (bad, good)

        return self._repeat(enter, node.children[1], state)

    _until = _while

    def _count(self, node: Node, state: State) -> list[State]:
        def enter(states: list[State], number: int) -> tuple[list[State], list[State]]:
            answers: Answers = []
            for each in states:
                first, condition, step = (self.expander.text(node.words[0], each) + ";;").split(";")[:3]
                self.expander.number(step if number else first, each)
                answers += self._is_true(condition.strip() or "1", each)
            return [each for each, holds in answers if holds], [each for each, holds in answers if not holds]

        return self._repeat(enter, node.children[0], state)

    def _for(self, node: Node, state: State) -> list[State]:
        done, going, items = list[State](), [state], self.expander.fields(node.words, state, globs=True)
        state.status = 0
        for item in items:

            def enter(states: list[State], number: int = 0, item: str = item) -> tuple[list[State], list[State]]:
                stopped = [] if is_known(item) else [each.copy() for each in states]
                for each in states:
                    name = self.reading.written(first_unknown(item))
                    each.assign(node.text, self.reading.unknown(name, node) if name else item)
                return states, stopped

            if is_known(item):
                going = self._round(node.children[0], enter(going)[0], done)
            else:  # it may be any number of items
                going = [end for each in going for end in self._repeat(enter, node.children[0], each)]
                done += [each.copy() for each in going if len(items) > 1]
        return done + going

    def _is_true(self, text: str, state: State) -> Answers:
        value = self.expander.number(text, state)
        return both_ways(state, self.expander) if isinstance(value, str) else [(state, value != 0)]

    def _arithmetic(self, node: Node, state: State) -> list[State]:
        answers = self._is_true(self.expander.text(node.words[0], state), state)
        return [replace(each, status=int(not holds)) for each, holds in answers]

    def _test(self, node: Node, state: State, given: list[str] | None = None) -> list[State]:
        try:
            answers = Condition(node.words if given is None else given, self.expander, given is None).answers(state)
        except ValueError:  # a number was expected
            return [replace(state, status=2)]
        return [replace(each, status=int(not holds)) for each, holds in answers]

    def _function(self, node: Node, state: State) -> list[State]:
        self.reading.spend(len(state.context.functions) // 64)
        state.context = replace(state.context, functions={**state.context.functions, node.text: node.children[0]})
        return [replace(state, status=0)]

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
        ends = self._nested(self._parsed(text), replace(state, arguments=tuple(arguments) or before))
        return [_restored(replace(end, arguments=before) if arguments else end, hidden) for end in ends]

    def _evaluate(self, text: str, state: State) -> list[State]:
        if re.fullmatch(_HOOK, self.reading.written(text)):
            return [replace(state, status=None)]
        if text.strip() and first_unknown(text.strip()[0]):
            source = self.reading.written(text.strip()[0])
            state.doubt(f"the script gives {source} to `eval`, and that is not known here. Write its lines in.")
        return self._nested(self._parsed(text), state, returns=False)


def _restored(state: State, hidden: Mapping[str, Variable | None]) -> State:
    for name, old in hidden.items():
        if old is None:
            state.variables.pop(name, None)
        else:
            state.variables[name] = old
    return state
