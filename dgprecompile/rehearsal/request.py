"""All that a rehearsal goes by, and the key under which its result is kept."""

import json
import os
import re
import shutil
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from dgprecompile.core.fingerprint import digest
from dgprecompile.engines import ENGINES
from dgprecompile.host.library import engine_version
from dgprecompile.host.stack import Stack
from dgprecompile.models.config import Config

# Raise it when a rehearsal would see more than before, so that kept results are not trusted.
REVISION = 1

# Engines choose their kernels by which of these they find.
_STEERING_PACKAGE = re.compile(
    r"torch|triton|flash|deep_|sgl|vllm|transformers|cutlass|tilelang|quack|compressed|kernels|modelopt|tokenspeed|pplx",
    re.IGNORECASE,
)
_DIFFERENT_WHEN_LIVE = ("model", "revision", "config", "draft_model", "nodes", "pp", "page")
_SECRET_FLAG = re.compile(r"--.*(key|token|password|secret)$")


class Checkpoint(NamedTuple):
    """A model without its weights, tokenizer or code."""

    name: str
    files: Mapping[str, Any]

    def write(self, parent: Path, plain: bool) -> str:
        """Without its `auto_map`, none of the model's code is looked for. `plain` puts a class of ours there."""
        # Engines go by the folder's name for some models.
        folder = parent / (re.sub(r"[^\w.-]", "_", os.path.basename(self.name.rstrip("/"))).strip(".") or "model")
        folder.mkdir(parents=True, exist_ok=True)
        files = json.loads(
            json.dumps(self.files), object_hook=lambda found: {k: v for k, v in found.items() if k != "auto_map"}
        )
        if plain:
            shutil.copy(Path(__file__).with_name("plain_config.py"), folder)
            files["config.json"]["auto_map"] = {"AutoConfig": "plain_config.PlainConfig"}
        for name, data in files.items():
            (folder / name).write_text(json.dumps(data))
        return str(folder)


@dataclass(frozen=True)
class Request:
    engine: str
    model: Checkpoint
    draft: Checkpoint | None
    words: tuple[str, ...] = field(repr=False)  # the server's flags, which may hold secrets
    variables: Mapping[str, str] = field(repr=False)
    cwd: str

    @property
    def title(self) -> str:
        return f"{ENGINES[self.engine].title} {engine_version(self.engine) or ''}".strip()

    def _groups(self) -> Iterator[tuple[str, list[str]]]:
        name, values = "", list[str]()
        for word in (*self.words, "--end"):
            if re.match("--?[A-Za-z]", word):
                yield name, values
                name, equals, value = word.partition("=")
                values = [value] if equals else []
            else:
                values.append(word)

    def flags(self) -> list[tuple[str, list[str]]]:
        """Each flag that is passed on to the engine, with its values."""
        left_out = ENGINES[self.engine].part("rehearsal").LEFT_OUT
        names = (
            (name.lstrip("-").replace("-", "_").partition(".")[0], name, values) for name, values in self._groups()
        )
        return [(name, values) for argument, name, values in names if not left_out.search(argument)]

    def without_secrets(self, text: str) -> str:
        for name, values in self._groups():
            for value in values if _SECRET_FLAG.match(name) else ():
                text = text.replace(value, "***") if value else text
        return re.sub(r"(?<=://)[^/\s@]+@", "***@", text)

    def key(self, stack: Stack) -> str:
        player = ENGINES[self.engine].part("rehearsal")
        flags = [(name, list(map(self._contents, values))) for name, values in self.flags()]
        variables = {
            name: value
            for name, value in self.variables.items()
            if player.STEERING.match(name) and not value.startswith(("/", "~"))
        }
        models = [checkpoint and dict(checkpoint.files) for checkpoint in (self.model, self.draft)]
        machine = [stack.fingerprint.key, stack.gpu.cuda_name, stack.gpu.memory_gib, _packages()]
        return digest([REVISION, self.title, machine, models, sorted(flags, key=lambda flag: flag[0]), variables])[:32]

    def _contents(self, value: str) -> str:
        """A flag that names a file changes with that file."""
        with suppress(OSError, ValueError), Path(self.cwd, value).open("rb") as stream:
            return stream.read(1 << 24).hex()
        return value


def server_key(engine: str, stack: Stack, config: Config, flags: Mapping[str, Any]) -> str:
    """What a rehearsal and a live server's plugin can both see. A false match only loads a few more kernels."""
    model = [config.get(name) for name in ("architectures", "hidden_size", "num_hidden_layers")]
    same = {name: value for name, value in flags.items() if name not in _DIFFERENT_WHEN_LIVE}
    return digest([engine, engine_version(engine), stack.fingerprint.key, model, same])[:16]


def _packages() -> list[str]:
    """Their names and versions, from the names of their folders, which is a hundred times quicker than metadata."""
    found: set[str] = set()
    for folder in sys.path:
        with suppress(OSError):
            found.update(name for name in os.listdir(folder) if name.endswith(".dist-info"))
    return sorted(filter(_STEERING_PACKAGE.search, found))
