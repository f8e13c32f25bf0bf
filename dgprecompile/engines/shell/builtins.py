"""The commands that change a shell's variables, and the few programs whose output a script commonly builds on."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from dgprecompile.engines.shell.context import is_known
from dgprecompile.engines.shell.expansion import Expander
from dgprecompile.engines.shell.state import State, Variable, first_unknown
from dgprecompile.engines.shell.words import Word

GIVE_THE_COMMAND = "Give the server's own command."

_LONG_OPTIONS = {"allexport": "a", "errexit": "e"}
_CHANGING_THE_LANGUAGE = ("expand_aliases", "nocasematch", "lastpipe", "localvar_inherit")


def value_of(word: Word, state: State, expander: Expander) -> str | tuple[str, ...]:
    """The value that an assignment gives its variable."""
    name, (indexed, appends, items) = word[0].text, word[0].inner
    old, marks = state.find(name) or Variable(None)
    listed = () if old is None or not appends else (old,) if isinstance(old, str) else old
    expander.reading.fits(sum(map(len, listed)) + len(listed))
    if indexed or any(item[0].text.startswith("[") and not item[0].quoted for item in items or ()):
        state.variables[name] = Variable(None, marks + "?" * ("?" not in marks))  # an array may then have gaps
    if items is not None:
        return (*listed, *expander.fields(items, state, globs=True))
    return "".join(listed[:1]) + expander.text(word[1:], state, assigned=True)


def declare(command: str, words: Sequence[Word], state: State, expander: Expander) -> None:
    added, removed = {"export": "x", "readonly": "r"}.get(command, ""), ""
    named: list[tuple[str, str | tuple[str, ...] | None]] = []
    for word in words:
        if word[0].kind == "assignment":
            named.append((word[0].text, value_of((word[0], *expander.unbraced(word[1:])), state, expander)))
            continue
        for text in expander.fields([word], state):
            name, equals, value = text.partition("=")
            if re.fullmatch(r"[-+][a-zA-Z-]+", text):
                added, removed = (added + text[1:], removed) if text[0] == "-" else (added, removed + text[1:])
            elif name.isidentifier() or "f" in added:
                named.append((name, value if equals else None))
            elif not is_known(name) or name.endswith(("+", "]")):
                source = expander.reading.written(first_unknown(name)) or "a word in quotes"
                state.doubt(f"the script takes variables from {source}, which is not known here. Write them out.")
    if command == "export" and "n" in added:
        added, removed = "", "x"
    if "n" in added:
        state.doubt(f"the script has a reference to a variable (`{command} -n`), which is not followed. Avoid it.")
    if set(added) & set("fFp"):
        state.options |= {f"export {name}" for name, _ in named if "x" in added}
        return
    is_local = state.frames and command not in ("export", "readonly") and "g" not in added
    for name, given in named if state.frames or command != "local" else ():
        old = state.find(name)
        if is_local and name not in state.frames[-1] and not (old and "r" in old.marks):
            hidden = old and old._replace(marks=old.marks.replace("t", ""))
            state.frames = (*state.frames[:-1], {**state.frames[-1], name: hidden})
            state.variables[name] = Variable(None, "x" if old and "x" in old.marks else "")
        elif "g" in added and any(name in frame for frame in state.frames):
            state.doubt(f"the script sets the global {name} behind a local one, which is not followed. Rename one.")
        if given is not None:
            state.assign(name, given)
        elif state.is_set_elsewhere(name):
            state.assign(name, expander.reading.unknown(f"${name}"))
        now, marks = state.find(name) or Variable(None)
        marks += "".join(mark for mark in added if mark in "xr") + "?" * bool(set(added) & set("Ailun"))
        now = (now,) if "a" in added and isinstance(now, str) else () if "a" in added and now is None else now
        state.variables[name] = Variable(now, "".join(sorted(set(marks) - {"t", *removed})))


def change(name: str, given: list[str], state: State, expander: Expander) -> bool:
    """Carries out a builtin that only changes the state. False if it is none."""
    unknown, operands = expander.reading.unknown, [word for word in given if not word.startswith("-")]
    status: int | None = 0
    if name in (":", "true", "false", "trap", "alias", "wait", "ulimit", "umask"):
        status = 1 if name == "false" else None if name == "wait" else 0
    elif name == "unset":
        _unset(operands, "-f" in given, state, expander)
    elif name == "set":
        _set(given, state)
    elif name == "shift":
        count = expander.number(given[0], state) if given else 1
        if state.arguments is None or isinstance(count, str):
            state.arguments, status = None, None
        elif not (status := int(not 0 <= count <= len(state.arguments))):
            state.arguments = state.arguments[count:]
    elif name in ("cd", "pushd", "popd"):
        path = operands[0] if operands and name != "popd" else unknown("$OLDPWD", 0)
        folders = tuple(dict.fromkeys(os.path.normpath(os.path.join(each, path)) for each in state.context.folders))
        state.context, status = replace(state.context, folders=folders, moved=True), None
    elif name == "getopts" and state.arguments == () and len(given) == 2:
        state.assign("OPTIND", "1")
        status = 1
    elif name in ("read", "mapfile", "readarray", "getopts") or (name == "printf" and given[:1] == ["-v"]):
        implied = {"read": ["REPLY"], "getopts": ["OPTARG", "OPTIND"], "printf": []}.get(name, ["MAPFILE"])
        for each in filter(str.isidentifier, [*(given[1:2] if name in ("printf", "getopts") else operands), *implied]):
            state.variables[each] = Variable(None, (state.find(each) or Variable(None)).marks)
            state.assign(each, unknown(f"${each}", name))
        status = None
    elif name == "let":
        values = [expander.number(each, state) for each in given] or [0]
        status = None if isinstance(values[-1], str) else int(values[-1] == 0)
    elif name == "shopt":
        for option in set(given) & set(_CHANGING_THE_LANGUAGE) if "-s" in given else ():
            state.doubt(f"the script turns on {option}, which is not followed. {GIVE_THE_COMMAND}")
    else:
        return False
    state.status = status
    return True


def _unset(names: list[str], functions: bool, state: State, expander: Expander) -> None:
    for name in names:
        old = state.find(name := name if name.isidentifier() else name.partition("[")[0] + "[")
        if functions or (old is None and name in state.context.functions):
            kept = {other: body for other, body in state.context.functions.items() if other != name}
            state.context = replace(state.context, functions=kept)
        elif not is_known(name) or any(name in frame for frame in state.frames[:-1]):
            state.doubt(f"the script unsets {expander.reading.written(name)}, which is not followed. Avoid that.")
        elif name.endswith("["):
            state.variables[name[:-1]] = Variable(None, "?")
        elif not (old and "r" in old.marks):
            still = state.frames and (hidden := state.frames[-1].get(name)) and "x" in hidden.marks
            state.variables[name] = Variable(None, "x" if still else "")


def _set(given: list[str], state: State) -> None:
    rest = list(given)
    while rest and re.fullmatch(r"[-+][a-zA-Z]+", rest[0]):
        word = rest.pop(0)
        letters = set(word[1:]) | {_LONG_OPTIONS.get(name := rest.pop(0), name) if "o" in word and rest else "o"}
        state.options = state.options | letters if word[0] == "-" else state.options - letters
    if rest:
        state.arguments = tuple(rest[rest[0] in ("--", "-") :])


def overwritten(name: str, given: list[str]) -> list[str]:
    """The files that a program changes, for those that commonly prepare a config or a script."""
    if name in ("curl", "wget"):
        return [path for option, path in pairwise(given) if re.fullmatch(r"-\w*[oO]|--output(-document)?", option)]
    in_place = name in ("sed", "yq", "perl") and any(re.match(r"-[a-zA-Z]*i|--in-?place", word) for word in given)
    return given[-1:] if in_place or name in ("cp", "mv", "ln", "install") else []


def output(name: str, given: list[str], state: State) -> str | None:
    """What a program prints, if that is known."""
    context = state.context
    if name == "echo":
        options = ""
        while given and re.fullmatch(r"-[neE]+", given[0]):
            options, given = options + given[0], given[1:]
        text = " ".join(given) + "\n" * ("n" not in options)
        return None if "e" in options and "\\" in text else text
    if name in ("cat", "tee") and (name == "tee" or not given):
        return context.stdin
    if name == "cat" and len(given) == 1:
        return context.read(given[0]) if context.full_path(given[0]) in context.files or given[0][:1] != "/" else None
    if name == "pwd":
        return context.folders[0] + "\n"
    path = given[-1] if given and set(given[:-1]) <= {"--", "-f"} and is_known(given[-1]) else ""
    if name in ("dirname", "basename") and path.strip("/") and path[0] != "-":
        head, tail = os.path.split(path.rstrip("/"))
        return (tail if name == "basename" else head or ".") + "\n"
    if name in ("realpath", "readlink") and path and (name == "realpath" or "-f" in given) and context.find(path):
        return os.path.realpath(str(context.find(path))) + "\n"
    return None
