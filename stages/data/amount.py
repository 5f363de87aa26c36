"""How many samples a model needs, and what more of them would gain.

The solver estimates how a layer's input channels are related, so the tokens that it needs grow with
their number. An *input* here is one such channel, and the *neediest* layer is the one that gets the
fewest tokens for each: the widest, or an expert, which sees only some tokens.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

TOKENS_PER_INPUT = 10  # what data.samples=auto aims for
FEWEST_SAMPLES = 40
MOST_SAMPLES = 768
BATCH = 8  # the number of samples is a multiple of this
# The bound on time is one on arithmetic, so that a recipe takes the same samples on every machine.
MOST_PRODUCTS = 1e16  # tokens times the weights that each goes through
AFFORDABLE_SAMPLES = 256  # the bound on time always allows this many
# The samples that the shipped text makes with a large vocabulary. More may be variations of it.
FEWEST_WRITTEN_SAMPLES = 160
# From one token for each input to ten, the KL is proportional to their number to this power.
# docs/accuracy.md has the figures.
KL_EXPONENT = -0.12
# A smaller share of the KL is not worth advice. Two draws of the text differ by about as much.
LEAST_GAIN = 0.03


@dataclass(frozen=True)
class Demand:
    """What a model asks of its calibration text."""

    # The tokens of text at which the neediest layer has seen one for each of its inputs.
    inputs: float
    weights: float  # the number of weights that one token is multiplied with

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
