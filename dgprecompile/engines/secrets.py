"""Shows a server's command with only the parts that are known to hold no secret."""

import os
import re
from collections.abc import Collection, Sequence

from dgprecompile.core.secrets import HIDDEN, hide, is_secret, is_secret_variable
from dgprecompile.engines import ENGINES

_WORD = r"serve|run-batch|bench|run|exec|env|python[0-9.]*|(ba)?sh|[\w./-]+\.(py|sh)|(sglang|vllm|dynamo|trl)(\.\w+)*"
_FLAG = r"-[a-z]{1,3}|--[a-z][a-z_.-]{0,60}(2[a-z_.-]{1,40})?"
_PLAIN_VALUE = r"[0-9.]{1,5}|(?i:true|false)"


def hide_in_command(words: Sequence[str], models: Collection[str | None] = ()) -> list[str]:
    """Mask all of a command but programs, names, small numbers, `models` and the values that a plan goes by.

    The text of a script is masked too.
    """
    read = {name for engine in ENGINES.values() for flag in engine.flags.table().values() for name in flag.spellings}
    real = {name for engine in ENGINES.values() for name in engine.flags.real()}
    shown: list[str] = []
    flag = ""
    for word in words:
        name, equals, value = word.partition("=")
        if name in real | read or (re.fullmatch(_FLAG, name) and not is_secret(flag)):
            flag, kept = name, _is_harmless(name, value, read)
            shown.append(hide(word) if kept or not equals else f"{name}={HIDDEN}")
            flag = "" if equals and not is_secret(name) else flag
        elif equals and re.fullmatch(r"[A-Z_][A-Z0-9_]*", name) and not is_secret(flag):
            kept = bool(re.fullmatch(_PLAIN_VALUE, value)) and not is_secret_variable(name)
            shown.append(word if kept else f"{name}={HIDDEN}")
        else:
            is_program = all("=" in each for each in shown) and re.fullmatch(r"[\w./+-]+", word)
            known = is_program or word in models or re.fullmatch(_WORD, word) or os.path.exists(word)
            shown.append(hide(word) if _is_harmless(flag, word, read) or (known and not is_secret(flag)) else HIDDEN)
            flag = flag if is_secret(flag) else ""
    return shown


def _is_harmless(flag: str, value: str, read: Collection[str]) -> bool:
    return flag.replace("_", "-") in read or (not is_secret(flag) and re.fullmatch(_PLAIN_VALUE, value) is not None)
