"""A manifest lists one deployment's DeepGEMM kernels. It saves discovery, and is no proof that the files are there."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any

from dgprecompile.cache.records import Kind, per_deployment, require_text
from dgprecompile.core.errors import SetupError
from dgprecompile.core.fingerprint import KNOWN_VARIABLES, Fingerprint, digest
from dgprecompile.core.kernels import KernelMap
from dgprecompile.core.warmup import MSet, Shape
from dgprecompile.engines import find_library

_KEY = "[0-9a-f]{16}-[0-9a-f]{16}"


def key_for(fingerprint: Fingerprint, requests: Mapping[Shape, MSet]) -> str:
    """A key that changes whenever the kernels can."""
    shapes = [(shape.to_json(), f"{requests[shape].bits:x}") for shape in sorted(requests)]
    return f"{fingerprint.key}-{digest(shapes)[:16]}"


@dataclass(frozen=True)
class Manifest:
    fingerprint: Fingerprint
    deployment: str
    engine: str
    maps: tuple[KernelMap, ...]
    # Other programs' variables in its file. They may be secrets, so their values are dropped as it is read.
    withheld: tuple[str, ...] = field(default=(), compare=False)

    @cached_property
    def key(self) -> str:
        return key_for(self.fingerprint, {each.shape: each.ms for each in self.maps})

    @property
    def sources(self) -> dict[str, str]:
        return sources_of(self.maps)


def sources_of(finds: Iterable[KernelMap | Manifest]) -> dict[str, str]:
    """Every entry that these maps or manifests name, with the digest of its source."""
    return {entry: source for find in finds for entry, source in find.sources.items()}


def _dump(manifest: Manifest) -> dict[str, Any]:
    body = {
        "environment": asdict(manifest.fingerprint),
        "deployment": manifest.deployment,
        "shapes": [each.to_json() for each in sorted(manifest.maps, key=lambda each: each.shape)],
    }
    if not manifest.deployment.startswith(f"{manifest.engine}:"):
        body["engine"] = manifest.engine
    if unlisted := sorted(manifest.fingerprint.variables.keys() - KNOWN_VARIABLES):
        body["also_read"] = unlisted  # for a reader that has no DeepGEMM to ask
    return body


def _load(body: dict[str, Any]) -> Manifest:
    maps, made = tuple(map(KernelMap.from_json, body["shapes"])), Fingerprint(**body["environment"])
    deployment = body["deployment"]
    engine = body.get("engine", deployment.partition(":")[0])
    require_text(made.deep_gemm, made.deep_gemm_digest, made.jit, made.install_path, made.nvcc, made.architecture)
    require_text(engine, *sources_of(maps).values(), *map(str, sorted(each.shape for each in maps)))
    listed = {*KNOWN_VARIABLES, *body.get("also_read", ())}
    kept = {name: value for name, value in made.variables.items() if name in listed or _read_here(name)}
    withheld = tuple(name for name in made.variables if name not in kept)
    return Manifest(replace(made, variables=kept), deployment, engine, maps, withheld)


def _read_here(variable: str) -> bool:
    try:
        return find_library(None).reads(variable)
    except SetupError:
        return False


MANIFESTS: Kind[Manifest] = per_deployment("manifest", "manifests", 1, _KEY, load=_load, dump=_dump)
