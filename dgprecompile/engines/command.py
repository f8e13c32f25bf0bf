"""Finds the engine, its flags and its variables in a server's command."""

import os
import re
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from dgprecompile.core.errors import InputError
from dgprecompile.engines import ENGINES
from dgprecompile.engines.shell import ASSIGNMENT, split_flags, split_script

Changes = Mapping[str, str | None]  # to the environment; None removes a variable

# Other projects' modules that hand their flags to an engine.
_LAUNCHERS = {"dynamo.sglang": "sglang", "dynamo.vllm": "vllm", "sglang_router.launch_server": "sglang"}
# Routers, clients and other engines' workers, some of which take a model too.
_NO_SERVERS = r"(dynamo|sglang_router)\.|.*(bench_serving|check_env|collect_env|_lb)$"
_SHELLS = ("sh", "bash", "dash", "ash", "ksh", "zsh")
_OPENERS, _CLOSERS = ("if", "case", "for", "while", "until"), ("fi", "esac", "done")
_MAX_SHELLS = 8


@dataclass(frozen=True)
class ServerCommand:
    engine: str | None = None
    flags: list[str] = field(default_factory=list, repr=False)  # none for a program that is not a server we know
    variables: Changes = field(default_factory=dict, repr=False)
    indirect: bool = False  # it is inside a script, or behind another project's launcher
    doubts: tuple[str, ...] = ()
    others: tuple["ServerCommand", ...] = ()  # the further servers that the same command starts


def is_command(words: Sequence[str]) -> bool:
    """Rather than a server's flags, which may start with the model."""
    if not words or words[0].lstrip().startswith("-"):
        return False
    if len(words) == 1:
        return len(words[0].split()) > 1 and not os.path.exists(words[0])
    return re.match(r"[\w/.]|-[a-z]*[cm]$", words[1]) is not None or read_command(words).engine is not None


def read_command(command: str | Sequence[str], engine: str | None = None, env: Changes | None = None) -> ServerCommand:
    """Whatever comes first (python, numactl, ...) is passed over. `env` is what the command starts with.

    A launcher of the user's own is read as a server if it has a model flag that only one engine has, or if it has
    `--model` and `engine` is given.
    """
    variables = dict(env or {})
    words = [command] if isinstance(command, str) else [str(word) for word in command]
    if isinstance(command, str) or (len(words) == 1 and is_command(words)):
        found = list(_in_script(words[0], engine, variables, 0))
    else:
        found = list(_in_words(words, engine, variables, 0))
    servers = [server for server in found if server.engine]
    if not servers:
        return found[-1] if found else ServerCommand(variables=variables)
    return replace(servers[0], others=tuple(servers[1:]))


def _in_script(text: str, engine: str | None, inherited: Changes, depth: int) -> Iterator[ServerCommand]:
    """At depth 0 the text was pasted, and no shell will read it."""
    exported, local = dict(inherited), dict[str, str | None]()
    doubts: list[str] = []
    found: list[ServerCommand] = []
    branches, export_all, last = 0, False, list[str]()
    for words in split_script(text, ChainMap(local, exported, dict(os.environ))):
        if words[0].startswith("-") and found and found[-1].engine:
            if depth:
                doubts.append(
                    "a line of the script starts with a flag, which the shell does not give to the server. "
                    "End the line before it with a backslash."
                )
            else:
                last += words
                found[-1:] = _in_words(last, engine, exported, depth)
            continue
        branches += (words[0] in _OPENERS) - (words[0] in _CLOSERS)
        while words and words[0] in ("then", "else", "do", "{"):
            words = words[1:]
        export_all |= words[:1] == ["set"] and any(re.fullmatch(r"-\w*a\w*", word) for word in words)
        if words[:1] == ["unset"]:
            for name in words[1:]:
                local[name], exported[name] = "", None
        elif words[:1] == ["export"] or all(map(ASSIGNMENT.match, words)):
            for name, equals, value in (word.partition("=") for word in words[words[:1] == ["export"] :]):
                if equals and branches > 0 and local.get(name, value) != value:
                    doubts.append(
                        f"the script sets {name} under a condition, and its last value is taken. "
                        "Give the server's own command, once for each case."
                    )
                if equals:
                    local[name] = value
                if name in local and (export_all or words[0] == "export" or name in exported or name in os.environ):
                    exported[name] = local[name]
        elif words[0] not in ("echo", "printf"):
            last = words
            found += _in_words(words, engine, exported, depth)
    for server in found:
        yield replace(server, doubts=(*server.doubts, *doubts), indirect=server.indirect or depth > 0)


def _in_words(words: list[str], engine: str | None, inherited: Changes, depth: int) -> Iterator[ServerCommand]:
    variables, setting = dict(inherited), True
    for index, word in enumerate(words):
        name, before = os.path.basename(word), words[index - 1] if index else ""
        if setting and (assignment := ASSIGNMENT.match(word)):
            variables[assignment[1]] = assignment[2]
        elif setting and (before in ("-u", "--unset") or word.startswith("--unset=")):
            variables[word.removeprefix("--unset=")] = None
        elif setting and word in ("-i", "--ignore-environment"):
            variables = dict.fromkeys([*os.environ, *variables])
        elif name in _SHELLS and (script := _script_of(words[index + 1 :])) is not None:
            if depth >= _MAX_SHELLS:
                raise InputError(f"the command nests more than {_MAX_SHELLS} shells. Give the server's own command.")
            yield from _in_script(script, engine, variables, depth + 1)
            return
        elif server := _server_at(words, index):
            yield replace(server, variables=variables)
            return
        else:
            setting = name == "env" or (setting and word in ("-u", "--unset", "--"))
    names = [word.partition("=")[0].partition(" ")[0] for word in words]
    telltale = next((name for name, known in ENGINES.items() if known.model_flag in names), None)
    if telltale or (engine and "--model" in names):
        first = next(index for index, name in enumerate(names) if name.startswith("--"))
        yield ServerCommand(engine or telltale, words[first:], variables)
    else:
        yield ServerCommand(variables=variables)


def _script_of(arguments: list[str]) -> str | None:
    """The text that a shell is given with -c, -lc and the like, with its own arguments put in."""
    for index, word in enumerate(arguments):
        if re.fullmatch(r"-[a-zA-Z]*c[a-zA-Z]*", word):
            rest = arguments[index + 1 + word.endswith("o") :]
            script, *given = rest[rest[:1] == ["--"] :] or [""]
            quoted = " ".join("'" + value.replace("'", "'\\''") + "'" for value in given[1:])
            return quoted.join(re.split(r'"\$@"|\$@', script, maxsplit=1)) if given else script
        if not word.startswith(("-", "+")) and not (index and arguments[index - 1].endswith("o")):
            break
    return None


def _server_at(words: list[str], index: int) -> ServerCommand | None:
    word = words[index]
    name = os.path.basename(word).removesuffix(".entrypoints.cli.main")
    module = word if index and words[index - 1] == "-m" else word[2:] if word.startswith("-m") else ""
    package = module.partition(".")[0]
    if module not in _LAUNCHERS and re.match(_NO_SERVERS, module):
        return ServerCommand()
    if not (name in ENGINES or module in _LAUNCHERS or ("." in module and package in ENGINES)):
        return None
    rest = words[index + 1 :]
    if rest and rest[0].startswith("serve "):
        rest[:1] = split_flags(rest[0])
    if module in _LAUNCHERS:
        return ServerCommand(_LAUNCHERS[module], rest, indirect=True)
    if rest[:1] == ["serve"]:
        return ServerCommand(name if name in ENGINES else package, rest[1:])
    return None if name in ENGINES else ServerCommand(package, rest)
