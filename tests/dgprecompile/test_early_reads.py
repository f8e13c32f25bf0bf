"""SGLang's rehearsal starts again only if a module may have kept a variable that its flags then changed."""

import os

import pytest

from dgprecompile.engines.sglang import environment

pytestmark = pytest.mark.quick

READ = "os.getenv('SGLANG_FAST')"
IN_A_FUNCTION = f"def read(): return {READ}"


@pytest.mark.parametrize(
    ("module", "source", "earlier", "is_stale"),
    [
        ("sglang.srt.layers", READ, None, True),
        ("sglang.srt.layers", "'SGLANG_FAST' in os.environ", None, True),
        ("sglang.srt.layers", "dict(os.environ)", "0", True),
        ("sglang.srt.layers", IN_A_FUNCTION, None, True),  # it may cache the result
        ("sglang.srt.server_args", READ, None, True),
        ("sglang.srt.server_args", IN_A_FUNCTION, None, False),
        ("sglang.srt.arg_groups.hook", IN_A_FUNCTION, "0", False),
        ("sglang.srt.layers", READ, "1", False),
        ("sglang.srt.layers", "os.getenv('SGLANG_OTHER')", None, False),
    ],
)
def test_a_variable_is_stale_if_it_was_read_with_another_value(module, source, earlier, is_stale, monkeypatch):
    monkeypatch.setenv("SGLANG_FAST", earlier or "")
    if not earlier:
        monkeypatch.delenv("SGLANG_FAST")
    names, reads = {"__name__": module, "os": os}, environment.EarlyReads()
    try:
        exec(source, names)
        # As the rehearsal calls it, from the same package.
        exec("read()", {"__package__": environment.__package__, "read": names.get("read", int)})
    finally:
        reads.stop()
    monkeypatch.setenv("SGLANG_FAST", "1")
    changed = ["SGLANG_FAST", "TRITON_FAST", "TRITON_PTXAS_BLACKWELL_PATH"]
    assert reads.stale(changed) == ["SGLANG_FAST"] * is_stale + ["TRITON_FAST"]
