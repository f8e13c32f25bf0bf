"""A cache remembers how its bakes ended, and one that failed is not shipped."""

import json
import shutil
import signal
import subprocess
import sys

import pytest

from tests.support import SMALL, TINY, cli, entries, fake_nvcc, forbidden_nvcc, snapshot


def states(cache):
    return sorted(json.loads(path.read_text())["state"] for path in (cache / "dgprecompile" / "bakes").iterdir())


def test_a_failed_bake_is_shipped_only_on_request(cache, tmp_path):
    where, file = ["--cache-dir", cache], tmp_path / "archive"
    cli(*TINY, "--brand-new", *where).failed(1)
    assert states(cache) == ["failed", "whole"]
    cli("status", *where).failed(1, "normal:256x512 for sm90:132 failed", "--brand-new")
    cli("export", file, *where).failed(1, "failed", "Nothing was exported")
    assert not file.exists()

    cli("export", file, "--allow-partial", *where).ok()
    cli("import", file, "--force", "--cache-dir", tmp_path / "new").failed(1, "failed", "Nothing was imported")
    assert not (tmp_path / "new").exists()
    cli("import", file, "--allow-partial", "--cache-dir", tmp_path / "new").ok()
    assert states(tmp_path / "new") == ["failed", "whole"]

    cli(*TINY, "--brand-new", "--allow-partial", *where).ok()
    assert states(cache) == ["partial", "whole"] and "is partial" in cli("status", *where).ok().out
    cli("export", file, *where).ok()
    cli(*TINY, *where).ok()
    before = snapshot(cache)
    cli(*TINY, *where).ok()
    assert states(cache) == ["whole", "whole"] and snapshot(cache) == before


def test_a_bake_that_breaks_or_is_killed_has_failed(cache, tmp_path):
    options = ["--shape=normal:256x1024", "--max-m=16", "--gpu=h200", "--cache-dir", str(cache)]
    command = [sys.executable, "-m", "dgprecompile", *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as bake:
        assert "discover" in bake.stderr.readline()
        bake.send_signal(signal.SIGKILL)
    cli("export", tmp_path / "archive", "--cache-dir", cache).failed(1, "failed: it did not finish")
    cli(*options, env=forbidden_nvcc(tmp_path)).failed(1)
    cli("export", tmp_path / "archive", "--cache-dir", cache).failed(1, "the compiler is forbidden")


def test_shards_are_shipped_and_a_whole_bake_replaces_their_records(baked, cache, tmp_path):
    shutil.rmtree(cache / "dgprecompile" / "bakes")
    shutil.rmtree(cache / "dgprecompile" / "manifests")
    cli(*SMALL, "--shard=1/2", "--cache-dir", cache).ok()
    cli(*SMALL, "--shard=2/2", "--cache-dir", cache).ok()
    assert states(cache) == ["shard", "shard"]
    lost = shutil.move(entries(cache)[0], tmp_path)
    assert "warning" not in cli("export", tmp_path / "archive", "--cache-dir", cache).ok().err

    shutil.move(lost, cache / "cache")
    cli(*SMALL, "--cache-dir", cache).ok()
    assert states(cache) == ["whole"]
    shutil.rmtree(entries(cache)[0])
    cli("export", tmp_path / "archive", "--cache-dir", cache).failed(1, "has lost 1 of its kernels")


def test_a_damaged_record_is_not_taken_for_a_whole_bake(cache, tmp_path):
    [record] = (cache / "dgprecompile" / "bakes").iterdir()
    record.write_text(record.read_text().replace("whole", "shard"))
    cli("status", "--cache-dir", cache).failed(1, f"{record} is damaged")
    cli("export", tmp_path / "archive", "--cache-dir", cache).failed(1, f"{record} is damaged")
    cli(*SMALL, "--cache-dir", cache).ok()
    assert states(cache) == ["whole"]


@pytest.mark.quick
def test_the_status_of_no_cache_is_not_0(tmp_path):
    cli("status", "--cache-dir", tmp_path / "none").failed(1, "does not exist")
    assert cli("status", "--cache-dir", tmp_path, "--json").failed(1, "holds no kernels").json["kernels"] == 0


def test_the_status_of_a_cache_that_will_not_be_hit_is_not_0(baked, tmp_path):
    env = fake_nvcc(tmp_path, version="echo release 13.9, V13.9.1")
    cli("status", "--cache-dir", baked, env=env).failed(1, "nothing in this cache will be hit here")
