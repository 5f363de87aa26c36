"""What was done to a checkpoint and which engines load it, in a few lines."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from rich.filesize import decimal as size

from pipeline.errors import listed

if TYPE_CHECKING:
    from stages.engines.verdict import Verdicts
    from stages.models.provenance import Provenance

SHOWN_RULES = 12
_INDEX = re.compile(r"(?<=\.)\d+(?=\.)")  # of a layer or an expert, in a tensor's name


def checkpoint_lines(
    checkpoints: Mapping[str, Mapping[str, Any]], warnings: Sequence[str]
) -> Iterator[str]:
    """Yields lines on what was done to each checkpoint, and on which engines load it.

    `warnings` are shown elsewhere, so what they say is not said again.
    """
    from stages.models.manifests import recorded

    for folder, facts in checkpoints.items():
        provenance = recorded(facts)
        verdicts = facts["engines"]
        if folder != ".":
            yield f"In {folder}:"
        yield from _method_lines(provenance)
        yield from _choice_lines(provenance)
        if provenance.unneeded:
            yield f"Not copied, as no loader reads them: {listed(provenance.unneeded, 'and')}"
        yield from _engine_lines(verdicts, warnings)


def _method_lines(provenance: Provenance) -> Iterator[str]:
    """Yields what stayed float, and how the rest was changed, calibrated and solved."""
    from stages.data.amount import advice
    from stages.models.provenance import ROTATED

    for reason, names in provenance.floats.items():
        yield f"Left in float ({reason}): {by_layers(names)}"
    for step in provenance.steps:
        yield f"Changed: {step}"
    # Only export.like records a share, and it does so even if the solver does not run.
    if provenance.solved_share is not None and provenance.solved:
        yield f"Solved: {provenance.solved_share:.1%} of the matrices' weights"
        if provenance.only_rounded:
            yield f"Only rounded: {by_layers(list(provenance.only_rounded))}"
    if provenance.pictures:
        yield f"Calibrated on pictures: up to {provenance.pictures} chats"
    if provenance.rotation:
        line = f"Rotated: {ROTATED[provenance.rotation]}"
        if provenance.untied:
            line += f", which unties the head and adds {provenance.untied:,} weights"
        yield line
    if provenance.samples and provenance.tokens_per_input:
        shortage = advice(
            provenance.samples, provenance.tokens_per_input, provenance.bounded_samples
        )
        if shortage:
            yield f"Short of tokens: {shortage}"


def _choice_lines(provenance: Provenance) -> Iterator[str]:
    """Yields the group size that was chosen, and what a budget and the rules gave each layer."""
    if provenance.group_size:
        yield f"Group size: {provenance.group_size}"
    for choice, names in provenance.budgeted.items():
        yield f"Chosen for the budget, {choice}: {by_layers(names)}"
    if len(provenance.rules) > SHOWN_RULES:
        yield f"There are {len(provenance.rules)} rules. The manifest has what each matched."
    else:
        for pattern, names in provenance.rules.items():
            yield f"The rule {pattern} matched {by_layers(names)}"


def _engine_lines(verdicts: Verdicts, warnings: Sequence[str]) -> Iterator[str]:
    """Yields which engines load a checkpoint, and why the others that read its format may not."""
    from stages.engines.verdict import HEADINGS, answering, main_reasons, title_of

    already_said = " ".join(warnings)
    for answer, heading in HEADINGS.items():
        names = answering(verdicts, answer)
        if not names:
            continue
        titles = [title_of(name, verdicts[name]) for name in names]
        yield f"{heading}: {listed(titles, 'and')}"
        for name in names:
            for reason in main_reasons(verdicts[name]):
                if reason not in already_said:
                    yield f"  {reason}"


def experts_apart(expert_bytes: int, total: int) -> str:
    """Says how a GGUF file's bytes divide between its experts and the rest."""
    rest = size(total - expert_bytes)
    return f"{size(expert_bytes)}, which llama.cpp's --cpu-moe leaves in RAM. The rest takes {rest}"


def by_layers(names: Sequence[str]) -> str:
    """Lists tensors in short. Names that differ only in their layer are shown as one.

    An example is layers.{1,10-11}.mlp.gate. A later index, such as an expert's, becomes *.
    """
    layers: dict[tuple[str, str], set[int]] = {}  # by what stands before and after the layer
    for name in names:
        layer = _INDEX.search(name)
        if not layer:
            layers.setdefault((name, ""), set())
            continue
        before = name[: layer.start()]
        after = _INDEX.sub("*", name[layer.end() :])
        layers.setdefault((before, after), set()).add(int(layer[0]))
    shown = [f"{before}{_ranges(numbers)}{after}" for (before, after), numbers in layers.items()]
    return f"{listed(shown, 'and', limit=4)}; {len(names)} in all"


def _ranges(numbers: set[int]) -> str:
    """Writes numbers as {1,10-11}. A single one has no braces."""
    firsts = sorted(number for number in numbers if number - 1 not in numbers)
    lasts = sorted(number for number in numbers if number + 1 not in numbers)
    ranges = []
    for first, last in zip(firsts, lasts, strict=True):
        ranges.append(f"{first}-{last}" if last > first else str(first))
    text = ",".join(ranges)
    return "{" + text + "}" if len(numbers) > 1 else text
