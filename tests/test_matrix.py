"""The thinned matrices cover what they promise."""

import itertools

import matrix
import pytest

TESTS = """
import pytest

@pytest.mark.parametrize("a", "abcd")
@pytest.mark.parametrize("b", ["e", "f", pytest.param("g", marks=pytest.mark.slow)])
@pytest.mark.parametrize("c", "hij")
def test_product(a, b, c): ...

@pytest.mark.parametrize(("a", "b"), ["kk", "kl", "lk", "ll"])
def test_listed(a, b): ...

def test_plain(): ...
"""


@pytest.fixture
def cases(pytester):
    """The values of each case that a matrix has of one test."""

    pytester.makeini("[pytest]\nmarkers = slow")
    items = pytester.getitems(TESTS)
    return lambda name, test: [
        frozenset(item.name.removeprefix(test).strip("[]").split("-"))
        for item in matrix.select(items, name)
        if item.originalname == test
    ]


def pairs(cases):
    return {frozenset(pair) for case in cases for pair in itertools.combinations(case, 2)}


def test_quick_meets_each_value_that_is_not_slow(cases):
    quick = cases("quick", "test_product")
    assert set().union(*quick) == set("abcdefhij")
    assert len(quick) == 4


def test_quick_and_rest_meet_each_pair_and_share_no_case(cases):
    quick, rest, full = (cases(name, "test_product") for name in ("quick", "rest", "full"))
    assert pairs(quick + rest) == pairs(full)
    assert not set(quick) & set(rest)
    assert set(quick + rest) == set(cases("pairs", "test_product"))
    assert len(quick + rest) < len(full) / 2


def test_listed_cases_and_plain_tests_all_run_once(cases):
    assert (len(cases("quick", "test_listed")), len(cases("quick", "test_plain"))) == (4, 1)
    assert cases("rest", "test_listed") == cases("rest", "test_plain") == []
