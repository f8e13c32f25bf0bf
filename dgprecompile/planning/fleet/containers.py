"""Decides whether a container is a server, and which of its unknown variables may change kernels."""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from dgprecompile.core.errors import InputError
from dgprecompile.engines import ENGINES
from dgprecompile.engines.command import ServerCommand, read_command, unknown_variables
from dgprecompile.planning.fleet.entry import Entry, raise_if_past_limit

_READ = ("DG_", "DJ_", "NVCC_", "CUDA_HOME", "CUDA_PATH", "SGL_", *(f"{name.upper()}_" for name in ENGINES))
_CREDENTIAL_VARIABLE = r"(.*_)?(?<!PER_)(KEYS?|APIKEY|KEY_ID|TOKEN|SECRET|PASSWORD|PASSWD|CREDENTIALS?|HEADERS)"
_CREDENTIAL_NAME = (
    r"(?<![a-z])((hf|api|access)?(token|key)|keys|credentials?|creds|password|passwd|auth|tls|certs?|"
    r"(hf|huggingface|ngc|aws|s3)[-_.]secrets?)(?![a-z])"
)
# No engine's flag or chat template has these.
_HELM = r"\{\{[^{}]{0,200}\.(Values|Release|Chart)\b"
_MENTIONS_ENGINE = "|".join(ENGINES)


class Container(NamedTuple):
    image: str
    entry_point: list[str] | None  # None for the image's own
    args: list[str]
    env: dict[str, str]
    wants_gpu: bool
    remedy: str  # how to supply a variable whose value is not known
    files: dict[str, str]  # that are mounted into it, by their paths there


def placeholder(name: str) -> str:
    """The placeholder for a variable whose value cannot be known."""
    return "$" + re.sub(r"\W|^(?=\d)|^$", "_", name, flags=re.ASCII)


def is_credential(variable: str) -> bool:
    return re.fullmatch(_CREDENTIAL_VARIABLE, variable, re.IGNORECASE) is not None


def holds_credentials(name: str) -> bool:
    """Whether a Secret's or a file's name suggests credentials: `hf-token-secret` does, `tuning-secret` does not."""
    return re.search(_CREDENTIAL_NAME, name.lower()) is not None


def may_be_read(prefix: str) -> bool:
    """Whether an engine or DeepGEMM reads any variable that starts so."""
    return any(start.startswith(prefix) or prefix.startswith(start) for start in _READ)


def server_in(options: Mapping[str, Any], folder: Path, default: str | None) -> ServerCommand:
    """What an entry's command starts. `default` is the engine only of a user's launcher whose flags do not tell."""
    read = partial(read_command, options["command"], env=options.get("env"), folder=folder, files=options.get("files"))
    found = read()
    return read(default) if default and not found.engine else found


def engine_of(found: ServerCommand, wanted: str | None) -> str | None:
    """A script may start both engines, and is then an entry of whichever is `wanted`."""
    return wanted if any(other.engine == wanted for other in found.others) else found.engine


def with_container(entry: Entry, container: Container, default_engine: str | None) -> Entry:
    """The entry with the container's command and variables, or else with the reason that it has no plan."""
    words = [*(container.entry_point or ()), *container.args]
    text = " ".join([*words, *container.files.values()])
    if re.search(_HELM, " ".join([*words, *container.env.values()])):
        raise InputError("it is part of a Helm template; expected plain YAML. Give what `helm template` prints.")
    # A credential that no command uses is left out, so that this process's own, such as HF_TOKEN, still counts.
    env = {n: v for n, v in container.env.items() if v != placeholder(n) or not is_credential(n) or n in text}
    options: dict[str, Any] = {"command": words, "env": env, "files": container.files}
    found = ServerCommand()
    try:
        if words:
            found = server_in(options, entry.path.parent, None)
            own = next(filter(None, (known.image_command(container.image) for known in ENGINES.values())), [])
            if not found.engine and (default_engine or own):
                options["command"] = [*own, *words] if container.entry_point is None else words
                found = server_in(options, entry.path.parent, default_engine)
    except InputError as error:
        raise_if_past_limit(error)
        if container.wants_gpu or re.search(_MENTIONS_ENGINE, text):
            return replace(entry, unreadable=str(error))
    if not found.engine:
        # In an engine's image, a script that cannot be read is likely to start that engine.
        if found.doubts and (container.wants_gpu or re.search(_MENTIONS_ENGINE, container.image)):
            why = "asks for GPUs" if container.wants_gpu else "may be a server"
            return replace(entry, unreadable=f"it {why}, and {found.doubts[0]}")
        return no_server(entry, bool(words), container.wants_gpu)
    unknown = unknown_variables(env, found.engine)
    sentences = (f"the value of {name} is not known, and may change kernels. {container.remedy}" for name in unknown)
    options["env"] = {name: env[name] for name in sorted(env) if name not in unknown}
    entry = replace(entry, lacks_image=not container.image, engine=engine_of(found, default_engine))
    return replace(entry, options={**entry.options, **options}, unknown=(*entry.unknown, *sentences))


def no_server(entry: Entry, has_command: bool, wants_gpu: bool) -> Entry:
    why = f"its command starts no {' or '.join(engine.title for engine in ENGINES.values())} server"
    if not has_command:
        why = "it has no command or args, so only its image knows what it runs"
    if not wants_gpu:
        return replace(entry, skipped=why)
    remedy = "Write the server's command in, or choose the other deployments with --only."
    return replace(entry, unreadable=f"it asks for GPUs, and {why}{' that can be read here' * has_command}. {remedy}")
