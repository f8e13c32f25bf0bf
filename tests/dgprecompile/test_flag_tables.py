"""A flag changes kernels, is known not to, or is unknown."""

import pytest

from dgprecompile import plan
from dgprecompile.engines import ENGINES
from dgprecompile.engines.given_flags import defaults_of, plain
from dgprecompile.planning import planner
from tests.support import cli, engine_python, program

V3 = "deepseek-ai/DeepSeek-V3"


@pytest.mark.quick
def test_an_unknown_flag_is_not_called_harmless(tmp_path):
    words = [
        "--allow-empty",
        "--",
        "VLLM_USE_DEEP_GEMM=0",
        "vllm",
        "serve",
        V3,
        "--port=1",
        "--brand-new",
        "--model-impl=x",
    ]
    done = cli("bake", "--json", "--cache-dir", tmp_path, *words).failed(1)
    assert done.json["ignored_flags"] == ["--port", "--brand-new", "--model-impl"]
    assert done.json["unchecked"] == ["--brand-new", "--model-impl"]
    assert "change no kernel: --port\n" in done.err and "may change kernels: --brand-new --model-impl\n" in done.err


@pytest.mark.quick
def test_a_quantization_that_only_names_the_checkpoints_is_harmless():
    assert plan(V3, "--quantization fp8", engine="sglang", gpu="h200").unchecked == ()


@pytest.mark.parametrize(("version", "said"), [(None, False), ("0.5.23.post1", False), ("0.5.2", True), ("9.0", True)])
@pytest.mark.quick
def test_a_release_that_the_rules_were_not_checked_against(version, said, monkeypatch):
    monkeypatch.setattr(planner, "engine_version", lambda name: version)
    unchecked = plan(V3, "--tp 8", engine="sglang", gpu="h200").unchecked
    assert [line.startswith(f"SGLang {version} is installed") for line in unchecked] == [True] * said


@pytest.mark.parametrize("name", ENGINES)
def test_the_tables_agree_with_the_engines_own_parser(name):
    seen, known = program("engine_flags", name, python=engine_python(name)), ENGINES[name].flags.known()
    assert ENGINES[name].release_doubt(seen["version"]) is None
    counts = {
        flag: {0: "none", None: "one", "?": "one"}.get(nargs, "many")
        for flag, nargs in seen["flags"].items()
        if flag not in ("-h", "--help")
    }
    assert {flag: known.values.get(flag) or known.values.get(flag.replace("--no-", "--")) for flag in counts} == counts
    for flag in ENGINES[name].flags.table().values():
        assert {counts[spelling] == "none" for spelling in flag.spellings if spelling in counts} <= {
            flag.kind == "bool"
        }
        offered = {choice for spelling in flag.spellings for choice in seen["choices"].get(spelling, ())}
        assert not flag.choices or offered <= set(flag.choices)
    assert known.unchecked <= known.values.keys()

    places = {}
    for flag, (place, _) in seen["stored"].items():
        places.setdefault(known.same.get(flag, flag), set()).add(place)
    assert [flag for flag in places if len(places[flag]) > 1] == [], "two flags are taken for one"
    spellings = [place for flag, [place] in places.items() if counts.get(flag, "none") != "none"]
    assert len(spellings) == len(set(spellings)), "one flag is taken for two"
    for flag, value in defaults_of(ENGINES[name].flags(), seen["version"]).items():
        if flag in seen["stored"]:
            place, default = seen["stored"][flag]
            is_opposite = flag.startswith("--enable-") and place.startswith("disable_")
            assert value == (not default if is_opposite else plain(default) if isinstance(default, str) else default)
