"""Builds a script's tree of commands with tree-sitter's grammar of bash.

That grammar is made for editors, and misreads some words: it splits `$A/$B/c` in two, and runs a comment in backticks
on to the end of the line. So it is given the keywords and operators, with one plain word for each simple command.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import tree_sitter
import tree_sitter_bash

from dgprecompile.core.errors import InputError
from dgprecompile.engines.shell.context import Reading
from dgprecompile.engines.shell.words import Parameter, Part, Word, literal

COMMAND = "w"

_CHUNK = 256
_ALL_ARGUMENTS: Word = (Part("parameter", "@", True, Parameter()),)


@dataclass(eq=False, slots=True)
class Redirect:
    operator: str
    word: Word  # a file's name, or a here-document's text


@dataclass(eq=False, slots=True)
class Node:
    kind: str
    children: list["Node"] = field(default_factory=list)
    words: list[Word] = field(default_factory=list)
    text: str = ""  # a name, or the operator that comes before it
    redirects: list[Redirect] = field(default_factory=list)


@dataclass(slots=True)
class Token:
    text: str  # a keyword, an operator, or COMMAND
    at: int
    node: Node  # the command, or the redirections that follow a keyword


@cache
def _language() -> tree_sitter.Language:
    return tree_sitter.Language(tree_sitter_bash.language())


class Grammar:
    def __init__(self, tokens: list[Token], reading: Reading, refusal: Callable[[int], InputError]) -> None:
        self.reading, self.refusal, self.size = reading, refusal, 0
        self.tokens: dict[int, Token] = {}
        for token in tokens:
            self.tokens[self.size] = token
            self.size += len(token.text) + 1

    def tree(self) -> Node:
        data = " ".join(token.text for token in self.tokens.values()).encode() + b"\n"
        deadline = time.thread_time() + self.reading.parser_seconds

        def read(at: int, point: object) -> bytes:
            """Feed the parser, and end the text at the deadline: recovering from errors can take it quadratic time."""
            return data[at : at + _CHUNK] if time.thread_time() < deadline else b""

        root = tree_sitter.Parser(_language()).parse(read).root_node
        self.reading.parser_seconds = deadline - time.thread_time()
        if self.reading.parser_seconds <= 0:
            raise InputError("the script's syntax is too tangled to be read. Give the server's own command.")
        if root.has_error:
            while wrong := next((child for child in root.children if child.has_error), None):
                root = wrong
            raise self.refused(root)
        return self.sequence(root.children)

    def refused(self, found: Any) -> InputError:
        places = (token.at for start, token in reversed(self.tokens.items()) if start <= found.start_byte)
        return self.refusal(next(places, 0))

    def simple(self, found: Any) -> Node:
        """The node of a simple command. Refuses a misplaced keyword, which the grammar takes for a word."""
        token = self.tokens.get(found.start_byte)
        if token is None or found.text != COMMAND.encode():
            raise self.refused(found)
        return token.node

    def word(self, found: Any) -> Word:
        node = self.simple(found)
        if node.kind != "simple" or len(node.words) != 1 or node.redirects:
            raise self.refused(found)
        return node.words[0]

    def sequence(self, children: list[Any]) -> Node:
        nodes: list[Node] = []
        for child in children:
            if child.is_named:
                nodes.append(self.statement(child))
            elif child.type == "&":
                nodes[-1] = Node("background", [nodes[-1]])
            elif child.type in (";;", ";&", ";;&"):
                raise self.refused(child)
        return Node("sequence", nodes)

    def statement(self, found: Any) -> Node:
        kind, children = found.type, found.children
        if kind == "command":
            return self.simple(found)
        if kind == "list":
            return self.chain(found)
        if kind == "negated_command":
            return Node("not", [self.statement(children[1])])
        if kind == "pipeline":
            first, *rest = self.sequence(children).children
            # In bash a `!` is for the whole pipeline.
            pipeline = Node("pipeline", [first.children[0] if first.kind == "not" else first, *rest])
            return Node("not", [pipeline]) if first.kind == "not" else pipeline
        if kind == "function_definition":
            name = literal(self.word(found.child_by_field_name("name"))) or ""
            return Node("function", [self.statement(children[-1])], text=name)
        if kind == "subshell":
            node = Node("subshell", [self.sequence(children)])
        elif kind == "compound_statement":
            node = self.sequence(children)
        elif kind == "if_statement":
            node = Node("if", self.branches(children))
        elif kind == "while_statement":
            node = Node(children[0].type, [self.sequence(children[:-1]), self.sequence(children[-1].children)])
        elif kind == "for_statement":
            node = self.loop(children)
        elif kind == "case_statement":
            items = [self.item(child) for child in children if child.type == "case_item"]
            node = Node("case", items, [self.word(children[1])])
        else:
            raise self.refused(found)
        last = children[-1].children[-1] if children[-1].type == "do_group" else children[-1]
        return replace(node, redirects=self.tokens[last.start_byte].node.redirects)

    def chain(self, found: Any) -> Node:
        links = []
        while found.type == "list":
            found, operator, right = found.children
            links.append(Node("link", [self.statement(right)], text=operator.type))
        return Node("chain", [self.statement(found), *reversed(links)])

    def branches(self, children: list[Any]) -> list[Node]:
        """Each condition with its body, and last the body of any `else`."""
        parts: list[list[Any]] = []
        for child in children:
            for each in child.children if child.type in ("elif_clause", "else_clause") else [child]:
                parts += [[]] if each.type in ("if", "then", "elif", "else") else []
                parts[-1].append(each)
        return list(map(self.sequence, parts))

    def loop(self, children: list[Any]) -> Node:
        head, body = self.simple(children[1]), [self.sequence(children[-1].children)]
        if head.kind == "arithmetic":
            return Node("count", body, head.words)
        if not head.words or (head.words[1:] and literal(head.words[1]) != "in"):
            raise self.refused(children[1])
        return Node("for", body, head.words[2:] if head.words[1:] else [_ALL_ARGUMENTS], literal(head.words[0]) or "")

    def item(self, found: Any) -> Node:
        children = found.children
        end = next(at for at, child in enumerate(children) if child.type == ")")
        if self.tokens[children[end].start_byte].node.redirects:
            raise self.refused(found)
        body = self.sequence(children[end : -1 if children[-1].type == ";;" else None])
        return Node("item", [body], [self.word(child) for child in children[:end] if child.is_named])
