"""A program written against a release keeps working. tests/data/RELEASE holds what that release showed."""

import configparser
import json
import pkgutil
import sys

import pytest

from tests.release.answers import answers
from tests.release.surface import broken, surface
from tests.support import RELEASED, ROOT, cli, run

ENTRY_POINTS = {
    "console_scripts": "dgprecompile.cli:main",
    "sglang.srt.plugins": "dgprecompile.launch.sglang_plugin:register",
    "vllm.general_plugins": "dgprecompile.launch.vllm_plugin:register",
}


def released(name):
    return json.loads((RELEASED / name).read_text())


@pytest.mark.quick
def test_every_name_signature_command_and_option_is_kept():
    assert broken(released("surface.json"), surface()) == []


def test_every_json_key_and_exit_status_is_kept(tmp_path):
    assert broken(released("answers.json"), answers(tmp_path)) == []


@pytest.mark.parametrize(
    ("now", "is_broken"),
    [
        (["a positional_or_keyword", "b keyword_only 1", "c keyword_only None"], False),
        (["a positional_or_keyword", "b keyword_only 1", "c keyword_only"], True),
        (["c positional_or_keyword 0", "a positional_or_keyword", "b keyword_only 1"], True),
        (["a positional_or_keyword", "b keyword_only 2"], True),
        (["a positional_or_keyword"], True),
    ],
)
@pytest.mark.quick
def test_only_an_optional_addition_is_no_break(now, is_broken):
    before = {"f": {"parameters": ["a positional_or_keyword", "b keyword_only 1"]}}
    assert broken(before, {"f": {"parameters": now}, "g": {}}) == ["/f/parameters"] * is_broken
    assert broken(before, {}) == ["/f"]


@pytest.mark.quick
def test_public_names_import_without_side_effects():
    imports = "; ".join("from {} import {}".format(*name.split(".")) for name in released("surface.json")["names"])
    script = f"import os, sys; old = dict(os.environ); {imports}; print(os.environ == old, 'torch' in sys.modules)"
    assert run(sys.executable, "-c", script).ok().out == "True False\n"


@pytest.mark.parametrize(("group", "target"), ENTRY_POINTS.items())
@pytest.mark.quick
def test_entry_points(group, target):
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    assert setup["options.entry_points"][group].strip() == f"dgprecompile = {target}"
    assert callable(pkgutil.resolve_name(target))


@pytest.mark.quick
def test_the_plugins_variables(monkeypatch):
    from dgprecompile.launch import launcher

    assert (launcher.max_m(), launcher.launch_options()) == (None, {"memory_budget": None, "timeout": 1800})
    for name, value in {"MAX_M": "16", "MEMORY_BUDGET": "1GiB", "TIMEOUT": "5"}.items():
        monkeypatch.setenv(f"DGPRECOMPILE_{name}", value)
    assert (launcher.max_m(), launcher.launch_options()) == (16, {"memory_budget": 1 << 30, "timeout": 5})


def test_the_debug_variable(tmp_path):
    options = ["--shape=bf16_masked:256x512x2", "--max-m=1", "--no-batch", "--cache-dir", tmp_path]
    assert "with DeepGEMM's own command" in cli(*options, env={"DGPRECOMPILE_DEBUG": 1}).ok().err
