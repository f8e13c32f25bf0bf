"""Finds the containers in Kubernetes YAML, whatever kind of object holds them."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from dgprecompile.core import gpus
from dgprecompile.core.errors import InputError
from dgprecompile.core.text_files import yaml_documents
from dgprecompile.engines import ENGINES
from dgprecompile.engines.command import read_command
from dgprecompile.engines.shell import MAX_CHARACTERS

_GPU_LABEL = "nvidia.com/gpu.product"
_READ_HERE = ("DG_", "DJ_", *(f"{name.upper()}_" for name in ENGINES), "SGL_")


class Container(NamedTuple):
    name: str
    options: dict[str, Any]  # as a table of a deployments file has them
    doubts: list[str]
    skipped: str = ""  # why


def is_manifest(text: str) -> bool:
    return re.search(r"""^[ \t{-]{0,80}["']?(apiVersion|containers)["']?[ \t]*:""", text, re.MULTILINE) is not None


def containers_in(text: str, origin: str, engine: str | None) -> Iterator[Container]:
    if re.search(r"^[ \t]*\{\{", text, re.MULTILINE) and re.search(r"\{\{-? *(if|end|range|include|toYaml|\.)", text):
        raise InputError(f"{origin} is a Helm template; expected plain YAML. Give what `helm template` prints.")
    for number, document in enumerate(yaml_documents(text, origin), 1):
        for name, container, pod, shared in _walk(document, f"document {number}", []):
            try:
                yield _read(name, container, pod, shared, engine)
            except InputError as error:
                raise InputError(f"{origin}, {name}: {error}") from None


def _walk(node: Any, owner: str, shared: list[Any]) -> Iterator[tuple[str, Any, dict[str, Any], list[Any]]]:
    """Dynamo's objects have a `mainContainer`, and `envs` for all that is below them."""
    if isinstance(node, list):
        for item in node:
            yield from _walk(item, owner, shared)
    if not isinstance(node, dict):
        return
    if "kind" in node and isinstance(node.get("metadata"), dict):
        owner = f"{node['kind']}/{node['metadata'].get('name', '')}"
    if isinstance(node.get("envs"), list):
        shared = shared + node["envs"]
    for key, value in node.items():
        if key in ("containers", "initContainers") and isinstance(value, list):
            for number, container in enumerate(value, 1):
                name = container.get("name", number) if isinstance(container, dict) else number
                yield f"{owner}/{name}", container, node, shared
        elif key == "mainContainer":
            yield owner, value, node, shared
        else:
            named = isinstance(value, dict) and "extraPodSpec" in value
            yield from _walk(value, f"{owner}/{key}" if named else owner, shared)


def _text(value: Any, key: str) -> str:
    if isinstance(value, dict | list):
        raise InputError(f"an item of `{key}` is a {type(value).__name__}; expected text. Put it in quotes.")
    return str(value).lower() if isinstance(value, bool) else "" if value is None else str(value)


def _expanded(text: str, env: dict[str, str]) -> str:
    """Kubernetes fills in `$(NAME)`, and reads `$$` as `$`."""
    room = MAX_CHARACTERS

    def value(found: re.Match[str]) -> str:
        nonlocal room
        result = env.get(found[1], found[0]) if found[1] else "$"
        if (room := room - len(result)) < 0:
            raise InputError(f"its variables expand past the limit of {MAX_CHARACTERS} characters. Check `env`.")
        return result

    return re.sub(r"\$\$|\$\(([\w.-]+)\)", value, text)


def _list(container: dict[str, Any], key: str) -> list[Any]:
    value = container.get(key) or []
    if not isinstance(value, list):
        raise InputError(f"`{key}` is not a list; Kubernetes expects one. Start each item with a hyphen.")
    return value


def _read(name: str, container: Any, pod: dict[str, Any], shared: list[Any], engine: str | None) -> Container:
    if not isinstance(container, dict):
        return Container(name, {}, [], "it is not a mapping")
    env: dict[str, str] = {}
    doubts = ["the variables of `envFrom` are not known. Write them under `env`."] if container.get("envFrom") else []
    for variable in shared + _list(container, "env"):
        if not isinstance(variable, dict) or not isinstance(variable.get("name"), str):
            raise InputError("an item of `env` has no name; expected `name` and `value`.")
        if "valueFrom" not in variable:
            env[variable["name"]] = _expanded(_text(variable.get("value"), "env"), env)
        elif variable["name"].startswith(_READ_HERE):
            doubts.append(f"the value of {variable['name']} is not in the manifest. Write it under `value`.")
    command, args = ([_expanded(_text(v, key), env) for v in _list(container, key)] for key in ("command", "args"))
    if not command and not args:
        return Container(name, {}, [], "it has no command or args, so only its image knows what it runs")
    words = command + args
    if not command and not read_command(args, None, env).engine:
        entry = (known.image_command(str(container.get("image"))) for known in ENGINES.values())
        words = [*next(filter(None, entry), []), *args]
    if not read_command(words, engine, env).engine:
        return Container(name, {}, [], f"its command starts no {' or '.join(e.title for e in ENGINES.values())} server")
    options: dict[str, Any] = {"command": words, "env": env}
    if isinstance(pod.get("nodeSelector"), dict) and (label := pod["nodeSelector"].get(_GPU_LABEL)):
        try:
            options["gpu"] = [gpus.parse(str(label))]
        except InputError:
            doubts.append(f"its nodeSelector asks for the GPU {label}, which is unknown here. Give --gpu in its place.")
    return Container(name, options, doubts)
