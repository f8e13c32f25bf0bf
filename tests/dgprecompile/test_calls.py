"""A call is the same thing whether a rule gave it or it was seen."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dgprecompile.core.calls import CallSet, GemmCall
from dgprecompile.core.gpus import KNOWN
from dgprecompile.core.variables import Variables
from dgprecompile.engines import ENGINES
from dgprecompile.engines.engine import Deployment
from dgprecompile.engines.flag_reader import parse_flags
from dgprecompile.models.families import describe
from dgprecompile.models.model import Model
from dgprecompile.models.quantization import read_quantization
from dgprecompile.models.source import load_config
from dgprecompile.tracing.recording import read_recording
from tests.dgprecompile.configs import DEEPEP
from tests.support import RELEASED
from warmup import KINDS, Shape, recorded

pytestmark = pytest.mark.quick

H200 = KNOWN["h200"]


def by_rules(engine, name, flags, gpu=H200, **variables):
    config, server = load_config(f"deepseek-ai/DeepSeek-{name}"), ENGINES[engine]
    model = Model(config, describe(config), read_quantization(config))
    return server.part("rules").calls_of(Deployment(None, model, parse_flags(server, flags), Variables(variables), gpu))


def as_seen(call, m, gpu):
    """As the recorder would have written it."""
    kind = KINDS[call.shape.kind]
    made = kind.call(call.shape, m, "served", gpu.target)
    kwargs = {name: recorded.encode(value) for name, value in made.kwargs.items()}
    line = {"function": made.function, "args": recorded.encode(made.args), "kwargs": kwargs}
    return GemmCall(made.function, recorded.to_shape({**line, "settings": kind.settings(call.shape)})[0], m)


@given(
    st.sampled_from([("sglang", f"{DEEPEP} --enable-two-batch-overlap"), ("vllm", "-tp 4 --moe-backend deep_gemm")]),
    st.sampled_from(["V3", "V3.2", "V4-Flash"]),
    st.sampled_from([H200, KNOWN["b200"]]),
    st.data(),
)
def test_a_planned_call_is_recognised_when_it_is_seen(deployment, name, gpu, data):
    planned = by_rules(deployment[0], name, deployment[1], gpu)
    call = data.draw(st.sampled_from(planned.calls))
    top = max(other.max_m for other in planned.calls)
    within, beyond = (as_seen(call, m, gpu) for m in (data.draw(st.integers(1, call.max_m)), top + 1))
    assert (CallSet(gpu, [within, beyond]) - planned).calls == [beyond]


def test_a_recording_less_a_plan_is_what_the_plan_lacks():
    dense, masked = read_recording(RELEASED / "recording.jsonl").calls
    seen, planned = CallSet(H200, [dense, masked]), CallSet(H200)
    planned.add("dense", Shape("normal", 384, 512), 9)
    planned.add("experts", experts := Shape("bf16_masked", 128, 256, 2), 9)
    assert ((seen - planned).calls, (planned - seen).calls) == ([masked], planned.calls[1:])
    planned.add("experts", replace(experts, num_sms=64), 9)
    assert (seen - planned).calls == []


def test_rules_go_by_the_deployments_variables_and_not_this_processs(monkeypatch):
    monkeypatch.setenv("SGLANG_ENABLE_JIT_DEEPGEMM", "0")
    added = by_rules("sglang", "V3", "--tp 8", SGLANG_USE_DEEPGEMM_BMM="1") - by_rules("sglang", "V3", "--tp 8")
    assert [str(call.shape) for call in added.calls] == ["mla_bmm:512x128x16", "mla_bmm:128x512x16"]
