"""The variants of a Triton kernel are derived from a few batches."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dgprecompile.core import gpus
from dgprecompile.dry_device.engine import engine_environment
from dgprecompile.engines import find_stack
from dgprecompile.host.processes import ChildProcesses
from dgprecompile.jits.triton_variants import Launches, Size
from tests.support import program

COUNT, BLOCK = Size(("count",), "value"), Size(("block",), "constant")
LIMIT = 600


def variant(count, block=None):
    return count == 1, count % 16 == 0, block


def derived(sizes, batches):
    launches = Launches(sizes)
    for name, launched in enumerate(batches):
        for values in launched:
            launches.note(str(name), values)
    return list(launches.changes([LIMIT]))


@pytest.mark.quick
@given(st.sets(st.integers(1, LIMIT), max_size=5), st.sampled_from([1, 16]), st.sampled_from([128, 1024]))
def test_every_size_up_to_the_limit_has_its_variant(more, least, most):
    def block(count):
        return min(most, max(least, 1 << (count - 1).bit_length()))

    changes = derived([COUNT, BLOCK], [[(count, block(count))] for count in {3, 17, 40, *more}])
    found = {variant(change[COUNT], change[BLOCK]) for change in changes}
    assert found >= {variant(count, block(count)) for count in range(1, LIMIT + 1)}
    assert len(changes) <= 2 * (LIMIT.bit_length() + 1) + 1


@pytest.mark.quick
@given(st.integers(2, 128))
def test_a_multiple_of_the_batch_gets_only_the_variants_that_it_can_have(heads):
    changes = derived([COUNT], [[(tokens * heads,)] for tokens in (2, 3, 7)])
    assert {variant(change[COUNT]) for change in changes} == {variant(tokens * heads) for tokens in range(1, 17)}


@pytest.mark.quick
@pytest.mark.parametrize("batches", [[[0, 1, 2, 3]] * 3, [[5], [9], [5]]], ids=["the layer", "the phase"])
def test_a_size_that_follows_something_else_is_left_alone(batches):
    assert derived([COUNT], [[(count,) for count in batch] for batch in batches]) == []


@pytest.mark.quick
@pytest.mark.parametrize(("reach", "largest"), [(64, 1024), (528, 64)], ids=["it kept up", "it stopped short"])
def test_a_kernel_that_only_small_batches_launch_gets_no_larger_constant(reach, largest):
    launches = Launches([COUNT, BLOCK])
    for count, block in ((9, 16), (27, 32), (63, 64)):
        launches.note(str(count), (count, block), reach)
    assert max(change[BLOCK] for change in launches.changes([LIMIT])) == largest


@pytest.mark.stack
def test_triton_asks_for_nothing_after_four_batches():
    with ChildProcesses() as children:
        asked = program("triton_variants", env=engine_environment(children, find_stack("sglang", gpus.parse("h200"))))
    assert Counter(asked["traffic"]) == {"cuda_utils": 1, "scatter": 4, "per_layer": 1, "mask": 2, "gather": 1}
    more = Counter(asked["derived"])
    assert more.keys() == {"scatter", "mask", "gather"} and more["scatter"] + more["mask"] < 80
    assert more["gather"] == 3 * 3 * 4 - 1, "for its count, its rank as a value, and its rank as a constant"
    assert asked["serving"] == []
