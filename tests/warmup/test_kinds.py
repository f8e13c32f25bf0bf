import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import engine_python, jit, program
from warmup import KINDS, Shape, Target, load_bytes, memory_bytes, recorded, under_its_kind

HOPPER, BLACKWELL = Target(9, 132), Target(10, 148)


def check_executors(seen, rejected):
    assert seen["rejected"] == rejected
    # The newer builds hand dense BF16 products to cuBLASLt.
    assert all(count > 0 for kind, count in seen["kernels"].items() if kind != "bf16_normal")
    assert set(seen["kernels"]) | set(rejected) == set(KINDS) - {"recorded"}
    assert seen["only_served"] == [], "serving reaches a kernel that the sweep's layout does not"
    assert seen["buffer_matters"] == [], "a masked kernel depends on the size of its buffers"
    assert seen["memory"] == dict.fromkeys(seen["memory"], 0), "bytes that the planner did not count"


@pytest.mark.stack
@pytest.mark.parametrize("gpu", ["h200", "b200"])
def test_every_kind_calls_deep_gemm_with_exactly_the_planned_memory(gpu, dry, tmp_path):
    seen = program("executors", "sglang", gpu, tmp_path, env=dry(gpu), python=sys.executable)
    on_hopper = [*(["block32"] if jit() == "old" else []), "fp4_contiguous", "fp4_masked"]
    check_executors(seen, [*(on_hopper if gpu == "h200" else []), "mxfp8_einsum"])
    assert seen["bounded_is_another_kernel"]


@pytest.mark.parametrize("gpu", ["h200", "b200"])
def test_every_kind_calls_vllms_copy(gpu, dry, tmp_path):
    seen = program("executors", "vllm", gpu, tmp_path, env=dry(gpu), python=engine_python("vllm"))
    check_executors(seen, ["block32", "fp4_contiguous", "fp4_masked", "mxfp8_einsum"] if gpu == "h200" else [])


@pytest.mark.quick
def test_memory_of_a_dense_product():
    a, a_scales, transposed = 5 * 256, 5 * 2 * 4, 8 * 2 * 4
    b, b_scales, out = 192 * 256, 2 * 2 * 4, 5 * 192 * 2
    assert memory_bytes(Shape("normal", 192, 256), 5) == a + a_scales + transposed + b + b_scales + out


@pytest.mark.quick
def test_masked_buffers_do_not_grow_with_expected_m():
    shape = Shape("masked", 4096, 7168, 32)
    assert memory_bytes(shape, 1) == memory_bytes(shape, 16384) < 1 << 30
    assert load_bytes(shape, 16384, *HOPPER) < 70 << 20


@given(
    st.sampled_from(["normal", "contiguous", "masked", "einsum", "mxfp8_einsum", "bf16_contiguous", "fp4_contiguous"]),
    st.sampled_from([HOPPER, BLACKWELL]),
    st.sampled_from(["rows", "served"]),
    st.booleans(),
    st.integers(1, 5000),
    st.integers(1, 5000),
)
@pytest.mark.quick
def test_a_recorded_call_at_another_m_is_the_call_at_that_m(kind, target, layout, psum, seen_m, other_m):
    shape = Shape(kind, 256, 1024, 1 if kind == "normal" else 3, psum=psum and "contiguous" in kind)
    seen, other = (KINDS[kind].call(shape, m, layout, target) for m in (seen_m, other_m))
    kwargs = {name: recorded.encode(value) for name, value in seen.kwargs.items()}
    line = {"function": seen.function, "args": recorded.encode(seen.args), "kwargs": kwargs, "settings": {}}
    template, m = recorded.to_shape(line)
    assert m == seen_m
    assert KINDS["recorded"].call(template, other_m, "served", target)[:3] == other[:3]


@pytest.mark.quick
@pytest.mark.parametrize(
    "shape",
    [
        Shape("logits", 64, 128),
        Shape("logits", 64, 128, style="bounded"),
        Shape("logits", 64, 128, style="vllm-bf16"),
        Shape("einsum", 1024, 4096, 2),
        Shape("mxfp8_einsum", 1024, 4096, 2),
    ],
)
def test_calls_of_one_function_that_are_different_kernels_are_told_apart(shape):
    assert under_its_kind(shape, BLACKWELL) == shape
