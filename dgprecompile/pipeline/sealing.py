"""Checks and seals the artifacts that a live server says it has built."""

import os
import stat
import threading
import time
from pathlib import Path

from dgprecompile.cache.artifacts import INNER_PATH, Artifact, examine, files_in
from dgprecompile.cache.local import Cache
from dgprecompile.cache.writer import Writer
from dgprecompile.jits import JITS
from dgprecompile.jits.protocol import SEAL
from dgprecompile.jits.sources import checksum
from dgprecompile.monitor import journal
from dgprecompile.monitor.nvcc import flags_digest
from dgprecompile.pipeline.learning import Learning

# A stand-in for nvcc reports a cubin before its JIT has moved that into the cache.
_ARRIVAL_SECONDS = 10


class Sealer:
    """Follows the journal for one server. Thread-safe."""

    def __init__(self, cache: Cache, learning: Learning) -> None:
        self._cache, self._learning = cache, learning
        self._reader, self._lock = journal.Reader(), threading.Lock()
        self._awaited: list[journal.Message] = []
        self._built: dict[Artifact, None] = {}
        self.baked: set[Artifact] = set()  # by the bake beside the server
        self.is_ready = False

    def catch_up(self) -> list[Artifact]:
        """Seal what has been built since the last call. Returns all that the server has built, in order."""
        with self._lock:
            messages, self._awaited = [*self._awaited, *self._reader.new()], []
            self.is_ready |= any(message["kind"] == "ready" for message in messages)
            for message in (own for own in messages if own["sidecar"] == os.environ[journal.SIDECAR]):
                if message["kind"] == "baked":
                    self.baked.add(Artifact(message["jit"], self._learning.roots[message["jit"]], message["key"]))
                elif message["kind"] == "built" and (artifact := self._artifact_of(message)) and self._seal(artifact):
                    self._built[artifact] = None
            return list(self._built)

    def _artifact_of(self, message: journal.Message) -> Artifact | None:
        """None for what was built with other flags than the deployment's, or outside its caches."""
        if message["flags"] != flags_digest():
            return None
        jit = message["jit"]
        root = self._cache.root if jit == "deep_gemm" else self._learning.roots[jit]
        if (folder := message.get("folder")) is None:
            cubins = (self._cache.entries_folder if jit == "deep_gemm" else root).glob("*/*.cubin")
            unsealed = (cubin for cubin in cubins if not cubin.with_name(SEAL).exists())
            folder = next((cubin.parent for cubin in unsealed if checksum(cubin) == message["cubin"]), None)
        if folder is None:
            self._awaited += [message] * (time.time() < message["time"] + _ARRIVAL_SECONDS)
            return None
        key = os.path.relpath(Path(folder).resolve(), root.resolve())
        return Artifact(jit, root, key) if INNER_PATH.fullmatch(key) else None

    def _seal(self, artifact: Artifact) -> bool:
        jit = JITS[artifact.jit]
        try:
            files = files_in(artifact.jit, artifact.folder)
            # A rank that has become another user must not have this one read files for it.
            found = (path.lstat() for path in files.values())
            if not all(stat.S_ISREG(own.st_mode) and own.st_uid == os.geteuid() for own in found):
                return False
            if not files or jit.check(artifact.folder):
                return False
        except OSError:  # it has been pruned or replaced
            return False
        sums = {name: checksum(path) or "" for name, path in files.items()}
        if (present := examine(artifact)).state != "sound" or present.sums != sums:
            with Writer(self._cache) as writer:
                writer.seal(artifact, sums, self._learning.build.digest if artifact.jit == "deep_gemm" else "")
        return True
