"""Chooses which combinations of its parameters each test runs with.

A factor is one `parametrize` mark or one parametrized fixture, so a list of cases that was written
out by hand is always run whole. Only the products of several factors are thinned out.
"""

import itertools
import random
from collections import defaultdict

MATRICES = {
    "quick": "each value of each factor once, and no slow test",
    "pairs": "each pair of values of two factors",
    "rest": "what `pairs` adds to `quick`",
    "full": "every combination",
}


def select(items, matrix):
    """The pytest items of this matrix, in their order."""
    if matrix == "full":
        return list(items)
    by_function = defaultdict(list)
    for item in items:
        by_function[item.parent.nodeid, item.originalname].append(item)
    chosen = set()
    for (_, name), cases in by_function.items():
        # Otherwise the first value of one factor would only ever meet the first of another.
        random.Random(name).shuffle(cases)
        fast = [case for case in cases if not case.get_closest_marker("slow")]
        quick = _cover(fast, 2 if cases[0].get_closest_marker("pairwise") else 1, [])
        if matrix != "rest":
            chosen.update(quick)
        if matrix != "quick":
            chosen.update(_cover(cases, 2, quick))
    return [item for item in items if item in chosen]


def _cover(cases, strength, already_run):
    """Further cases, so that any `strength` values that can meet in a case do meet in one."""
    meetings = {case: _meetings(case, strength) for case in cases}
    met = set().union(*(meetings[case] for case in already_run))
    added = []
    # Greedy: the cases that bring the most new meetings come first.
    for least in range(max(map(len, meetings.values()), default=0), 0, -1):
        for case in cases:
            if len(meetings[case] - met) >= least:
                added.append(case)
                met |= meetings[case]
    return added


def _meetings(case, strength):
    # The public `params` would split a hand-written case into one factor for each argument.
    values = list(enumerate(case.callspec._idlist)) if hasattr(case, "callspec") else []
    return set(itertools.combinations(values, min(strength, len(values))))
