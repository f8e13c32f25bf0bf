"""A misspelt option or switch is never passed over in silence."""

import sys

import pytest

from dgprecompile.core import switches
from dgprecompile.engines import ENGINES
from tests.dgprecompile.in_process import main
from tests.support import cli

pytestmark = pytest.mark.quick

QWEN = ["--gpu=h200", "--model", "Qwen/Qwen3-32B-FP8"]


@pytest.mark.parametrize(
    ("words", "phrase"),
    [
        ("bake --all-jit", "Did you mean --all-jits?"),
        ("bake --all_jits", "Did you mean --all-jits?"),
        ("bake -all-jits", "Did you mean --all-jits?"),
        ("verify --from-engin", "Did you mean --from-engine?"),
        ("plan --no-from", "Did you mean --no-from-engine?"),
        ("bake --remot=folder", "Did you mean --remote?"),
        ("bake --remote-readonly", "Did you mean --remote-read-only?"),
        ("bake --dry-run", "is an option of another command, not of `bake`"),
        ("bake --remote me:hunter2@host/kernels", "has no scheme"),
        ("bake --remote s3://me:hun/ter2@bucket/kernels", "holds credentials"),
    ],
)
def test_near_misses(words, phrase, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "ter2" not in main(*words.split(), "--gpu=h200", "--model=/nowhere").failed(2, phrase).err
    assert list(tmp_path.iterdir()) == []


def test_a_new_flag_of_the_server_is_no_near_miss():
    assert main("plan", "--json", *QWEN, "--brand-new").ok().json["unchecked"] == ["--brand-new"]


@pytest.mark.parametrize("engine", ENGINES.values(), ids=ENGINES)
def test_no_flag_of_an_engine_is_taken_for_one(engine):
    flags = sorted(engine.flags.real() - {"--help"})
    assert "nor a flag of an engine" not in (said := main("plan", *flags, "--gpu=h200").err)
    assert "is an option of" not in said


def test_run_leaves_a_servers_own_help_flag_alone():
    assert cli("run", sys.executable, "-c", "import sys; print(sys.argv[1:])", "-h").ok().out == "['-h']\n"
    assert "Usage: dgprecompile run" in main("run", "-h").ok().out


def test_a_server_warns_of_a_misspelt_switch_and_takes_the_safe_value(monkeypatch, caplog):
    monkeypatch.setenv("DGPRECOMPILE_STRICT", "ture")
    monkeypatch.setenv("DGPRECOMPILE_REMOTE_READ_ONLY", "flase")
    monkeypatch.setenv("DGPRECOMPILE_DEBUG", " True ")
    assert (switches.is_strict(), switches.store_is_read_only(), switches.is_debugging()) == (False, True, True)
    assert not switches.is_strict() and caplog.messages == [
        "DGPRECOMPILE_STRICT is 'ture'; expected 1 or 0. It is taken as 0.",
        "DGPRECOMPILE_REMOTE_READ_ONLY is 'flase'; expected 1 or 0. It is taken as 1.",
    ]
