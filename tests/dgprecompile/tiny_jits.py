"""One small artifact or more of each of the other JITs, built by that JIT itself."""

import json
import shutil
from functools import cached_property

from dgprecompile.core import gpus
from dgprecompile.dry_device.engine import engine_environment
from dgprecompile.engines import find_stack
from scripts.live_server import compiled_between, products
from tests.dgprecompile.configs import TOY, write
from tests.recipes import open_to_all
from tests.support import paired_python, program, run

FLAGS = "--tp 2"


class Baked:
    """A home with one small artifact or more of each JIT, on record for a toy deployment of SGLang's."""

    def __init__(self, folder, children):
        self.folder, self.home, self.python = folder, folder / "home", paired_python("sglang")
        self.model = write(folder, TOY, hidden_size=256)
        stack = find_stack("sglang", gpus.parse("h200"))
        self.device = {**engine_environment(children, stack), "CUDA_HOME": stack.toolchain.home}
        self.device["PATH"] = f"{self.python.parent}:{children.environment['PATH']}"
        env = {**self.device, "HOME": folder / "private"}
        done = run(self.python, "-m", "tests.programs.other_jits", "bake", folder, env=env)
        self.built = done.last_json
        assert not any(own["failed"] or own["skipped"] for own in self.built.values()), done.out + done.err
        shutil.rmtree(folder / "private")
        program("as_rehearsed", self.model, FLAGS, json.dumps(self.built), python=self.python, env={"HOME": self.home})
        self.store = folder / "store"
        self.counts = self.cli(self.home, "bake", "--remote", self.store).ok().json["jits"]

    def cli(self, home, name, *words, env=(), before=()):
        if name in ("bake", "verify"):
            words = ["--all-jits", "--gpu=h200", "--max-m=1", "--model", self.model, *FLAGS.split(), *words]
        return run(*before, self.python, "-m", "dgprecompile", name, "--json", *words, env={"HOME": home, **dict(env)})

    def serve(self, home, scratch, mode="serve", env=(), before=()):
        """Asks each JIT as a server would, and asserts that none has compiled."""
        # Triton asks where the driver is, and this is one of the usual places.
        device = [f"{name}={value}" for name, value in {**self.device, "TRITON_LIBCUDA_PATH": "/usr/lib64"}.items()]
        env, earlier = {"HOME": home, "TMPDIR": open_to_all(scratch / "tmp"), **dict(env)}, products(scratch)
        words = ["env", *device, self.python, "-m", "tests.programs.other_jits", mode, self.folder]
        said = run(*before, *words, env=env).last_json
        assert compiled_between(earlier, products(scratch)) == {}
        return said

    @cached_property
    def under_one_root(self):
        root, archive = self.folder / "root", self.folder / "archive"
        self.cli(self.home, "export", archive).ok()
        self.cli(self.folder / "unused", "import", archive, env={"DGPRECOMPILE_CACHE_ROOT": root}).ok()
        assert not (self.folder / "unused").exists()
        return root
