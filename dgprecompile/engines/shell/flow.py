"""Follows lists, branches and loops along every execution path of a script."""

from collections.abc import Callable, Hashable
from dataclasses import replace

from dgprecompile.engines.shell.conditions import Answers, Condition, both_ways, matching
from dgprecompile.engines.shell.context import Reading, is_known
from dgprecompile.engines.shell.expansion import Expander
from dgprecompile.engines.shell.grammar import Node
from dgprecompile.engines.shell.state import State, distinct, first_unknown, widened
from dgprecompile.engines.shell.words import literal

_ROUNDS, _UNKNOWN_ROUNDS = 300, 2  # of a loop, after which what it changes is taken as unknown


class Flow:
    """Walks a script's tree, with a method for each kind of node. `Shell` adds the one for simple commands."""

    def __init__(self, reading: Reading, name: str) -> None:
        self.reading, self.expander = reading, Expander(reading, name, self._output_of)
        self.tested = 0  # above 0, a failure does not end the script under `set -e`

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
        self.expander.seeks_default = _tests_for_emptiness(node)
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
        """Follow a condition. Returns the states in which it succeeds, and those in which it fails."""
        self.tested += 1
        ways: tuple[list[State], list[State]] = ([], [])
        for state in states:
            for each, holds in self._asked(node, state):
                each.status = each.status if each.jump or (each.status and not holds) else int(not holds)
                ways[not holds].append(each)
        self.tested -= 1
        return ways

    def _asked(self, node: Node, state: State) -> Answers:
        """Each result of a condition, with its state. Unlike `follow` it merges none, which would lose their facts."""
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
        """Follow a node in a subshell, from which only the status, the output and the files come back."""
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
        # A branch that fails with no output, as `cd X && pwd` may, gives no value to start a server with.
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
        """Follow a loop's body once. The states that leave the loop go to `done`, and the others are returned."""
        going: list[State] = []
        for each in self.follow(body, states):
            kind, levels = each.jump or ("continue", 1)
            each.jump = each.jump if kind in ("exit", "return") else (kind, levels - 1) if levels > 1 else None
            (going if (kind, levels) == ("continue", 1) else done).append(each)
        return going

    def _repeat(
        self, enter: Callable[[list[State], int], tuple[list[State], list[State]]], body: Node, state: State
    ) -> list[State]:
        """Follow a loop until it gives no new state. `enter` returns the states that go round, and those that stop."""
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


def _tests_for_emptiness(node: Node) -> bool:
    is_test = node.kind == "test" or (node.kind == "simple" and literal([*node.words[:1], ()][0]) in ("[", "test"))
    return is_test and any(literal(word) in ("-z", "-n") for word in node.words)
