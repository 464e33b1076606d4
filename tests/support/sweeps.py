"""Chooses the cases of a sweep that `make test` runs.

    @pytest.mark.sweep                   as few cases as it takes to use each value of each parameter
    @pytest.mark.sweep(arch=["sm_90"])   the same, among the cases with one of those values

The other cases get the mark `full`.
"""

from collections import Counter, defaultdict

import pytest


def covering_sample(cases):
    """Of a dict from each case to its set of values. Ties go to the values used least, and then to the first case."""
    uses, chosen = Counter(), []
    while useful := [case for case, values in cases.items() if not values <= uses.keys()]:
        chosen.append(min(useful, key=lambda case: sorted(uses[value] for value in cases[case])))
        uses.update(cases[chosen[-1]])
    return chosen


def _values(item):
    return {(name, repr(value)) for name, value in item.callspec.params.items()}


def mark_unsampled(items):
    sweeps = defaultdict(list)
    for item in items:
        if item.get_closest_marker("sweep"):
            # A GPU case is skipped without a GPU, so it cannot stand in for another.
            sweeps[item.path, item.originalname, bool(item.get_closest_marker("gpu"))].append(item)
    for sweep in sweeps.values():
        wanted = sweep[0].get_closest_marker("sweep").kwargs
        for name, values in wanted.items():
            for value in values:
                if all(item.callspec.params[name] != value for item in sweep):
                    raise pytest.UsageError(f"{sweep[0].originalname} has no case with {name}={value!r}")
        allowed = [item for item in sweep if all(item.callspec.params[name] in wanted[name] for name in wanted)]
        for item in set(sweep).difference(covering_sample({item: _values(item) for item in allowed})):
            item.add_marker(pytest.mark.full)
