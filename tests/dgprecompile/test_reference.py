"""The planner against shapes read off SGLang 0.5.23's own model classes."""

import json

import pytest

from dgprecompile import InputError, plan
from dgprecompile.models.builtin import BUILT_IN
from tests.dgprecompile.configs import BLOCK_FP8, DEEPEP, write
from tests.support import SHARED, needs_shared

pytestmark = needs_shared

_FILE = SHARED / "reference" / "sglang-shapes.json"
DEPLOYMENTS = json.loads(_FILE.read_text()) if _FILE.exists() else []
KEPT_IN_BF16 = ["in_proj_ba", "in_proj_a", "in_proj_b", "conv1d", "gate", "shared_expert_gate", "visual", "lm_head"]


@pytest.mark.parametrize("real", DEPLOYMENTS, ids=lambda real: f"{real['config']} {real['flags']} {real['gpu']}")
def test_planned_shapes_are_the_real_ones(real, tmp_path):
    name, _, synthetic = real["config"].partition("+")
    config = json.loads((SHARED / "models" / f"{name}.json").read_text())
    if synthetic:
        config["quantization_config"] = {**BLOCK_FP8, "modules_to_not_convert": KEPT_IN_BF16}
    arguments = {"model": write(tmp_path, config), "flags": real["flags"], "gpu": real["gpu"], "engine": "sglang"}
    if "refused" in real:
        with pytest.raises(InputError, match=r"192 wide .* block of 128.* --ep"):
            plan(**arguments)
        return
    expected = set()
    for layer in real["layers"]:
        kinds = ("contiguous", "masked") if layer["grouped"] else ("normal",)
        if layer["backend"].startswith(("deepgemm", "deep_gemm")):
            expected |= {(kind, layer["n"], layer["k"], layer["groups"]) for kind in kinds}
    shapes = plan(**arguments, allow_empty=True).requests
    assert {(s.kind, s.n, s.k, s.groups) for s in shapes if s.kind in ("normal", "contiguous", "masked")} == expected

    # Forcing DeepGEMM's runner shows the experts that went to Triton.
    triton = {(x["n"], x["k"], x["groups"]) for x in real["layers"] if x["backend"] == "triton"}
    if triton:
        arguments["flags"] += " --moe-runner-backend deep_gemm"
        assert {(s.n, s.k, s.groups) for s in plan(**arguments).requests if s.kind == "masked"} == triton


@pytest.mark.parametrize("name", [name for name in BUILT_IN if "R1" not in name])
@pytest.mark.parametrize("flags", ["--tp 4 --chunked-prefill-size -1", DEEPEP])
def test_built_in_models_plan_like_their_configs(name, flags):
    config = SHARED / "models" / f"{name.replace('/', '--')}.json"
    assert plan(name, flags, gpu="b200").shapes == plan(config, flags, gpu="b200").shapes
