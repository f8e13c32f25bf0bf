"""The made-up traffic shows enough of each sampling option for Triton's other variants to be derived."""

from collections import defaultdict

import pytest

from dgprecompile.engines.rank import Limits
from dgprecompile.jits.triton_variants import Launches, Size
from dgprecompile.rehearsal.stage import traffic

pytestmark = pytest.mark.quick

ROWS = Size(("rows",), "value")


def test_a_kernel_of_one_option_is_seen_to_follow_the_batch():
    limits = Limits(8192, 1, 256, 1, 0, 0, 0, 12000, grammars=True)
    kernels = defaultdict(lambda: Launches([ROWS]))
    for batch in (batch for batch in traffic.varied(limits) if " with " in batch.name):
        prompts = [prompt for prompt in batch.prompts if prompt.options]
        for step in range(max((prompt.new_tokens for prompt in prompts), default=0)):
            rows = sum(prompt.new_tokens > step for prompt in prompts)
            kernels[repr(prompts[0].options)].note(batch.name, (rows,))
    assert any("regex" in options for options in kernels)
    for options, launches in kernels.items():
        variants = {(change[ROWS] == 1, change[ROWS] % 16 == 0) for change in launches.changes(limits.sizes)}
        assert len(variants) == 3, options
