"""Describes the public surface of the packages on the path. `python -m tests.release.surface` prints it."""

import dataclasses
import enum
import importlib
import inspect
import json
import subprocess
import sys

PACKAGES = ("dgprecompile", "symm_guard", "warmup")
COMMANDS = ("bake", "plan", "verify", "status", "doctor", "prune", "export", "import", "run")


def parameters(function):
    """Each as its name, its kind, and its default if it has one."""
    return [
        " ".join([p.name, p.kind.name.lower(), *([] if p.default is p.empty else [repr(p.default).split(" at 0x")[0]])])
        for p in inspect.signature(function).parameters.values()
    ]


def describe(value):
    if not inspect.isclass(value):
        return {"parameters": parameters(value)}
    if issubclass(value, enum.Enum):
        return {"members": {member.name: member.value for member in value}}
    if issubclass(value, Exception):
        bases = {base.__name__: True for base in value.__mro__}
        return {"bases": bases, "exit_status": getattr(value, "exit_status", None)}
    names = {*dir(value), *(f.name for f in (dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()))}
    members = {name: getattr(value, name, None) for name in sorted(names) if not name.startswith("_")}
    attributes = {name: describe(member) if inspect.isroutine(member) else {} for name, member in members.items()}
    return {"parameters": parameters(value), "attributes": attributes}


def options(package, command):
    """As --help lists them, with whether each takes a value."""
    text = subprocess.check_output([sys.executable, "-m", package, *command.split(), "--help"], text=True)
    usages = [line[2:].split("  ")[0].split() for line in text.splitlines() if line.startswith("  --")]
    return {word.rstrip(","): not words[-1].startswith("--") for words in usages for word in words if word[:2] == "--"}


def surface():
    modules = [importlib.import_module(package) for package in PACKAGES]
    names = {f"{m.__name__}.{name}": describe(getattr(m, name)) for m in modules for name in m.__all__}
    commands = {f"dgprecompile {command}".strip(): options("dgprecompile", command) for command in ("", *COMMANDS)}
    return {"names": names, "commands": {**commands, "symm_guard check": options("symm_guard", "check")}}


def outline(value):
    """The keys and types of a JSON value. A list stands for its first item, and entries' names for each other."""
    if isinstance(value, dict):
        return {"ENTRY" if "." in key else key: outline(item) for key, item in value.items()}
    if isinstance(value, list):
        return {"ITEM": outline(value[0])} if value else {}
    return "number" if type(value) in (int, float) else type(value).__name__


def broken(released, now, where=""):
    """Whatever a program written against `released` would find changed. Additions break nothing."""
    if where.endswith("/parameters"):
        added = [p for p in now if p not in released]
        positional = [p for p in released if "keyword_only" not in p]
        kept = set(released) <= set(now) and now[: len(positional)] == positional
        return [] if kept and all(len(p.split()) > 2 for p in added) else [where]
    if not isinstance(released, dict) or not isinstance(now, dict):
        return [] if released == now else [where]
    return [
        problem
        for key, value in released.items()
        for problem in (broken(value, now[key], f"{where}/{key}") if key in now else [f"{where}/{key}"])
    ]


if __name__ == "__main__":
    print(json.dumps(surface(), indent=1))
