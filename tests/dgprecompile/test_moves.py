"""Each of the other JITs against its own look-up, in caches that have been moved. `verify` has to agree with it."""

import json
import os
import shutil
from functools import cached_property
from pathlib import Path

import pytest

from dgprecompile.core import gpus
from dgprecompile.dry_device.engine import engine_environment
from dgprecompile.engines import find_stack
from dgprecompile.host.processes import ChildProcesses
from scripts.live_server import compiled_between, products
from tests.dgprecompile.configs import TOY, write
from tests.support import ROOT, compiles, forbidden_nvcc, jit, paired_python, program, run

FLAGS = "--tp 2"

# It can read the environments, which may be in root's home, and write nothing of root's.
_READING = ["--securebits=+no_setuid_fixup", "--inh-caps=-all,+dac_read_search", "--ambient-caps=+dac_read_search"]
_OTHER_USER = ["setpriv", "--reuid=50001", "--regid=50001", "--clear-groups", *_READING]


def confined(folder):
    """The words that run a command as another user, with `folder` mounted read-only."""
    words = ["unshare", "-m", "sh", "-c", 'mount --bind -o ro "$0" "$0" && exec "$@"', folder, *_OTHER_USER]
    if not shutil.which("unshare") or run(*words, "true").status:
        pytest.skip("needs root, for a mount and another user")
    return words


def open_to_all(folder):
    folder.mkdir()
    folder.chmod(0o777)
    return folder


class Baked:
    """A home with one small artifact or more of each JIT, on record for a toy deployment of SGLang's."""

    def __init__(self, folder, children):
        self.folder, self.home, self.python = folder, folder / "home", paired_python("sglang")
        self.model = write(folder, TOY, hidden_size=256)
        stack = find_stack("sglang", gpus.parse("h200"))
        self.device = {**engine_environment(children, stack), "CUDA_HOME": stack.toolchain.home}
        self.device["PATH"] = f"{self.python.parent}:{children.environment['PATH']}"
        env = {**self.device, "HOME": folder / "private"}
        self.built = program("other_jits", "bake", folder, python=self.python, env=env)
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
        now = {path: time for path, time in products(scratch).items() if not path.is_symlink()}
        assert compiled_between(earlier, now) == {}
        return said

    @cached_property
    def under_one_root(self):
        root, archive = self.folder / "root", self.folder / "archive"
        self.cli(self.home, "export", archive).ok()
        self.cli(self.folder / "unused", "import", archive, env={"DGPRECOMPILE_CACHE_ROOT": root}).ok()
        assert not (self.folder / "unused").exists()
        return root


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    with ChildProcesses() as children:
        children.folder.chmod(0o755)
        yield Baked(tmp_path_factory.mktemp("each-jit"), children)


@pytest.fixture
def copy(tiny, tmp_path):
    """Another home, whose files have new times."""
    run("cp", "-r", tiny.home, tmp_path / "home").ok()
    return tmp_path / "home"


@pytest.fixture
def alone(tiny):
    """Nothing can be found in the folders that were copied from."""
    places = [tiny.under_one_root, tiny.home]
    for place in places:
        place.rename(place.with_suffix(".away"))
    yield
    for place in places:
        place.with_suffix(".away").rename(place)


def stamps(folder):
    return {path: (path.stat().st_mtime_ns, path.stat().st_ctime_ns) for path in folder.rglob("*")}


def only(home, pattern):
    [found] = home.rglob(pattern)
    return found


@pytest.mark.stack
def test_each_jit_builds_what_it_is_asked_for(tiny):
    assert set(tiny.built) == {"triton", "sglang", "flashinfer", *["tilelang"] * (jit() == "new")}
    for name, outcome in tiny.built.items():
        assert outcome["keys"] and not outcome["failed"] and not outcome["skipped"]
        assert tiny.counts[name]["cached"] == len(outcome["keys"])
    assert compiled_between({}, products(tiny.home))["triton"].count("fill") == 4
    assert tiny.built["triton"]["not_covered"] == ["timing the candidates of fill"]


@pytest.mark.stack
def test_a_copy_in_another_home_is_hit_and_other_flashinfer_modules_are_not(tiny, copy, alone, tmp_path):
    before = stamps(copy)
    assert tiny.cli(copy, "status").failed(1, "has been moved").json["jits"]["triton"]["missing"] == 4
    assert tiny.cli(copy, "status", env={"DGPRECOMPILE": 1}).ok()
    refused = tiny.cli(copy, "verify", env={"DGPRECOMPILE": 0}).failed(1, "only the plugin leads flashinfer")
    assert refused.json["jits"]["triton"]["missing"] == 4 and stamps(copy) == before
    assert tiny.serve(copy, tmp_path, "vary") == ["threads", "nothing"]
    tiny.cli(copy, "status").ok()


@pytest.mark.stack
def test_a_read_only_image_layer_under_one_root_is_hit_by_another_user(tiny, alone, tmp_path):
    (root := tmp_path / "layer").mkdir()
    run("tar", "-cf", tmp_path / "tar", "--mtime=@0", "-C", tiny.under_one_root.with_suffix(".away"), ".").ok()
    run("tar", "-xf", tmp_path / "tar", "-C", root).ok()
    home, env = open_to_all(tmp_path / "home"), {"DGPRECOMPILE_CACHE_ROOT": root, "DGPRECOMPILE": 1}
    tiny.cli(home, "verify", env=env, before=confined(root)).ok()
    seen = tiny.serve(home, tmp_path, env=env, before=confined(root))
    assert seen["DG_JIT_CACHE_DIR"] == seen["SGLANG_DG_CACHE_DIR"]
    kernels = list(Path(seen["DG_JIT_CACHE_DIR"], "cache").iterdir())
    assert kernels and all(kernel.resolve().is_relative_to(root) for kernel in kernels)


@pytest.mark.stack
def test_a_read_only_copy_is_hit_where_verify_says_so(tiny, copy, alone, tmp_path):
    words, env = confined(copy), {"DGPRECOMPILE": 1}
    verdict = tiny.cli(copy, "verify", env=env, before=words)
    if jit() == "old":  # its SGLang imports FlashInfer before any plugin
        verdict.failed(1, "is read-only, and flashinfer dies", "dgprecompile run")
        words += [tiny.python, "-m", "dgprecompile", "run", "--"]
    else:
        verdict.ok()
        tiny.cli(copy, "bake", before=words).failed(1, "is read-only, and flashinfer dies", "DGPRECOMPILE=1")
    tiny.serve(copy, tmp_path, env=env, before=words)


def test_a_second_node_runs_no_compiler(tiny, tmp_path):
    (tools := tmp_path / "tools").mkdir()
    for name in ("ninja", "ptxas", "gcc", "cc"):
        (tools / name).write_text(f"#!/bin/sh\necho {name} >>{tmp_path}/nvcc.log; exit 1")
        (tools / name).chmod(0o755)
    env = {"PATH": f"{tools}:{os.environ['PATH']}", "DGPRECOMPILE_CACHE_ROOT": tmp_path / "root"}
    done = tiny.cli(tmp_path / "home", "bake", "--remote", tiny.store, env=env | forbidden_nvcc(tmp_path)).ok()
    assert {name: (own["compiled"], own["cached"]) for name, own in done.json["jits"].items()} == {
        name: (0, own["kernels"]) for name, own in tiny.counts.items()
    }
    assert not compiles(tmp_path) and not (tmp_path / "home").exists()
    assert len(products(tmp_path / "root")) == len(products(tiny.home))
    printed = tiny.cli(tmp_path / "home", "run", "--", "printenv", "TRITON_CACHE_DIR", "SGLANG_DG_CACHE_DIR", env=env)
    assert printed.ok().out.split()[-2:] == [f"{tmp_path}/root/triton", f"{tmp_path}/root/deep_gemm"]


def test_another_sglang_is_refused(tiny, tmp_path):
    older = [paired_python("sglang").parents[2] / ("sglang" + "-older" * (jit() == "new")) / "bin" / "python"]
    command, env = [*older, "-m", "dgprecompile"], {"DGPRECOMPILE_CACHE_ROOT": tiny.under_one_root}
    run(*command, "status", env=env).failed(1, "sglang: 0.5.")
    env = {"DGPRECOMPILE_CACHE_ROOT": tmp_path / "root"}
    run(*command, "import", tiny.folder / "archive", env=env).failed(3, "Nothing was imported")
    assert not products(tmp_path)


def test_import_mends_a_cut_off_kernel_and_a_stale_module(tiny, copy, tmp_path):
    cubin, module = min(copy.rglob("fill.cubin")), only(copy, "prebuilt/*/*/tiny.so")
    whole = {file: file.read_bytes() for file in (cubin, module)}
    cubin.write_bytes(whole[cubin][:100])
    cubin.with_name("dgprecompile.json").unlink()
    module.write_bytes(only(copy, "*jit*tiny*.so").read_bytes())
    module.with_name("dgprecompile.json").unlink()
    assert tiny.cli(copy, "import", tiny.under_one_root.with_name("archive")).ok().json["other_imported"] == 2
    assert {file: file.read_bytes() for file in whole} == whole
    tiny.cli(copy, "status").ok()


@pytest.mark.parametrize("how", ["--unused", "--max-size=1K"])
def test_pruning_a_copy_covers_every_jit_and_spares_the_original(how, tiny, copy):
    before, size = stamps(tiny.home), tiny.cli(copy, "status").json["bytes"]
    assert size >= sum(path.stat().st_size for path in products(copy))
    abandoned = [folder / "abandoned" for folder in copy.rglob("dgprecompile/staging")]
    for folder in abandoned:
        folder.mkdir()
        os.utime(folder, (0, 0))
    if how == "--unused":
        only(copy, "dgprecompile/jits/*.json").unlink()
    tiny.cli(copy, "prune", how).ok()
    assert compiled_between({}, products(copy)).keys() == ({"deep_gemm"} if how == "--unused" else set())
    assert len(abandoned) == len(tiny.counts) and not any(map(Path.exists, abandoned))
    assert stamps(tiny.home) == before


def test_pruning_a_copy_of_deepgemms_cache_alone_spares_the_rest(tiny, tmp_path):
    cache = shutil.copytree(only(tiny.home, "dgprecompile/jits").parents[1], tmp_path / "jit")
    only(cache, "jits/*.json").unlink()
    before = products(tiny.home)
    tiny.cli(tiny.home, "prune", "--unused", "--cache-dir", cache).ok()
    assert products(tiny.home) == before


def test_prune_stale_removes_what_other_packages_built(tiny, copy):
    assert tiny.cli(copy, "prune", "--stale").ok().json["removed"] == 0
    (copy / "site" / "triton_kernels-0.0.1.dist-info").mkdir(parents=True)
    tiny.cli(copy, "prune", "--stale", env={"PYTHONPATH": f"{ROOT}:{copy}/site"}).ok()
    assert compiled_between({}, products(copy)).keys() == {"deep_gemm"}
