"""Cuts a script into keywords, operators and simple commands, for the grammar. What does not fit is refused."""

import re

from dgprecompile.engines.shell import check_length, never_closed
from dgprecompile.engines.shell.context import Reading
from dgprecompile.engines.shell.grammar import COMMAND, Grammar, Node, Redirect, Token
from dgprecompile.engines.shell.words import WORD_ENDS, Part, Target, Word, WordReader, literal

DECLARATIONS = ("declare", "typeset", "local", "export", "readonly")

_END = r"(?![^ \t\n;&|()<>])"
_BLANK = re.compile(r"(?:[ \t]+|\\\n)?(?:#[^\n]*)?")
_KEYWORD = re.compile(
    rf"(?:if|then|elif|else|fi|while|until|for|do|done|case|in|esac|function|select|coproc|[{{}}!]){_END}"
    r"|;;?&?|&&|&(?!>)|\|[|&]?|\((?!\()|\)"
)
_TIME = re.compile(r"time(?:[ \t]+-p)?[ \t]+")
_REDIRECT = re.compile(r"[0-9]{0,3}(?:<<<|<<-?|>>|[<>]&|<>|>\||[<>](?!\())|&>>?")
_TARGET = re.compile(r"([A-Za-z_]\w*)(\[[^\n=]{1,200}\])?(\+?)=", re.ASCII)
_IN_TEST = re.compile(r"&&|\|\||[()<>]")


def parse(text: str, reading: Reading, pasted: bool = False) -> Node:
    """Parse a script. In `pasted` text, a line that starts with a flag continues the one before it."""
    check_length(len(text))
    reader = _Reader(text, reading)
    node = reader.script(pasted)
    if reader.at < len(text):
        raise reader.refusal()
    return node


class _Reader(WordReader):
    def __init__(self, text: str, reading: Reading) -> None:
        super().__init__(text, reading)
        self.documents: list[Redirect] = []  # those whose text starts on the next line

    def substitution(self, text: str | None = None) -> Node:
        if text is not None:
            return parse(text, self.reading)
        start, node = self.at - 1, self.script()
        if not self.takes(")"):
            raise never_closed(self.text, start)
        return node

    def script(self, pasted: bool = False) -> Node:
        """Parse commands up to the end, or to an unmatched `)`."""
        tokens: list[Token] = []
        opened: list[str] = []
        while self.skip() not in ("", *([] if opened else ")")):
            self.reading.spend(8)
            at, last = self.at, [token.text for token in tokens[-2:]]
            if self.text[at] == "\n":
                self.skip(lines=True)
                tokens.append(Token("\n", at, Node("")))
            elif last[-1:] in (["case"], ["function"]):
                tokens.append(Token(COMMAND, at, Node("simple", words=[self.word()])))
            elif found := _TIME.match(self.text, at):
                self.at = found.end()
            elif found := _KEYWORD.match(self.text, at):
                self.at, keyword = found.end(), found[0]
                if keyword in ("(", "case"):
                    opened.append(keyword)
                elif (*opened[-1:], keyword) in (("(", ")"), ("case", "esac")):
                    opened.pop()
                elif keyword == "do" and last == ["for", COMMAND]:  # bash needs no `;` there, and the grammar does
                    tokens.append(Token(";", at, Node("")))
                tokens.append(Token(keyword, at, Node("")))
                while keyword in ("}", ")", "fi", "done", "esac") and self.redirect(tokens[-1].node):
                    pass
            elif pasted and self.text[at] == "-" and last == [COMMAND, "\n"]:
                tokens.pop()
                tokens[-1].node.words += self.command().words
            else:
                tokens.append(Token(COMMAND, at, self.command()))
        self.reading.spend(16)
        return Grammar(tokens, self.reading, self.refusal).tree()

    def skip(self, lines: bool = False) -> str:
        """Passes over blanks and comments. Returns the next character."""
        while True:
            while (found := _BLANK.match(self.text, self.at)) and found[0]:
                self.at = found.end()
            if not (lines and self.takes("\n")):
                return self.text[self.at : self.at + 1]
            for document in self.documents:
                self.read_document(document)
            self.documents = []

    def read_document(self, document: Redirect) -> None:
        mark, lines = "".join(part.text for part in document.word), []
        while self.at < len(self.text):
            end = self.text.find("\n", self.at) + 1 or len(self.text)
            line, self.at = self.text[self.at : end], end
            line = line.lstrip("\t") if document.operator.endswith("-") else line
            if line.removesuffix("\n") == mark:
                break
            lines.append(line)
        if literal(document.word) is None:
            document.word = (Part("text", "".join(lines), True),)
        else:
            document.word = _Reader("".join(lines), self.reading).parts("", True, "$`\\")

    def redirect(self, node: Node) -> bool:
        self.skip()
        if not (found := _REDIRECT.match(self.text, self.at)):
            return False
        self.at = found.end()
        self.skip()
        node.redirects.append(Redirect(found[0], self.word()))
        self.documents += node.redirects[-1:] if found[0].lstrip("0123456789") in ("<<", "<<-") else ()
        return True

    def word(self) -> Word:
        if self.takes("<(") or self.takes(">("):
            return (Part("command", "file", True, self.substitution()),)
        if not (word := self.parts(WORD_ENDS)):
            raise self.refusal()
        return word

    def command(self) -> Node:
        node, assigning, declaring = Node("simple"), True, False
        if self.takes("(("):
            node = Node("arithmetic", words=[self.arithmetic()])
        elif self.text[self.at : self.at + 3] in ("[[ ", "[[\t", "[[\n"):
            node = self.test()
        while True:
            if self.redirect(node):
                continue
            if node.kind != "simple" or self.skip() in "\n;&|()":
                return node
            if (assigning or declaring) and (found := _TARGET.match(self.text, self.at)):
                self.at = found.end()
                target = Target(bool(found[2]), bool(found[3]), self.items() if self.takes("(") else None)
                node.words.append((Part("assignment", found[1], inner=target), *self.parts(WORD_ENDS)))
                self.reading.assigned.add(found[1])
            else:
                node.words.append(self.word())
                declaring, assigning = declaring or (assigning and literal(node.words[-1]) in DECLARATIONS), False

    def items(self) -> tuple[Word, ...]:
        words = []
        while self.skip(lines=True) != ")":
            words.append(self.word())
        self.at += 1
        return tuple(words)

    def test(self) -> Node:
        self.at += 2
        words: list[Word] = []
        self.skip(lines=True)
        while not self.takes("]]"):
            if words and literal(words[-1]) == "=~":
                words.append(self.parts(" \t\n"))
            elif found := _IN_TEST.match(self.text, self.at):
                self.at = found.end()
                words.append((Part("text", found[0]),))
            else:
                words.append(self.word())
            self.skip(lines=True)
        return Node("test", words=words)
