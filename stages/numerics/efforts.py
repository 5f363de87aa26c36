"""The parts of the solver's method, and the parts that each effort has.

docs/solver.md explains them. A part has one name: in `quant.without`, here, and in the field that
carries it to where it works.

`emphasis` and `tokens` both weigh the tokens in a Hessian. `emphasis` goes by rules that need only
the forward pass: one over a token's norm in the residual stream for a layer that writes to it, the
router's weight for an expert, and more for a sample's first token in q, k and v. `tokens` takes a
backward pass, and puts a factor from each token's gradient in place of the one from its norm.

`caution` adds a fixed share of the median of a Hessian's diagonal to that diagonal. Undamped, the
solver moves error into directions that the samples hardly use, and other text may use them.
Damping gives every direction a cost. Unlike `guard`, it does not fade as tokens grow many.

`openings` are for models with experts. A router may decide whether a text's first token gets its
huge activation, and a small error can then lose it. The samples begin with few different tokens,
so many more are added, each as a sample of its own.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Literal

Effort = Literal["round", "plain", "fast", "full", "best"]
Part = Literal[
    "search",  # Rounding.search: try several scales for each group
    "guard",  # Damping.guard: damp more where tokens are few
    "caution",  # Damping.caution: damp against text that is unlike the samples
    "emphasis",  # Method.emphasis: weigh tokens by how much their error matters
    "thrift",  # skip the solver if every layer has a GGUF or MLX type of THRIFT_BITS or more
    "sequential",  # Method.sequential: solve on what the quantized layers before give
    "drift",  # Method.drift: aim at the float model's outputs, and not at its weights
    "residual",  # Method.residual: also aim to close the gap between the residual streams
    "openings",  # Method.openings: add samples of a first token alone
    "rows",  # Solver.rows: later rows make up for the errors of earlier ones
    "tokens",  # Method.tokens: weigh tokens by their gradients
    "descent",  # Solver.descent: improve on the sweep's solution, one code at a time
    "bfloat16",  # Method.bfloat16: multiply in that, where the device has it
]
THRIFT_BITS = 8

_FAST: set[Part] = {"bfloat16", "search", "guard", "caution", "emphasis", "thrift"}
# Without quantized layers before it, a layer has nothing to make up for. Openings only add samples,
# so nothing but this rule ties them to a sequential walk. There they show each step what the errors
# before it did to a first token.
_NEED_SEQUENTIAL: set[Part] = {"drift", "residual", "openings"}
_FULL: set[Part] = {*_FAST, "sequential", *_NEED_SEQUENTIAL}
# "best" weighs tokens by their gradients, and none are measured for the openings' samples.
_BEST: set[Part] = (_FULL - {"openings"}) | {"rows", "tokens", "descent"}
_PARTS: dict[Effort, set[Part]] = {
    "round": set(),
    "plain": {"bfloat16", "sequential"},
    "fast": _FAST,
    "full": _FULL,
    "best": _BEST,
}


def parts_of(effort: Effort, without: Iterable[Part]) -> set[Part]:
    """Returns the effort's parts, less those in `without` and any that depend on them."""
    parts = _PARTS[effort].difference(without)
    if "sequential" not in parts:
        parts -= _NEED_SEQUENTIAL
    return parts
