"""Tells the kinds of deployments file apart, and lists the entries of several."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from dgprecompile.core.errors import InputError
from dgprecompile.core.text_files import MAX_VALUES, count_values, decode, read_bytes, too_large, yaml_documents
from dgprecompile.planning.fleet.compose import is_compose, services_in
from dgprecompile.planning.fleet.containers import engine_of, server_in
from dgprecompile.planning.fleet.entry import Entry, located
from dgprecompile.planning.fleet.kubernetes import entries_of
from dgprecompile.planning.fleet.objects import Object, Objects, objects_in
from dgprecompile.planning.fleet.tables import tables_in

_EXPECTED = "a TOML file of deployments, Kubernetes or Compose YAML, or a shell script"
_KINDS = {
    ".toml": "toml",
    **dict.fromkeys([".yaml", ".yml", ".json"], "yaml"),
    **dict.fromkeys([".sh", ".bash", ".sbatch", ".slurm"], "script"),
}
_MANIFEST = rb"""(?m)(^[ \t{-]{0,80}["']?|")(apiVersion|containers|services)["']?[ \t]{0,80}:"""
_TEMPLATE = rb"\{\{-? {0,8}(if|end|range|with|include|toYaml|template|\.|\$|/\*)"
_SPACE = re.compile(r"\s*")


def entries_in(paths: Iterable[Path], engine: str | None) -> list[Entry]:
    """The entries of all the files, in order. A Kubernetes object may refer to those of any of them."""
    found: list[Entry | Object] = []
    for path in paths:
        data = read_bytes(path, _EXPECTED)
        kind = _KINDS.get(path.suffix.lower()) or _kind_by_content(data)
        if kind == "toml":
            found += tables_in(decode(data, str(path)), path, engine)
        elif kind == "script":
            found.append(_script(decode(data, str(path)), path, engine))
        else:
            for number, document in enumerate(_documents(data, str(path)), 1):
                if is_compose(document):
                    found += services_in(document, path, engine)
                else:
                    found += objects_in(document, path, f"document {number}")
    objects = Objects([each for each in found if isinstance(each, Object)])
    nested = (entries_of(each, objects, engine) if isinstance(each, Object) else [each] for each in found)
    return [entry for entries in nested for entry in entries]


def _script(text: str, path: Path, engine: str | None) -> Entry:
    """The entry for a shell script. Its text goes with the command, since a pipe can be read only once."""
    file = os.path.abspath(path)
    program = "sbatch" if re.search(r"(?m)^#SBATCH\s", text) else "exec" if text.startswith("#!") else "bash"
    options = {"command": [program, file], "files": {file: text}}
    with located(path, "the script"):
        return Entry(path, "the script", "", options, engine_of(server_in(options, path.parent, engine), engine))


def _kind_by_content(data: bytes) -> str:
    """Tell a script, YAML and TOML apart by content, for a pipe or a name that does not say."""
    if data.startswith(b"#!"):
        return "script"
    return "yaml" if b"\0" in data or re.search(_MANIFEST, data) else "toml"


def _documents(data: bytes, origin: str) -> list[Any]:
    """Parse documents as kubectl does: as JSON, one object after another, or else as YAML."""
    try:
        # Each value but the first follows one of these, so a file of too many is left to the reader that stops early.
        documents = _json_documents(data) if sum(map(data.count, b",:[{")) <= 2 * MAX_VALUES else None
    except (ValueError, RecursionError):
        documents = None
    if documents is not None:
        if any(count_values(each) is None for each in documents) or (count_values(documents) or 0) > MAX_VALUES + 1:
            raise too_large(origin)
        return documents
    try:
        documents = yaml_documents(data, origin, typed=False, last_wins=True)
        # Compose, unlike kubectl, follows YAML's own rule for `<<`.
        again = b"<" in data and any(map(is_compose, documents))
        return yaml_documents(data, origin, typed=False) if again else documents
    except InputError as error:
        if "not valid YAML" not in str(error) or not re.search(_TEMPLATE, data):
            raise
        raise InputError(f"{error} If it is a Helm template, give what `helm template` prints.") from None


def _json_documents(data: bytes) -> list[Any]:
    try:
        return [json.loads(data)]
    except json.JSONDecodeError as error:
        if error.msg != "Extra data":
            raise
        return list(_one_after_another(error.doc))


def _one_after_another(text: str) -> Iterator[Any]:
    decoder, at = json.JSONDecoder(), 0
    while (space := _SPACE.match(text, at)) and space.end() < len(text):
        document, at = decoder.raw_decode(text, space.end())
        if not isinstance(document, dict):
            raise ValueError
        yield document
