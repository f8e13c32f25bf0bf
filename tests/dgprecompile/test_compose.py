"""Docker Compose files."""

import json

import pytest

from dgprecompile import InputError
from dgprecompile.models.builtin import BUILT_IN
from dgprecompile.planning.fleet import read_fleets
from dgprecompile.planning.fleet.compose_variables import interpolated, read_env_file
from dgprecompile.planning.fleet.entry import Budget
from tests.dgprecompile.fleets import QWEN, fleet, summary

pytestmark = pytest.mark.quick

TP2 = f"vllm: {QWEN} --tp 2"
IN_A_SHELL = {"entrypoint": "bash -c", "command": [f"vllm serve {QWEN} -tp $$SIZE"]}


@pytest.mark.parametrize(
    "service",
    [
        {"image": "vllm/vllm-openai:${TAG:-latest}", "command": f"--model {QWEN}\n-tp ${{UNSET:-2}} --port ${{PORT}}"},
        {"entrypoint": ["vllm", "serve"], "command": [QWEN, "-tp", "${TWO}"]},
        IN_A_SHELL | {"environment": {"SIZE": 2, "HF_TOKEN": None}, "env_file": "four.env"},
        IN_A_SHELL | {"environment": ["SIZE=$TWO", "VLLM_API_KEY"]},
        IN_A_SHELL | {"env_file": ["four.env", {"path": "two.env"}, {"path": "none", "required": False}, "token.env"]},
        IN_A_SHELL | {"env_file": "made.env", "environment": {"OWN": 2}},
        {"extends": {"file": "in/base.yaml", "service": "base"}, "environment": ["OTHER=1"]},
    ],
)
def test_a_service(service, tmp_path):
    (tmp_path / "in").mkdir()
    files = {".env": "TWO=2", "four.env": "SIZE=4", "two.env": "SIZE=2", "in/own.env": "SIZE=2"}
    files["made.env"] = "SIZE=${OWN:-4}"
    files["in/base.yaml"] = json.dumps({"services": {"base": IN_A_SHELL | {"env_file": "own.env"}}})
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    read = fleet(tmp_path, [{"services": {"chat": service, "proxy": {"image": "proxy"}}}])
    assert (summary(read), read.plans[0].name, len(read.skipped)) == ([TP2], "chat", 1)


@pytest.mark.parametrize(
    ("service", "named"),
    [
        ({"environment": ["VLLM_USE_DEEP_GEMM"]}, "VLLM_USE_DEEP_GEMM"),
        ({"environment": {"VLLM_USE_DEEP_GEMM": "${UNSET}"}}, "VLLM_USE_DEEP_GEMM"),
        ({"env_file": "tuning.env"}, "tuning.env"),
        ({"command": f"vllm serve {QWEN} -tp 2 $EXTRA_FLAGS"}, "EXTRA_FLAGS"),
    ],
)
def test_what_cannot_be_known(service, named, tmp_path):
    read = fleet(
        tmp_path, [{"services": {"chat": {"command": f"vllm serve {QWEN} -tp 2"} | service}}], allow_partial=True
    )
    assert [named in line for line in summary(read)] == [False, True]


@pytest.mark.parametrize(
    ("service", "phrase"),
    [
        ({"image": "ours", "gpus": "all"}, "asks for GPUs"),
        ({"deploy": {"resources": {"reservations": {"devices": [{"capabilities": ["gpu"]}]}}}}, "asks for GPUs"),
        ({"extends": "chat"}, "in a circle"),
        ({"command": "vllm serve ${A/b/c}"}, "Compose does not read"),
        ({"command": "vllm serve 'a"}, "never closed"),
    ],
)
def test_bad_services(service, phrase, tmp_path):
    with pytest.raises(InputError, match=f"chat: .*{phrase}"):
        fleet(tmp_path, [{"services": {"chat": service}}])


def test_the_override_file_and_mounted_files_count(tmp_path):
    (tmp_path / "models" / "m").mkdir(parents=True)
    (tmp_path / "models" / "m" / "config.json").write_text(json.dumps(BUILT_IN[QWEN]))
    (tmp_path / "compose.yaml").write_text("""name: shop\nservices:
      chat:
        command: vllm serve other
        environment: {VLLM_CACHE_ROOT: /k, TRITON_CACHE_DIR: /t}
        volumes: ["./models:/weights:ro"]""")
    (tmp_path / "compose.override.yaml").write_text("""services:
      chat:
        command: vllm serve /weights/m -tp 2
        environment: {TRITON_CACHE_DIR: !reset null}
        ports: !override []""")
    [made] = read_fleets([tmp_path / "compose.yaml"], {"gpu": "h200"}).plans
    assert (made.name, made.deployment, made.cache_variables) == (
        "shop/chat",
        f"vllm: {tmp_path}/models/m --tp 2",
        (("VLLM_CACHE_ROOT", "/k"),),
    )


def test_interpolation():
    cases = {
        "$A ${A}x $$A $ $1 }": "1 1x $A $ $1 }",
        "${E:-d}|${E-d}|${U-d}|${A:+r}|${E:+r}|${E+r}": "d||d|r||r",
        "${U:-${V:-$A}} ${U:-{a:{}}}": "1 {a:{}}",
        "$U ${U:?give it} ${A:?give it}": "${U} ${U} 1",
    }
    assert {text: interpolated(text, {"A": "1", "E": ""}, Budget()) for text in cases} == cases


def test_a_file_of_variables(tmp_path):
    lines = ["# note", "A=1 # note", "export B=a#b", "C='$A\\'s'", 'D="$A\\t\\"\n" # note', "E=", "GIVEN", "UNSET"]
    (tmp_path / "e").write_text("\n".join(lines))
    expected = {"A": "1", "B": "a#b", "C": "$A's", "D": '1\t"\n', "E": "", "GIVEN": "g"}
    assert read_env_file(tmp_path / "e", {"GIVEN": "g"}, Budget()) == expected
