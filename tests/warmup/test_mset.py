import pytest
from hypothesis import given
from hypothesis import strategies as st

from warmup import MSet

pytestmark = pytest.mark.quick

runs = st.builds(lambda a, n, step: set(range(a, a + n * step, step)), *[st.integers(1, n) for n in (500, 40, 9)])
sets = st.lists(runs, max_size=6).map(lambda parts: set().union(*parts))


@given(sets, sets)
def test_behaves_like_a_set(a, b):
    left, right = MSet.of(a), MSet.of(b)
    assert list(left) == sorted(a)
    assert (len(left), left.first, left.last) == (len(a), min(a, default=0), max(a, default=0))
    assert [set(left | right), set(left & right), set(left - right)] == [a | b, a & b, a - b]
    assert [m in left for m in b] == [m in a for m in b]
    assert set(left.multiples_of(3)) == {m for m in a if m % 3 == 0}


@given(sets)
def test_text_round_trip(members):
    assert set(MSet.parse(str(MSet.of(members)))) == members


@given(st.integers(1, 3000), st.integers(0, 3000), st.integers(1, 300))
def test_span_is_an_inclusive_range(first, last, step):
    assert list(MSet.span(first, last, step)) == list(range(first, last + 1, step))


def test_text_is_short():
    assert str(MSet.of([1, 2, 3, 10, 20, 21, 22, 128, 256, 384])) == "1-3,10,20-22,128-384:128"


@pytest.mark.parametrize("text", ["0", "1-", "a", "1-5:0", "1-999999999", "1,,2"])
def test_bad_text_is_refused(text):
    with pytest.raises(ValueError, match="expected"):
        MSet.parse(text)
