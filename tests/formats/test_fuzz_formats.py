"""A quick slice of fuzz_formats.py."""

from collections import Counter

import fuzz_formats
import pytest
import sampling


@pytest.mark.parametrize("first", sampling.sample(range(0, 3000, 1000), 1 if sampling.FULL else 3))
def test_damage_gives_a_result_or_an_error(first):
    seeds = range(first, first + 1000)
    outcomes = Counter(
        fuzz_formats.fuzz_files.exercise(fuzz_formats.damaged(seed)) for seed in seeds
    )
    assert outcomes["ran"] > 100 and outcomes["refused"] > 100
