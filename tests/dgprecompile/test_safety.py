"""No secret is shown, no file is lost, and no success is false."""

import gzip
import json
import os
import random
import shutil
import subprocess
import sys
import tarfile
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from dgprecompile.cache import archive
from dgprecompile.cache.local import Cache
from dgprecompile.cache.manifests import MANIFESTS
from dgprecompile.cache.writer import Writer
from dgprecompile.core.deep_gemm_layouts import NEW_JIT
from dgprecompile.core.fingerprint import digest
from dgprecompile.host.library import Library
from dgprecompile.pipeline.transfer import collect
from tests.support import RELEASED, ROOT, TINY, archived, cli, entries, fake_nvcc, held_by, in_a_mount, jit, snapshot

ARCHIVE = RELEASED / "cache.tar.gz"
SECRETS = {"DG_API_KEY": "hunter2", "DJ_JIT_TOKEN": "hunter2"}


@pytest.fixture
def tiny(tmp_path):
    """Two real kernels and their manifest."""
    with tarfile.open(ARCHIVE) as tar:
        tar.extractall(tmp_path / "jit", filter="data")
    return tmp_path / "jit"


@pytest.fixture(scope="module")
def baked_here(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    cli(*TINY, "--cache-dir", folder, env=SECRETS).ok()
    return folder


def manifest_of(cache):
    [path] = cache.glob("dgprecompile/manifests/*.json")
    return path


def rewrite(path, change):
    body = json.loads(path.read_text())
    del body["sha256"]
    change(body)
    path.write_text(json.dumps({**body, "sha256": digest(body)}))


def store_secrets(cache):
    """As a bake that kept every DG_ and DJ_ variable did: in the manifest, and in its name."""
    path = manifest_of(cache)
    rewrite(path, lambda body: body["environment"]["variables"].update(SECRETS))
    key = digest(json.loads(path.read_text())["environment"])[:16]
    return path.rename(path.with_name(key + path.name[16:]))


def has_secret(folder):
    return any(b"hunter2" in data for _, data in snapshot(folder).values())


@pytest.mark.stack
def test_only_deep_gemms_own_variables_are_kept(baked_here):
    def key(env):
        return cli("plan", *TINY, "--json", env=env).ok().json["cache_key"]

    assert not has_secret(baked_here)
    assert key({}) == key(SECRETS) != key({"DG_JIT_WITH_LINEINFO": "1"})


@pytest.mark.quick
def test_a_later_builds_variables_are_found_in_its_code(tmp_path):
    (tmp_path / "_C.so").write_bytes(b"\0DG_TILE\0JIT_FAST\0fooDG_SOME_LONG_NAMbar\0API_KEY\0DG_JIT_CACHE_DIR")
    library = Library("deep_gemm", str(tmp_path), "9", NEW_JIT, "")
    read = ["DG_TILE", "DJ_JIT_FAST", "DG_SOME_LONG_NAME_IN_PIECES", "DG_JIT_DEBUG"]
    assert list(filter(library.reads, [*read, "DG_API_KEY", "DG_TIL", "DG_JIT_CACHE_DIR_KEY"])) == read


@pytest.mark.quick
def test_a_later_builds_variable_survives_where_that_build_is_missing():
    [(_, manifest)] = archived(ARCHIVE)[1]
    later = replace(manifest, fingerprint=replace(manifest.fingerprint, variables={"DG_TILE": "8"}))
    assert MANIFESTS.decode(MANIFESTS.encode(later)) == later


@pytest.mark.quick
def test_a_stored_secret_is_neither_shown_nor_shipped(tiny, tmp_path):
    store_secrets(tiny)
    for options in ([], ["--json"]):
        done = cli("status", "--cache-dir", tiny, *options).ok()
        assert "hunter2" not in done.out + done.err and "DG_API_KEY" in done.out
    cli("export", tmp_path / "out", "--cache-dir", tiny).ok()
    assert b"hunter2" not in gzip.decompress((tmp_path / "out").read_bytes())
    assert archived(tmp_path / "out") == archived(ARCHIVE)
    assert "hunter2" not in cli("prune", "--unused", "--cache-dir", tiny).ok().out
    assert not has_secret(tiny) and held_by(collect(Cache(tiny))) == archived(ARCHIVE)


def test_a_manifest_with_a_secret_saves_discovery_and_is_then_cleaned(baked_here, tmp_path):
    cache = shutil.copytree(baked_here, tmp_path / "jit")
    clean, stored = manifest_of(cache), store_secrets(cache)
    no_discovery = {"NVCC_CCBIN": "none"}
    script = f'mount -o remount,ro,bind "$CACHE" && "$PYTHON" -m dgprecompile {" ".join(TINY)} --cache-dir "$CACHE"'
    assert "0 compiled, 2 cached" in in_a_mount(cache, '--bind "$CACHE"', script, no_discovery).ok().out

    contents = collect(Cache(cache))
    as_stored = SimpleNamespace(folder="manifests", file_name=lambda path: path.name, encode=Path.read_bytes)
    with (tmp_path / "old.tar.gz").open("wb") as file:
        archive.pack(replace(contents, records=[(as_stored, stored)]), file)
    cli("import", tmp_path / "old.tar.gz", "--cache-dir", tmp_path / "imported").ok()
    assert not has_secret(tmp_path / "imported")

    cli(*TINY, "--cache-dir", cache, env={**no_discovery, **SECRETS}).ok()
    assert manifest_of(cache) == clean and not has_secret(cache)


@pytest.mark.quick
def test_a_damaged_manifest_fails_status_and_keeps_its_kernels(tiny):
    path = manifest_of(tiny)
    path.write_text(path.read_text().replace('"format": 1', '"format": 3'))
    cli("status", "--cache-dir", tiny).failed(1, "is damaged")
    cli("prune", "--unused", "--cache-dir", tiny).failed(1, "cannot tell")
    assert cli("prune", "--json", "--cache-dir", tiny).ok().json["removed"] == 1
    cli("prune", "--unused", "--cache-dir", tiny).failed(1, f"{path}.damaged", "Bake its deployment again")
    cli("import", "--force", ARCHIVE, "--cache-dir", tiny).ok()
    cli("prune", "--unused", "--cache-dir", tiny).ok()
    assert (len(entries(tiny)), list(path.parent.iterdir())) == (2, [manifest_of(tiny)])


PRUNE_FOR_EVER = """
import contextlib, sys
from dgprecompile import cli
while True:
    with contextlib.suppress(SystemExit):
        cli.main(["prune", "--cache-dir", *sys.argv[1:]])
"""


@pytest.mark.parametrize("options", [[], ["--unused"]])
@pytest.mark.quick
def test_prune_spares_running_writers(options, tiny, tmp_path):
    """Each round starts with kernels that no manifest names, as a killed bake leaves them."""
    contents, cache, chance = archive.unpack(ARCHIVE, tmp_path / "unpacked"), Cache(tiny), random.Random(0)
    command = [sys.executable, "-c", PRUNE_FOR_EVER, tiny, *options]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as pruner:
        try:
            for _ in range(100):
                assert os.read(pruner.stdout.fileno(), 1 << 16)  # a prune has ended, and the next begins
                manifest_of(tiny).unlink()
                time.sleep(chance.uniform(0, 0.003))
                with Writer(cache) as writer:
                    for entry, health in contents.artifacts.items():
                        writer.copy(entry, health, cache.own(entry.name))
                    time.sleep(0.003)
                    writer.save(*contents.records[0])
                assert os.read(pruner.stdout.fileno(), 1 << 16)
                assert len(entries(tiny)) == 2
        finally:
            pruner.kill()


@pytest.mark.quick
def test_export_counts_the_kernels_that_it_lacks(tiny, tmp_path):
    shutil.rmtree(entries(tiny)[0])
    done = cli("export", tmp_path / "out", "--cache-dir", tiny, "--json").ok()
    assert "lacks 1 kernel " in done.err and done.json["missing"] == 1


@pytest.mark.quick
def test_export_refuses_a_source_that_import_would(tiny, tmp_path):
    (entries(tiny)[0] / "dgprecompile.json").unlink()
    (entries(tiny)[0] / "kernel.cu").write_text("other")
    cli("export", tmp_path / "out", "--cache-dir", tiny).failed(1, "not the source")


@pytest.mark.quick
def test_a_checksum_of_a_later_format_is_still_checked(tiny, tmp_path):
    checksum, cubin = (entries(tiny)[0] / name for name in ("dgprecompile.json", "kernel.cubin"))
    checksum.write_text(checksum.read_text().replace('"format": 1', '"format": 3'))
    cli("status", "--cache-dir", tiny).ok()
    data = bytearray(cubin.read_bytes())
    data[len(data) // 2] ^= 1
    cubin.write_bytes(data)
    cli("export", tmp_path / "out", "--cache-dir", tiny).failed(1, "does not match its checksum")
    checksum.write_text('{"format": 3}')
    cli("status", "--cache-dir", tiny).failed(1, "cannot check")


def test_an_nvcc_that_is_too_old_is_a_miss(tiny, tmp_path):
    env = fake_nvcc(tmp_path, version="echo release 11.8, V11.8.89")
    cli("status", "--cache-dir", tiny, env=env).failed(1, "will not be hit here: nvcc: release 11.8")
    cli("import", ARCHIVE, "--cache-dir", tmp_path / "new", env=env).failed(3, "release 11.8")
    assert "not compared" in cli("status", "--cache-dir", tiny, env={"CUDA_HOME": tmp_path / "none"}).ok().out


def test_verify_names_a_manifest_that_lacks_a_kernel(baked_here, tmp_path):
    cache = shutil.copytree(baked_here, tmp_path / "jit")
    lost, path = entries(cache)[-1], manifest_of(cache)
    shutil.rmtree(lost)
    rewrite(path, lambda body: body["shapes"][0]["kernels"].pop(lost.name))
    cli("verify", *TINY, "--cache-dir", cache).failed(1, f"{path} does not list 1 of", "delete that file")
    path.unlink()
    assert cli(*TINY, "--cache-dir", cache, "--json").ok().json["compiled"] == 1


def test_entries_are_adopted_once_and_only_in_the_first_root(baked_here, tmp_path):
    if jit() != "new":
        pytest.skip("only the new JIT reads several roots")
    second = shutil.copytree(baked_here, tmp_path / "b")
    for entry in entries(second):
        (entry / "dgprecompile.json").unlink()
    roots = [f"{tmp_path / 'a'}:{second}", second, second]
    assert [cli(*TINY, "--json", "--cache-dir", each).ok().json["adopted"] for each in roots] == [0, 2, 0]
    assert not (tmp_path / "a").exists()
