"""How many samples a model needs, and what more of them would gain."""

from __future__ import annotations

import math
from dataclasses import dataclass

TOKENS_PER_INPUT = 10
FEWEST_SAMPLES, MOST_SAMPLES = 40, 768
# The bound on time is one on arithmetic, so that a recipe takes the same samples on every machine.
MOST_PRODUCTS = 1e16  # tokens times the weights that each goes through
AFFORDABLE_SAMPLES = 256  # whatever the arithmetic
FEWEST_WRITTEN_SAMPLES = 160  # that the shipped text makes, with a large vocabulary
# From one token for each input to ten, the KL goes with this power of them. docs/accuracy.md has the figures.
KL_EXPONENT = -0.12


@dataclass(frozen=True)
class Demand:
    """Of a model, on its calibration text."""

    inputs: (
        float  # the tokens that it takes for every linear layer to see one for each of its inputs
    )
    weights: float  # that a token goes through

    def enough(self, length: int) -> int:
        """The number of samples of that length."""
        return max(_whole_batches(TOKENS_PER_INPUT * self.inputs / length), FEWEST_SAMPLES)

    def affordable(self, length: int) -> int:
        count = 8 * int(MOST_PRODUCTS / max(self.weights, 1) / length / 8)
        return min(max(count, AFFORDABLE_SAMPLES), MOST_SAMPLES)


def advice(samples: int, tokens_per_input: float, is_bounded: bool) -> str | None:
    """For a run whose neediest layer has fewer tokens than it could use."""
    factor = TOKENS_PER_INPUT / tokens_per_input
    gain = 1 - factor**KL_EXPONENT
    if gain < 0.03:  # less than two draws of the text differ by
        return None
    wanted = _whole_batches(samples * factor)
    bound = " data.samples=auto stops there, to bound the time." if is_bounded else ""
    source = ""
    if wanted > FEWEST_WRITTEN_SAMPLES:
        source = " Variations of the shipped text gain about a third of what new text does."
    return (
        f"{samples} samples give the neediest layer at most {tokens_per_input:.2g} tokens for each input.{bound} "
        f"data.samples={wanted} would give it {TOKENS_PER_INPUT}, and take up to {wanted / samples:.1f} times as long. "
        f"On a small model, such a step lowers the KL by about {gain:.0%}.{source}"
    )


def _whole_batches(count: float) -> int:
    return 8 * math.ceil(round(count / 8, 6))
