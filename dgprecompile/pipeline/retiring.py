"""Chooses the deployments that `prune --stale` and `prune --max-size` remove."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from dgprecompile.cache.manifests import Manifest, sources_of
from dgprecompile.core.gpus import KNOWN
from dgprecompile.engines import find_library
from dgprecompile.host.stack import fingerprint_of
from dgprecompile.host.toolchain import find_toolchain


@dataclass
class Retirement:
    engine: str | None
    stale: bool
    max_size: int | None
    excess: int = 0  # the bytes by which the cache is still too large

    def __call__(
        self, manifests: Mapping[Path, Manifest], own: Sequence[Path], sizes: Mapping[str, int]
    ) -> dict[Path, str]:
        retired = {path: why for path in own if self.stale and (why := self._why_stale(manifests[path]))}
        claimed = sources_of(manifests.values())
        for path in [*sorted(set(own) - set(retired), key=lambda path: (path.stat().st_mtime_ns, path)), None]:
            needed = sources_of(found for other, found in manifests.items() if other not in retired)
            kept = sum(size for entry, size in sizes.items() if entry in needed or entry not in claimed)
            self.excess = 0 if self.max_size is None else max(0, kept - self.max_size)
            if path is None or not self.excess:
                break
            retired[path] = f"{manifests[path].deployment} is the least recently baked"
        return retired

    def _why_stale(self, manifest: Manifest) -> str:
        """Any GPU and any variables can still be given to this stack. Raises SetupError if there is none."""
        here = fingerprint_of(find_library(self.engine), find_toolchain(), KNOWN["h200"])
        reasons = replace(here, variables=manifest.fingerprint.variables).differences(manifest.fingerprint, gpu=False)
        return f"{manifest.deployment} cannot be hit ({reasons[0]})" if reasons else ""
