"""A shell's state along one execution path of a script."""

import os
import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

from dgprecompile.engines.shell.context import UNKNOWN, Context, Reading, is_known

T = TypeVar("T")

# These tell one node or task from another, so this process's own values say nothing.
OF_THE_NODE = re.compile(
    r"(\w+_)?(RANK|HOSTNAME)|SLURMD_\w+|SLURM_(PROCID|NODEID|LOCALID|ARRAY_TASK_ID)|\w+_(WORKER|COMPLETION|POD)_INDEX"
)
# A scheduler or bash itself sets these, so a default for one is not what the server gets.
_SET_ELSEWHERE = re.compile(
    r"(SLURM|LWS|PET|OMPI|PMIX?|PBS|BASH)_\w+|WORLD_SIZE|S?RANDOM|SECONDS|LINENO|E?UID|PPID|OSTYPE|FUNCNAME|PIPESTATUS|_"
)
_MOST_WAYS = 64


class Variable(NamedTuple):
    value: str | tuple[str, ...] | None
    marks: str = ""  # x exported, r read-only, t set for one command, ? of a kind that is not followed


Fact = tuple[str, str, str]  # an operator, and what it compares


@dataclass(slots=True)
class State:
    """A shell's state. `exported` gives its variables as a program gets them; those of `context` go stale."""

    context: Context
    variables: dict[str, Variable]
    arguments: tuple[str, ...] | None  # None where they are not known
    frames: tuple[Mapping[str, Variable | None], ...] = ()  # what the locals of each running function hide
    options: frozenset[str] = frozenset()
    status: int | None = 0
    jump: tuple[str, int] | None = None  # exit, return, break or continue, and out of how many loops
    output: str | None = None  # None unless something reads it
    facts: dict[Fact, bool] = field(default_factory=dict)  # what this path takes unknown values to be

    def copy(self) -> "State":
        return replace(self, variables=dict(self.variables), facts=dict(self.facts))

    def find(self, name: str) -> Variable | None:
        if name not in self.variables and name in os.environ and not OF_THE_NODE.fullmatch(name):
            return Variable(os.environ[name], "x")
        return self.variables.get(name)

    def is_set_elsewhere(self, name: str) -> bool:
        return self.find(name) is None and bool(OF_THE_NODE.fullmatch(name) or _SET_ELSEWHERE.fullmatch(name))

    def assign(self, name: str, value: str | tuple[str, ...]) -> None:
        old = self.find(name) or Variable(None)
        if "r" in old.marks:
            self.doubt(f"the script sets {name}, which is read-only. Correct that.")
        elif isinstance(old.value, tuple) and isinstance(value, str):
            self.variables[name] = Variable((value, *old.value[1:]), old.marks)
        else:
            self.variables[name] = Variable(value, old.marks + "x" * ("a" in self.options and "x" not in old.marks))

    def exported(self) -> Context:
        changes: dict[str, str | None] = {}
        for name, (value, marks) in self.variables.items():
            if value is None:  # a local with no value yet lets the one that it hides through
                hidden = next((frame[name] for frame in reversed(self.frames) if name in frame), None)
                value, marks = hidden if hidden and "x" in marks else (None, "")
            if "x" in marks and isinstance(value, str):
                changes[name] = f"${name}" if "?" in marks else value
            elif name in os.environ or name in self.context.variables:
                changes[name] = None
        functions = {name: body for name, body in self.context.functions.items() if f"export {name}" in self.options}
        deciding = "".join(first_unknown(*fact) for fact in self.facts)
        return replace(
            self.context, variables=changes, functions=functions, depends_on=self.context.depends_on + deciding
        )

    def doubt(self, doubt: str) -> None:
        if doubt not in self.context.doubts:
            self.context = self.context.doubting(doubt)

    def say(self, text: str) -> None:
        if self.output is not None:
            self.output += text

    def verdict(self, fact: Fact) -> bool | None:
        operator, left, right = fact
        if operator == "=" and is_known(right):
            for (other, same, value), holds in self.facts.items():
                if holds and (other, same) == (operator, left) and is_known(value):
                    return value == right
        return self.facts.get(fact)

    def _shape(self) -> Hashable:
        context = self.context
        return (self.jump, self.options, context.folders, frozenset(context.functions.items()), context.stdin)

    def key(self) -> Hashable:
        frames = tuple(frozenset(frame.items()) for frame in self.frames)
        values = (frozenset(self.variables.items()), frozenset(self.context.files.items()), self.arguments, frames)
        return (self._shape(), values, self.output)


def distinct(states: list[State], reading: Reading) -> list[State]:
    """Merge equal states. If too many are left they are merged too, and what they differ in becomes unknown."""
    if len(states) < 2:
        return states
    groups: dict[Hashable, list[State]] = {}
    for state in states:
        reading.spend(2 + (len(state.variables) + len(state.context.functions)) // 8)
        groups.setdefault(state.key(), []).append(state)
    kept = [_joined(group) for group in groups.values()]
    return widened(kept, reading) if len(kept) > _MOST_WAYS else kept


def _joined(states: Sequence[State]) -> State:
    first = states[0]
    for other in states[1:]:
        first.facts = {fact: holds for fact, holds in first.facts.items() if other.facts.get(fact) == holds}
        first.status = first.status if first.status == other.status else None
        for doubt in other.context.doubts:
            first.doubt(doubt)
    return first


def widened(states: Iterable[State], reading: Reading) -> list[State]:
    groups: dict[Hashable, list[State]] = {}
    for state in states:
        groups.setdefault((state._shape(), tuple(map(frozenset, state.frames))), []).append(state)

    def unknown(name: str) -> str:
        reading.changing.add(character := reading.unknown(f"${name}", "differs"))
        return character

    def common(name: str, found: Iterable[Variable | None]) -> Any:
        values = set(found)
        marks = "".join(sorted({mark for each in values if each for mark in each.marks}))
        return values.pop() if len(values) == 1 else Variable(unknown(name), marks)

    def either(values: Iterable[T], otherwise: T) -> T:
        return different.pop() if len(different := set(values)) == 1 else otherwise

    for group in groups.values():
        first, names = group[0], sorted({name for state in group for name in state.variables})
        reading.spend(len(group) * (1 + len(names)) // 2)
        paths = sorted({path for state in group for path in state.context.files})
        files = {p: either((s.context.files.get(p, "") for s in group), unknown("(...)")) for p in paths}
        first.variables = {name: common(name, (state.find(name) for state in group)) for name in names}
        first.frames = tuple(
            {name: common(name, (state.frames[level][name] for state in group)) for name in frame}
            for level, frame in enumerate(first.frames)
        )
        first.arguments = either((state.arguments for state in group), None)
        first.output = either((state.output for state in group), unknown("(...)"))
        first.context = replace(first.context, files=files)
    return [_joined(group) for group in groups.values()]


def first_unknown(*texts: str) -> str:
    """The first placeholder for an unknown value in the texts, or an empty string."""
    return next((found[0] for text in texts if not text.isascii() and (found := UNKNOWN.search(text))), "")
