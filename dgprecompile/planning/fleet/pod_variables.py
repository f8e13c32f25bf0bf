"""Gives a container its variables as the kubelet does, from the ConfigMaps and Secrets of the same input."""

import base64
import os
import re
from collections.abc import Mapping

from dgprecompile.core.errors import InputError
from dgprecompile.engines.shell import MAX_CHARACTERS
from dgprecompile.planning.fleet.containers import holds_credentials, is_credential, may_be_read, placeholder
from dgprecompile.planning.fleet.entry import Budget, Table, is_on, table_at, tables_at, text_at, text_of
from dgprecompile.planning.fleet.objects import Object, Objects, Pod

_SOURCES = {"configMap": "ConfigMap", "secret": "Secret"}


def expanded(text: str, env: Mapping[str, str], budget: Budget) -> str:
    """Expand a container's variables in `text`.

    Kubernetes fills in `$(NAME)`, reads `$$` as `$`, and leaves all else up to the next `)` as it is.
    """
    room = MAX_CHARACTERS

    def value(found: re.Match[str]) -> str:
        nonlocal room
        name = found[1]
        result = "$" if found[0] == "$$" else env.get(name, found[0])
        budget.spend(1, len(result))
        if (room := room - len(result)) < 0:
            raise InputError(f"its variables expand past the limit of {MAX_CHARACTERS} characters. Check `env`.")
        # The braces keep the letters after it out of its name.
        return f"${{{result[1:]}}}" if name is not None and result == placeholder(name) else result

    budget.spend(1, len(text))
    closed = text.rfind(")") + 1  # with no `)` to come, each `$(` would be searched to the end
    return re.sub(r"\$\$|\$\(([^)]*)\)", value, text[:closed]) + text[closed:].replace("$$", "$")


def _keys(source: Object) -> list[str]:
    return [str(key) for field in ("data", "stringData") for key in table_at(source.body, field)]


def _value(source: Object, key: str, variable: str) -> str | None:
    """A key's value in a ConfigMap or Secret. A credential becomes a placeholder, so that no message can show it."""
    plain, data = table_at(source.body, "stringData"), table_at(source.body, "data")
    if key not in plain and key not in data:
        return None
    if source.kind == "Secret" and (is_credential(variable) or "sops" in source.body):
        return placeholder(variable)
    if source.kind != "Secret" or key in plain:
        return text_of(plain.get(key, data.get(key)), "data")
    try:
        return base64.b64decode(re.sub(r"[\r\n]", "", text_at(data, key)), validate=True).decode()
    except ValueError:
        return placeholder(variable)


def variables_of(container: Table, pod: Pod, owner: Object, objects: Objects) -> tuple[dict[str, str], list[str]]:
    """A container's variables, and a message for each whole ConfigMap or Secret that is missing."""
    env, unknown = dict(pod.defaults or {}), []
    for item in tables_at(container, "envFrom"):
        objects.budget.spend(1)
        prefix = text_at(item, "prefix")
        for field, kind in _SOURCES.items():
            if not (name := text_at(table_at(item, f"{field}Ref"), "name")):
                continue
            if source := objects.find(kind, name, owner):
                given = {prefix + key: _value(source, key, prefix + key) or "" for key in _keys(source)}
                objects.budget.spend(len(given), sum(map(len, given.values())) + len(given) * len(prefix))
                env |= given
            elif not (kind == "Secret" and holds_credentials(name)) and _is_used(prefix, container, objects.budget):
                unknown.append(
                    f"the {kind} {name} is not in the input, and its variables may change kernels. "
                    "Give its manifest with another --deployments."
                )
    injected = pod.injected or {}
    env |= injected
    for item in tables_at(container, "env"):
        if not (name := text_at(item, "name")):
            raise InputError("an item of `env` has no name; expected `name` and `value`.")
        value: str | None = expanded(text_at(item, "value"), env, objects.budget)
        if not value and item.get("valueFrom"):
            value = _referred(table_at(item, "valueFrom"), name, owner, objects)
            objects.budget.spend(0, len(value or ""))
        if value is not None and name not in injected:
            env[name] = value
    return env, unknown


def _is_used(prefix: str, container: Table, budget: Budget) -> bool:
    if may_be_read(prefix):
        return True
    text = str([container.get(key) for key in ("command", "args", "env")])
    budget.spend(0, len(text))
    return prefix in text


def _referred(reference: Table, variable: str, owner: Object, objects: Objects) -> str | None:
    """The value of a `valueFrom`. None if it is optional, and its source is here and lacks it."""
    for field, kind in _SOURCES.items():
        selector = table_at(reference, f"{field}KeyRef")
        if selector and (source := objects.find(kind, text_at(selector, "name"), owner)):
            value = _value(source, text_at(selector, "key"), variable)
            if value is not None or is_on(selector, "optional"):
                return value
    return placeholder(variable)


def mounted_files(container: Table, pod: Table, owner: Object, objects: Objects) -> dict[str, str]:
    """The text of each file that a ConfigMap of the input provides, by its path in the container."""
    volumes = {text_at(volume, "name"): volume for volume in tables_at(pod, "volumes")}
    objects.budget.spend(len(volumes))
    files = {}
    for mount in tables_at(container, "volumeMounts"):
        at, part = text_at(mount, "mountPath"), text_at(mount, "subPath").strip("/")
        volume = volumes.get(text_at(mount, "name"), {})
        for each in (volume, *tables_at(table_at(volume, "projected"), "sources")):
            for path, text in _files_of(table_at(each, "configMap"), owner, objects).items():
                if not part or f"{path}/".startswith(f"{part}/"):
                    objects.budget.spend(1, len(at) + len(path) + len(text))
                    files[os.path.normpath(f"/{at.strip('/')}/{path[len(part) :]}")] = text
    return files


def _files_of(reference: Table, owner: Object, objects: Objects) -> dict[str, str]:
    source = objects.find("ConfigMap", text_at(reference, "name"), owner) if reference else None
    data = table_at(source.body, "data") if source else {}
    keys = {text_at(item, "path"): text_at(item, "key") for item in tables_at(reference, "items")}
    objects.budget.spend(1 + len(data) + len(keys))
    return {str(path): text_at(data, key) for path, key in (keys or {key: key for key in data}).items() if key in data}
