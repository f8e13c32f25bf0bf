"""Keeps keys, tokens and passwords out of whatever is printed or stored."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from dgprecompile.core.errors import DgprecompileError

HIDDEN = "***"

_NAME = r"(?:key|keys|key[-_]b|key[-_]id|token|secret|password|passwd|credentials?|signature|sig)"
# Engines take any prefix that only one flag has.
_FLAG = rf"--(?:(?:[\w.-]{{0,80}}[-_.])?{_NAME}|(?:admin[-_])?api[-_](?:ke?)?|hf[-_]t\w{{0,3}}|ssl[-_]keyfile[-_]p\w*)"
_WORD = r"""(?:'[^']*'?|"(?:[^"\\]|\\.)*"?|\\.|[^\s'"\\;&|])+"""
_GAP = r"(?:\s|\\\n)+"
_IN_URL = r"(\w:/{1,2}[^\s/:@]{0,256}:)[^\s]{1,1024}(?=@)"
_TOKEN_IN_URL = r"(\w:/{1,2})[\w.%~-]{20,1024}(?=@)"
_IN_QUERY = rf"([?&][\w-]{{0,40}}{_NAME}=)[^\s&'\"]+"
_IN_JSON = rf"""("(?:[\w-]{{0,80}}[-_])?{_NAME}"\s*:\s*)"(?:[^"\\]|\\.)*\""""
_IN_SCRIPT = rf"((?<![\w-]){_FLAG}(?:=|{_GAP})){_WORD}(?:{_GAP}(?!-|\\\n){_WORD})*"
_IN_MESSAGE = rf"""((?<![\w-]){_FLAG}(?:=|\s+))(?!is |has ).+?(?= -|['"][;:,. ]|$)"""
_IN_VARIABLE = rf"(\b(?:\w{{0,80}}_)?{_NAME}=)"


def is_secret(flag: str) -> bool:
    return re.fullmatch(_FLAG, flag, re.IGNORECASE) is not None


def hide(text: str) -> str:
    """For names and values that are shown: URLs lose their passwords, and JSON its keys."""
    for pattern in (_IN_URL, _TOKEN_IN_URL, _IN_QUERY) if ":/" in text else ():
        text = re.sub(pattern, rf"\1{HIDDEN}", text, flags=re.IGNORECASE)
    return re.sub(_IN_JSON, rf'\1"{HIDDEN}"', text, flags=re.IGNORECASE) if '"' in text else text


def hide_in_command(words: Sequence[str]) -> list[str]:
    """A word may be a whole script."""
    shown: list[str] = []
    hiding = False
    for word in words:
        name, equals, _ = word.partition("=")
        if hiding and not (word.startswith("--") or (word.startswith("-") and shown[-1] == HIDDEN)):
            shown.append(HIDDEN)
            continue
        hiding = is_secret(word)
        if equals and (is_secret(name) or re.fullmatch(_IN_VARIABLE, name + equals, re.IGNORECASE)):
            word = f"{name}={HIDDEN}"
        # A script may hand any of its variables to a secret flag.
        variable = r"((?<![\w-])\w+=)" if re.search(rf"{_FLAG}[=\s\\\"]+\$", word) else _IN_VARIABLE
        for pattern in (_IN_SCRIPT, variable + _WORD):
            word = re.sub(pattern, rf"\1{HIDDEN}", word, flags=re.IGNORECASE | re.DOTALL)
        shown.append(hide(word))
    return shown


@contextmanager
def hidden_in_errors() -> Iterator[None]:
    """Messages quote what they were given, which may be a URL with a password, or flags that were not split."""
    try:
        yield
    except DgprecompileError as error:
        error.args = (hide(re.sub(_IN_MESSAGE, rf"\1{HIDDEN}", str(error))),)
        raise
