"""How each deployment's last bake ended, so that a cache whose bake failed is not shipped as if it were whole."""

import json
import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from dgprecompile.cache.manifests import NewerFormatError
from dgprecompile.cache.store import Cache, list_folder
from dgprecompile.core.fingerprint import digest

FORMAT = 1

State = Literal["whole", "shard", "partial", "failed"]

_STATES = ("whole", "shard", "partial", "failed")
_NAME = re.compile(r"[0-9a-f]{16}-[0-9]{1,6}of[0-9]{1,6}\.json")


@dataclass(frozen=True)
class Outcome:
    """`partial` is a bake with gaps that `--allow-partial` accepted."""

    deployment: str
    gpu: str
    shard: list[int]
    state: State
    causes: list[str] = field(default_factory=list)
    manifest: str | None = None  # the name of its file
    inventory: str | None = None  # its key
    variables: list[str] = field(default_factory=list)  # those of DeepGEMM's that the server's command sets itself

    @property
    def key(self) -> str:
        """A later bake of the same deployment replaces this one, whatever its stack and its Ms."""
        return digest([self.deployment, self.gpu, self.variables])[:16]

    @property
    def file_name(self) -> str:
        return "{}-{}of{}.json".format(self.key, *self.shard)

    def __str__(self) -> str:
        verb = {"failed": "failed", "partial": "is partial"}.get(self.state, "is whole")
        return f"the bake of {self.deployment} for {self.gpu} {verb}" + "".join(f": {c}" for c in self.causes[:1])

    def to_json(self) -> dict[str, Any]:
        body = {"format": FORMAT, **asdict(self)}
        return {**body, "sha256": digest(body)}

    @classmethod
    def from_json(cls, data: Any) -> "Outcome":
        """Raises ValueError, with a phrase that says what is wrong."""
        try:
            body = {name: value for name, value in data.items() if name != "sha256"}
            if body["format"] > FORMAT:
                raise NewerFormatError(f"has format {body['format']}, and this release reads {FORMAT}: upgrade")
            found = cls(**{name: value for name, value in body.items() if name != "format"})
            texts = [found.deployment, found.gpu, *found.causes, *found.variables, found.manifest or ""]
            sound = data["sha256"] == digest(body) and all(isinstance(text, str) for text in texts)
            if sound and found.state in _STATES and _NAME.fullmatch(found.file_name):
                return found
        except (KeyError, TypeError, AttributeError, IndexError):
            pass
        raise ValueError("is damaged")


def files(cache: Cache, key: str = "") -> dict[Path, Outcome | Exception]:
    """Each file's contents, or why it cannot be used. Where two roots have one name, the first counts."""
    found: dict[str, tuple[Path, Outcome | Exception]] = {}
    for folder in (root.outcomes_folder for root in (cache, *cache.others)):
        for name in list_folder(folder):
            if name.startswith(key) and _NAME.fullmatch(name) and name not in found:
                try:
                    found[name] = folder / name, Outcome.from_json(json.loads((folder / name).read_bytes()))
                except FileNotFoundError:  # a later bake has just replaced it
                    continue
                except NewerFormatError as problem:
                    found[name] = folder / name, problem
                except (OSError, ValueError, RecursionError):
                    found[name] = folder / name, ValueError("is damaged")
    return dict(found.values())


def kept(cache: Cache, key: str = "") -> list[Outcome]:
    return [found for found in files(cache, key).values() if isinstance(found, Outcome)]


def set_by_command(records: Iterable[Outcome], deployment: str) -> set[str]:
    """The variables in which this machine need not match a deployment's bake, since its server brings them along."""
    return {name for outcome in records if outcome.deployment == deployment for name in outcome.variables}


def failures(cache: Cache) -> list[str]:
    """A sentence for each bake that failed, or whose record cannot be read."""
    return [
        f"{path} {found}" if isinstance(found, Exception) else f"{found} (recorded in {path})"
        for path, found in files(cache).items()
        if isinstance(found, Exception) or found.state == "failed"
    ]
