"""Evaluates common shell arithmetic with Python's parser: + - * / %, comparisons, && and ||."""

import ast
import operator
import re
from collections.abc import Callable

_MOST_CHARACTERS = 400
_PLAIN = r"(?:[A-Za-z_]\w*\b|(?:0|[1-9][0-9]*)\b|[-+*/%<>=!&|()\s])+"
_STEP = re.compile(r"(\w+)\s*(\+\+|--)|(\+\+|--)\s*(\w+)", re.ASCII)
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)\s*([-+*/%]?)=(?!=)(.*)", re.ASCII | re.DOTALL)


def _quotient(left: int, right: int) -> int:
    return abs(left) // abs(right) * (1 if (left < 0) == (right < 0) else -1)


_BINARY: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: _quotient,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Mod: lambda left, right: left - right * _quotient(left, right),
}
# `!` is read as `~`, which binds as tightly.
_UNARY: dict[type, Callable[[int], int]] = {ast.USub: operator.neg, ast.UAdd: operator.pos, ast.Invert: operator.not_}


def calculate(text: str, get: Callable[[str], int], put: Callable[[str, str], None]) -> int:
    """Evaluate an expression, or raise ValueError if it is not supported. An assignment must be the whole of it."""
    if found := _STEP.fullmatch(text := text.strip() or "0"):
        name, step = found[1] or found[4], 1 if "+" in text else -1
        put(name, str((old := _value_of(name, get)) + step))
        return old if found[1] else old + step
    if found := _ASSIGNMENT.fullmatch(text):
        put(found[1], str(value := _value_of(f"{found[1]}{found[2]}({found[3]})" if found[2] else found[3], get)))
        return value
    return _value_of(text, get)


def _value_of(text: str, get: Callable[[str], int]) -> int:
    if len(text) > _MOST_CHARACTERS or not re.fullmatch(_PLAIN, text, re.ASCII) or re.search(r"\+\+|--|\w\s+\w", text):
        raise ValueError
    source = re.sub(r"!(?!=)", "~", " ".join(text.split())).replace("&&", " and ").replace("||", " or ")
    try:
        return _evaluated(ast.parse(source.strip(), mode="eval").body, get)
    except (SyntaxError, KeyError, ZeroDivisionError, MemoryError):  # the last is the parser's, for deep nesting
        raise ValueError from None


def _evaluated(node: ast.expr, get: Callable[[str], int]) -> int:
    match node:
        case ast.Constant(int(value)) if type(value) is int:
            pass
        case ast.Name(name):
            value = get(name)
        case ast.UnaryOp(sign, operand):
            value = _UNARY[type(sign)](_evaluated(operand, get))
        case ast.BinOp(left, symbol, right) | ast.Compare(left, [symbol], [right]):
            value = _BINARY[type(symbol)](_evaluated(left, get), _evaluated(right, get))
        case ast.BoolOp(joint, operands):
            value = (all if isinstance(joint, ast.And) else any)(_evaluated(each, get) for each in operands)
        case _:
            raise ValueError
    if abs(value) >> 63:  # bash would wrap around
        raise ValueError
    return int(value)
