"""Decides whether a container is a server, and which of its unknown variables may change kernels."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from dgprecompile.core.errors import InputError
from dgprecompile.engines import ENGINES
from dgprecompile.engines.command import read_command
from dgprecompile.engines.shell import UNKNOWN_VALUE
from dgprecompile.planning.fleet.entry import Entry

_READ_BY_ALL = ("DG_", "DJ_", "NVCC_", "CUDA_HOME", "CUDA_PATH")
_READ_BY = {name: (f"{name.upper()}_", *["SGL_"] * (name == "sglang")) for name in ENGINES}
_CREDENTIAL_VARIABLE = r"(.*_)?(?<!PER_)(KEYS?|APIKEY|KEY_ID|TOKEN|SECRET|PASSWORD|PASSWD|CREDENTIALS?|HEADERS)"
_ADDRESS_VARIABLE = (
    r".*_(HOST|HOSTNAME|IP|PORT|ADDR|ADDRESS|URL|ENDPOINT|IFNAME|ID|RANK_LOCAL|DP_RANK)|.*_LOG(GING)?_.*"
)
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


def placeholder(name: str) -> str:
    """The value of a variable that cannot be known."""
    return "$" + re.sub(r"\W|^(?=\d)|^$", "_", name, flags=re.ASCII)


def is_credential(variable: str) -> bool:
    return re.fullmatch(_CREDENTIAL_VARIABLE, variable, re.IGNORECASE) is not None


def holds_credentials(name: str) -> bool:
    """Whether the name of a Secret or a file says so, as `hf-token-secret` does and `tuning-secret` does not."""
    return re.search(_CREDENTIAL_NAME, name.lower()) is not None


def may_be_read(prefix: str) -> bool:
    """Whether an engine or DeepGEMM reads any variable that starts so."""
    starts = (*_READ_BY_ALL, *(start for each in _READ_BY.values() for start in each))
    return any(start.startswith(prefix) or prefix.startswith(start) for start in starts)


def _matters(variable: str, engine: str) -> bool:
    harmless = is_credential(variable) or re.fullmatch(_ADDRESS_VARIABLE, variable)
    return variable.startswith((*_READ_BY_ALL, *_READ_BY[engine])) and not harmless


def engine_of(command: str | list[str], env: Mapping[str, str], default: str | None) -> str | None:
    """`default` counts only for a launcher of the user's own whose flags do not tell."""
    return read_command(command, None, env).engine or (default and read_command(command, default, env).engine)


def with_container(entry: Entry, container: Container, default_engine: str | None) -> Entry:
    """The entry with the container's command and variables, or else with the reason that it has no plan."""
    words = [*(container.entry_point or ()), *container.args]
    text = " ".join(words)
    if re.search(_HELM, " ".join([text, *container.env.values()])):
        raise InputError("it is part of a Helm template; expected plain YAML. Give what `helm template` prints.")
    # A credential that no command uses is left out, so that this process's own, such as HF_TOKEN, still counts.
    env = {n: v for n, v in container.env.items() if v != placeholder(n) or not is_credential(n) or n in text}
    try:
        if words and container.entry_point is None and not read_command(words, None, env).engine:
            words = [
                *next(filter(None, (known.image_command(container.image) for known in ENGINES.values())), []),
                *words,
            ]
        engine = engine_of(words, env, default_engine) if words else None
    except InputError as error:
        if container.wants_gpu or re.search(_MENTIONS_ENGINE, text):
            return replace(entry, unreadable=str(error))
        engine = None
    if not engine:
        return no_server(entry, bool(words), container.wants_gpu)
    unknown = [name for name, value in env.items() if UNKNOWN_VALUE.search(value) and _matters(name, engine)]
    sentences = (f"the value of {name} is not known, and may change kernels. {container.remedy}" for name in unknown)
    known = {name: env[name] for name in env.keys() - unknown}
    entry = replace(entry, lacks_image=not container.image)
    options = {**entry.options, "command": words, "env": dict(sorted(known.items()))}
    return replace(entry, options=options, engine=engine, unknown=(*entry.unknown, *sentences))


def no_server(entry: Entry, has_command: bool, wants_gpu: bool) -> Entry:
    why = f"its command starts no {' or '.join(engine.title for engine in ENGINES.values())} server"
    if not has_command:
        why = "it has no command or args, so only its image knows what it runs"
    if not wants_gpu:
        return replace(entry, skipped=why)
    remedy = "Write the server's command in, or choose the other deployments with --only."
    return replace(entry, unreadable=f"it asks for GPUs, and {why}{' that can be read here' * has_command}. {remedy}")
