"""Evaluates `test`, `[` and `[[`. Where the answer is not known, both branches are followed."""

import operator
import re
from collections.abc import Callable, Sequence

from dgprecompile.engines.shell.context import UNKNOWN, is_known
from dgprecompile.engines.shell.expansion import Expander
from dgprecompile.engines.shell.state import Fact, State, Variable
from dgprecompile.engines.shell.words import Part, Word, literal

Answers = list[tuple[State, bool]]
Question = Callable[[State], Answers]

_ORDER = {"-eq": operator.eq, "-lt": operator.lt, "-gt": operator.gt}
_OPPOSITE = {"-ne": "-eq", "-ge": "-lt", "-le": "-gt", "!=": "="}
_BINARY = ("=", "==", "=~", "<", ">", "-nt", "-ot", "-ef", *_ORDER, *_OPPOSITE)


def both_ways(state: State, expander: Expander, fact: Fact | None = None) -> Answers:
    """Fork the state for a test of unknown result. Each remembers its `fact`, so that two tests of one rank agree."""
    if fact and not expander.reading.changing.isdisjoint("".join(fact)):
        fact = None
    if fact and (verdict := state.verdict(fact)) is not None:
        return [(state, verdict)]
    expander.reading.spend(4 + (len(state.variables) + len(state.facts)) // 16)
    answers = [(state, True), (state.copy(), False)]
    for each, holds in answers if fact else ():
        each.facts.update({fact: holds} if fact else {})
    return answers


def matching(text: str, pattern: str, state: State, expander: Expander) -> Answers:
    if pattern == "*" or is_known(text + pattern):
        return [(state, pattern == "*" or expander.matches(text, pattern))]
    if re.search(r"[*?[]", pattern):
        return both_ways(state, expander, ("matches", text, pattern))
    return _equal(text, pattern, state, expander)


def _equal(left: str, right: str, state: State, expander: Expander) -> Answers:
    if is_known(left + right) or (not right and UNKNOWN.sub("", left)):
        return [(state, left == right)]
    return both_ways(state, expander, ("=", left, right))


def _negated(question: Question) -> Question:
    return lambda state: [(each, not holds) for each, holds in question(state)]


def _either(first: Question, second: Question, settled_by: bool) -> Question:
    return lambda state: [
        answer for each, holds in first(state) for answer in ([(each, holds)] if holds == settled_by else second(each))
    ]


class Condition:
    """Evaluates a condition: of `[[` if it is given words, and of `test` if it is given their values."""

    def __init__(self, words: Sequence[Word] | Sequence[str], expander: Expander, extended: bool) -> None:
        self.expander, self.extended = expander, extended
        self.words = [(Part("text", word, True),) if isinstance(word, str) else word for word in words]
        self.symbols = [word if isinstance(word, str) else literal(word) for word in words]
        self.at = 0

    def answers(self, state: State) -> Answers:
        try:
            question = self.joined(True)
        except IndexError:
            self.at = -1
        if self.at == len(self.words):
            return question(state)
        # Bash fails a test that it cannot read, but this reader may be the one that falls short.
        malformed = not self.extended and len(self.words) < 3 and is_known("".join(map(str, self.symbols)))
        return [(state, False)] if malformed else both_ways(state, self.expander)

    def takes(self, symbol: str) -> bool:
        found = self.symbols[self.at : self.at + 1] == [symbol]
        self.at += found
        return found

    def joined(self, by_or: bool) -> Question:
        symbol = (("-a", "-o"), ("&&", "||"))[self.extended][by_or]
        question = self.joined(False) if by_or else self.single()
        while self.takes(symbol):
            question = _either(question, self.joined(False) if by_or else self.single(), by_or)
        return question

    def single(self) -> Question:
        first, ahead = self.words[self.at], self.symbols[self.at : self.at + 3]
        if len(ahead) == 3 and ahead[1] in _BINARY:
            self.at += 3
            symbol, last = str(ahead[1]), self.words[self.at - 1]
            if symbol in _OPPOSITE:
                return _negated(lambda state: self.binary(first, _OPPOSITE[symbol], last, state))
            return lambda state: self.binary(first, symbol, last, state)
        if ahead[1:] and self.takes("!"):
            return _negated(self.single())
        if ahead[1:] and self.takes("("):
            question = self.joined(True)
            if not self.takes(")"):
                raise IndexError
            return question
        unary = bool(ahead[1:] and re.fullmatch(r"-[a-zA-Z]", ahead[0] or ""))
        self.at += 1 + unary
        word = self.words[self.at - 1]
        return lambda state: self.unary(str(ahead[0]) if unary else "-n", self.expander.text(word, state), state)

    def unary(self, symbol: str, text: str, state: State) -> Answers:
        if symbol in ("-z", "-n"):
            return [(each, empty == (symbol == "-z")) for each, empty in _equal(text, "", state, self.expander)]
        if symbol == "-v" and text.isidentifier() and isinstance((state.find(text) or [()])[0], str):
            return [(state, True)]
        # Whether any other file exists is for the node to say.
        is_ours = not text.startswith("/") or text in state.context.files
        if symbol in ("-e", "-f", "-r") and is_ours and state.context.read(text, 0) is not None:
            return [(state, True)]
        return both_ways(state, self.expander)

    def binary(self, first: Word, symbol: str, last: Word, state: State) -> Answers:
        expander = self.expander
        left = expander.text(first, state)
        if symbol in ("=", "==") and self.extended:
            return matching(left, expander.pattern(last, state), state, expander)
        right = expander.text(last, state)
        if symbol in ("=", "=="):
            return _equal(left, right, state, expander)
        if symbol in _ORDER:
            if self.extended:
                left, right = str(expander.number(left, state)), str(expander.number(right, state))
            if not is_known(left + right):
                return both_ways(state, expander, ("=" if symbol == "-eq" else symbol, left, right))
            if all(re.fullmatch(r"\s*[-+]?[0-9]{1,18}\s*", text) for text in (left, right)):
                return [(state, _ORDER[symbol](int(left), int(right)))]
            raise ValueError
        if symbol == "=~":  # a user's regular expression could take any time, so it is not tried
            state.variables["BASH_REMATCH"] = Variable(expander.reading.unknown("$BASH_REMATCH", 0))
        return both_ways(state, expander)
