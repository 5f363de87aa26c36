"""How many samples a model needs, and what more of them would gain."""

from __future__ import annotations

import math
from dataclasses import dataclass

TOKENS_PER_INPUT = 10
FEWEST_SAMPLES = 40
MOST_SAMPLES = 768
BATCH = 8  # the number of samples is a multiple of this
# The bound on time is one on arithmetic, so that a recipe takes the same samples on every machine.
MOST_PRODUCTS = 1e16  # tokens times the weights that each goes through
AFFORDABLE_SAMPLES = 256  # whatever the arithmetic
FEWEST_WRITTEN_SAMPLES = 160  # that the shipped text makes, with a large vocabulary
# From one token for each input to ten, the KL goes with this power of them. docs/accuracy.md has
# the figures.
KL_EXPONENT = -0.12
LEAST_GAIN = 0.03  # of the KL. Two draws of the text differ by about as much


@dataclass(frozen=True)
class Demand:
    """What a model asks of its calibration text."""

    # The tokens that it takes for every linear layer to see one for each of its inputs.
    inputs: float
    weights: float  # the number that a token goes through

    def enough(self, length: int) -> int:
        """The number of samples of that length that give every layer all the tokens it can use."""
        return max(_whole_batches(TOKENS_PER_INPUT * self.inputs / length), FEWEST_SAMPLES)

    def affordable(self, length: int) -> int:
        """The number of samples of that length that the bound on time allows."""
        tokens = MOST_PRODUCTS / max(self.weights, 1)
        count = BATCH * int(tokens / length / BATCH)
        return min(max(count, AFFORDABLE_SAMPLES), MOST_SAMPLES)


def advice(samples: int, tokens_per_input: float, is_bounded: bool) -> str | None:
    """Says what more samples would gain, if the neediest layer has fewer tokens than it can use."""
    factor = TOKENS_PER_INPUT / tokens_per_input
    gain = 1 - factor**KL_EXPONENT
    if gain < LEAST_GAIN:
        return None
    wanted = _whole_batches(samples * factor)
    bound = ""
    if is_bounded:
        bound = " data.samples=auto stops there, to bound the time."
    source = ""
    if wanted > FEWEST_WRITTEN_SAMPLES:
        source = " Variations of the shipped text gain about a third of what new text does."
    return (
        f"{samples} samples give the neediest layer at most {tokens_per_input:.2g} tokens for each "
        f"input.{bound} data.samples={wanted} would give it {TOKENS_PER_INPUT}, and take up to "
        f"{wanted / samples:.1f} times as long. On a small model, such a step lowers the KL by "
        f"about {gain:.0%}.{source}"
    )


def _whole_batches(count: float) -> int:
    """Rounds a number of samples up to a multiple of BATCH, but not for a float's last digits."""
    return BATCH * math.ceil(round(count / BATCH, 6))
