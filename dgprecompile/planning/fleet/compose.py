"""Finds the services in a Docker Compose file."""

import os
import re
import shlex
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from dgprecompile.core.errors import InputError
from dgprecompile.core.text_files import MAX_DEPTH, count_values, read_bytes, yaml_documents
from dgprecompile.core.yaml_values import Tagged
from dgprecompile.engines.shell import MAX_CHARACTERS
from dgprecompile.planning.fleet.compose_variables import interpolated, read_env_file
from dgprecompile.planning.fleet.containers import Container, holds_credentials, placeholder, with_container
from dgprecompile.planning.fleet.entry import Budget, Entry, Table, is_on, list_at, located, table_at, text_at, text_of

_REMEDY = "Set the variable that gives it here, or in the .env beside the file."
_KEYS = ("image", "entrypoint", "command", "environment", "env_file", "volumes", "gpus", "runtime", "devices", "deploy")
_COST = 20  # of reading a service, in values


def is_compose(document: Any) -> bool:
    return isinstance(document, dict) and "kind" not in document and bool({"services", "include"} & document.keys())


def services_in(document: Table, path: Path, engine: str | None) -> Iterator[Entry]:
    with located(path, "its top level"):
        if document.get("include"):
            raise InputError("`include` is not read here. Give what `docker compose config` prints.")
        project = _Project(path, document)
        names = dict.fromkeys(name for file in project.files for name in project.services(file))
        prefix = f"{project.text(document['name'], 'name')}/" if document.get("name") else ""
    for name in names:
        with located(path, str(name)):
            entry = project.read(Entry(path, str(name), f"{prefix}{name}"), name, engine)
        yield entry


def _merged(base: Table, own: Table) -> Table:
    service = dict(base)
    for key, value in own.items():
        if isinstance(value, Tagged):
            service[key] = value.value if value.tag == "!override" else None
        elif key == "environment":
            service[key] = (base.get(key) or {}) | value
        elif key in ("env_file", "volumes"):
            service[key] = (base.get(key) or []) + value
        elif key == "deploy":
            service[key] = [base.get(key), value]
        else:
            service[key] = value
    return service


class _Project:
    def __init__(self, path: Path, document: Table) -> None:
        self.budget, self.documents = Budget(), {path: document}
        dot_env = path.parent / ".env"
        self.variables = read_env_file(dot_env, os.environ, self.budget) if os.path.isfile(dot_env) else {}
        self.variables |= os.environ
        # `docker compose up` adds this file unasked.
        stems = ("compose", "docker-compose") if path.stem in ("compose", "docker-compose") else ()
        overrides = (path.with_name(f"{stem}.override{suffix}") for stem in stems for suffix in (".yml", ".yaml"))
        self.files = [path, *list(filter(os.path.isfile, overrides))[:1]]

    def services(self, path: Path) -> Table:
        if path not in self.documents:
            data = read_bytes(path, "a Compose file", may_be_empty=True)
            self.documents[path] = next(iter(yaml_documents(data, str(path), typed=False)), {})
            self.budget.spend(count_values(self.documents[path]) or 0)
        return table_at(self.documents[path], "services")

    def text(self, value: Any, key: str) -> str:
        return interpolated(text_of(value, key), self.variables, self.budget)

    def service(self, path: Path, name: Any, depth: int = 0) -> Table:
        """A service, with its variables filled in and the service that it extends merged in."""
        self.budget.spend(_COST)
        if depth > MAX_DEPTH or name not in self.services(path):
            raise InputError(
                f"`extends` goes round in a circle, or names a service that {path.name} lacks. Correct it."
            )
        written = table_at(self.services(path), name)
        self.budget.spend(count_values(written) or 0)
        own = {key: self.value(key, written[key], path.parent) for key in _KEYS if written.get(key) is not None}
        if not (extends := written.get("extends")):
            return own
        extends = extends if isinstance(extends, dict) else {"service": extends}
        file = path.parent / self.text(extends["file"], "file") if extends.get("file") else path
        base = self.service(file, self.text(extends.get("service"), "service"), depth + 1)
        return _merged(_merged({}, base), own)

    def value(self, key: str, value: Any, folder: Path) -> Any:
        if isinstance(value, Tagged):
            return Tagged(value.tag, self.value(key, value.value, folder) if value.tag == "!override" else None)
        if key in ("entrypoint", "command"):
            return [self.text(word, key) for word in value] if isinstance(value, list) else self.words(value, key)
        if key == "environment" and isinstance(value, dict):
            kept = {str(name): item for name, item in value.items()}
            return {name: self.setting(name, item) for name, item in kept.items()}
        if key == "environment":
            parts = (self.text(item, key).partition("=") for item in list_at({key: value}, key))
            return {name: text if equals else self.setting(name, None) for name, equals, text in parts}
        if key == "env_file":
            items = [each if isinstance(each, dict) else {"path": each} for each in _listed(value)]
            return [each | {"path": folder / self.text(each.get("path"), key)} for each in items]
        if key == "volumes":
            return [self.mount(each, folder) for each in list_at({key: value}, key)]
        return self.text(value, key) if key == "image" else value

    def setting(self, name: str, value: Any) -> str | None:
        """The value of an `environment` item. A name alone passes on the variable of the shell that deploys."""
        if isinstance(value, Tagged):
            return self.setting(name, value.value) if value.tag == "!override" else None
        return self.variables.get(name, placeholder(name)) if value is None else self.text(value, "environment")

    def words(self, value: Any, key: str) -> list[str]:
        """Split a string as Compose does: by a shell's rules, with no shell."""
        if len(text := self.text(value, key)) > MAX_CHARACTERS:
            raise InputError(f"`{key}` is over the limit of {MAX_CHARACTERS} characters. Check that it is one.")
        self.budget.spend(len(text) // 4)  # shlex is slow
        try:
            return shlex.split(text)
        except ValueError:
            raise InputError(f"a quote in `{key}` is never closed, or it ends in a backslash. Correct it.") from None

    def mount(self, volume: Any, folder: Path) -> tuple[str, Path | None]:
        if isinstance(volume, dict):
            source, target = (self.text(volume.get(key), key) for key in ("source", "target"))
        else:
            source, target, *_ = [*self.text(volume, "volumes").split(":"), ""]
        return target.rstrip("/"), folder / os.path.expanduser(source) if source.startswith((".", "/", "~")) else None

    def read(self, entry: Entry, name: Any, engine: str | None) -> Entry:
        service: Table = {}
        for file in self.files:
            service = _merged(service, self.service(file, name)) if name in self.services(file) else service
        own = {name: value for name, value in (service.get("environment") or {}).items() if value is not None}
        env: dict[str, str] = {}
        for file in service.get("env_file") or ():
            path: Path = file["path"]
            if os.path.exists(path):
                self.budget.spend(len(env) + len(own) + len(self.variables))
                env |= read_env_file(path, env | own | self.variables, self.budget, text_at(file, "format") == "raw")
            elif ("required" not in file or is_on(file, "required")) and not holds_credentials(path.name):
                sentence = f"its env_file {path} is not here, and its variables may change kernels. Copy it here."
                entry = replace(entry, unknown=(*entry.unknown, sentence))
        env |= own
        mounts = {target: source for target, source in service.get("volumes") or () if target}
        entry_point, args = service.get("entrypoint"), [_on_host(word, mounts) for word in service.get("command") or ()]
        entry_point = entry_point and [_on_host(word, mounts) for word in entry_point]
        devices = str([service.get(key) for key in ("runtime", "devices", "deploy")])
        wants_gpu = bool(service.get("gpus") or re.search(r"nvidia|'gpu'", devices))
        container = Container(service.get("image") or "", entry_point, args, env, wants_gpu, _REMEDY, {})
        return with_container(entry, container, engine)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _on_host(word: str, mounts: dict[str, Path | None]) -> str:
    """Turn the path of a mounted model, config or script into its path on this machine."""
    found = re.fullmatch(r"(--[\w-]+=)?(/\S{1,1024})", word)
    for target in (Path(found[2]), *Path(found[2]).parents) if found and mounts else ():
        if found and str(target) in mounts:
            source = mounts[str(target)]
            here = source and source / Path(found[2]).relative_to(target)
            return f"{found[1] or ''}{os.path.abspath(here)}" if here and os.path.exists(here) else word
    return word
