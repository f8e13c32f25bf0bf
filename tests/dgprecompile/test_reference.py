"""The planner against shapes read off SGLang 0.5.23's own model classes."""

import json

import pytest

from dgprecompile import InputError, plan
from dgprecompile.models.builtin import BUILT_IN
from tests.dgprecompile.configs import DEEPEP, OTHER_MODELS, found, write
from tests.support import ROOT, SHARED, needs_shared

pytestmark = pytest.mark.quick

ROWS = [row for row in (ROOT / "tests" / "data" / "sglang-shapes.txt").read_text().splitlines() if row[0] != "#"]


@pytest.mark.parametrize("row", ROWS, ids=lambda row: " ".join(row.split(" | ")[:3]))
def test_planned_shapes_are_the_real_ones(row, tmp_path):
    name, gpu, flags, deep_gemm, triton = (cell.strip() for cell in row.split("|"))
    options = {"model": write(tmp_path, {**BUILT_IN, **OTHER_MODELS}[name]), "gpu": gpu, "engine": "sglang"}
    if deep_gemm == "refused":
        with pytest.raises(InputError, match=r"192 wide .* block of 128.* --ep"):
            plan(flags=flags, **options)
        return
    kinds = {1: ["normal"], 2: ["contiguous", "masked"]}
    expected = {f"{kind}:{weight}" for weight in deep_gemm.split() for kind in kinds[weight.count("x")]}
    planned = found(plan(flags=flags, **options, allow_empty=True), "normal", "contiguous", "masked")
    assert {shape.split()[0] for shape in planned} == expected

    # Forcing DeepGEMM's runner shows the experts that went to Triton.
    if triton:
        forced = plan(flags=f"{flags} --moe-runner-backend deep_gemm", **options)
        assert found(forced, "masked") == {f"masked:{weight}" for weight in triton.split()}


@needs_shared
@pytest.mark.parametrize("name", [name for name in BUILT_IN if "R1" not in name])
@pytest.mark.parametrize("flags", ["--tp 4 --chunked-prefill-size -1", DEEPEP])
def test_built_in_models_plan_like_their_configs(name, flags):
    config = SHARED / "models" / f"{name.replace('/', '--')}.json"
    assert plan(name, flags, gpu="b200").shapes == plan(config, flags, gpu="b200").shapes


@needs_shared
@pytest.mark.parametrize("name", [name for name in BUILT_IN if "R1" not in name])
def test_built_in_models_hold_all_that_serving_reads_of_their_configs(name):
    real = json.loads((SHARED / "models" / f"{name.replace('/', '--')}.json").read_text())
    real["torch_dtype"] = real.pop("dtype", None) or real["torch_dtype"]
    ours = dict(BUILT_IN[name])
    sections = real.pop("quantization_config"), ours.pop("quantization_config")
    assert all(sections[0].get(key) == sections[1].get(key) for key in ("activation_scheme", "scale_fmt"))
    unused = ("auto_map", "attention_dropout", "ep_size", "initializer_range", "max_window_layers", "pretraining_tp")
    unused += ("router_aux_loss_coef", "transformers_version", "use_cache")
    differing = {key for key, value in real.items() if ours.get(key) != value and (value or key in ours)}
    assert differing <= set(unused) and ours.keys() - real.keys() <= {"attention_bias"}
