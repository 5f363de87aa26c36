"""Jobs in which features meet two by two. `make engines` has every engine judge them all."""

from itertools import product
from pathlib import Path

import pairs
import pytest
from support import answers

CASES = pairs.cases()
SAMPLE = [
    case
    for case in CASES
    if case.is_plausible and case.format in ("compressed_tensors", "hf", "fp8")
]


def test_every_pair_is_met():
    every = product(pairs.TRAITS, pairs.SCHEMES, pairs.FORMATS, pairs.SOURCES, pairs.TRANSFORMS)
    assert set().union(*(case.pairs() for case in CASES)) == set().union(
        *(pairs.Case(*each).pairs() for each in every)
    )


@pytest.mark.parametrize(
    "case", [each for each in SAMPLE if each.scheme not in ("fit", "packed tables")][::5], ids=str
)
@pytest.mark.quick(
    "tied, float, hf, gguf, Rotate", "vision, W8A8, compressed_tensors, dequantized, none"
)
def test_transformers_has_the_reported_kl_or_is_stopped(case):
    model = pairs.build_trait(Path("model").absolute(), case.trait)
    output, reference = pairs.written(case, model, Path("job").absolute())
    if answers(output)["transformers"] == "loads":
        assert pairs.fault_in_transformers(case, output, reference) is None
    else:
        with pytest.raises((ValueError, RuntimeError)):
            pairs.loaded(output)(pairs.IDS)
