"""What was done to a checkpoint and which engines load it, in a few lines."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rich.filesize import decimal as size

from pipeline.errors import listed

SHOWN_RULES = 12


def checkpoint_lines(
    checkpoints: Mapping[str, Mapping[str, Any]], warnings: Sequence[str]
) -> Iterator[str]:
    """What was done to each, which engines load it, and why the others that read its format may not."""
    from stages.data.amount import advice
    from stages.engines.verdict import HEADINGS, answering, main_reasons, title_of
    from stages.models.manifests import recorded
    from stages.models.provenance import ROTATED

    for folder, facts in checkpoints.items():
        done, verdicts = recorded(facts), facts["engines"]
        yield from [f"In {folder}:"] if folder != "." else []
        yield from (
            f"Left in float ({reason}): {by_layers(names)}" for reason, names in done.floats.items()
        )
        yield from (f"Changed: {step}" for step in done.steps)
        if done.solved_share is not None and done.solved:
            yield f"Solved: {done.solved_share:.1%} of the matrices' weights"
            yield from (
                [f"Only rounded: {by_layers(list(done.only_rounded))}"] if done.only_rounded else []
            )
        if done.pictures:
            yield f"Calibrated on pictures: up to {done.pictures} chats"
        if done.rotation:
            untied = (
                f", which unties the head and adds {done.untied:,} weights" if done.untied else ""
            )
            yield f"Rotated: {ROTATED[done.rotation]}{untied}"
        if done.samples and done.tokens_per_input:
            shortage = advice(done.samples, done.tokens_per_input, done.bounded_samples)
            yield from [f"Short of tokens: {shortage}"] if shortage else []
        yield from [f"Group size: {done.group_size}"] if done.group_size else []
        yield from (
            f"Chosen for the budget, {each}: {by_layers(names)}"
            for each, names in done.budgeted.items()
        )
        if len(done.rules) > SHOWN_RULES:
            yield f"There are {len(done.rules)} rules. The manifest has what each matched."
        else:
            yield from (
                f"The rule {pattern} matched {by_layers(names)}"
                for pattern, names in done.rules.items()
            )
        yield from (
            [f"Not copied, as no loader reads them: {listed(done.unneeded, 'and')}"]
            if done.unneeded
            else []
        )
        for answer, heading in HEADINGS.items():
            if names := answering(verdicts, answer):
                yield f"{heading}: {listed((title_of(name, verdicts[name]) for name in names), 'and')}"
                reasons = (reason for name in names for reason in main_reasons(verdicts[name]))
                yield from (f"  {reason}" for reason in reasons if reason not in " ".join(warnings))


def experts_apart(expert_bytes: int, total: int) -> str:
    rest = size(total - expert_bytes)
    return f"{size(expert_bytes)}, which llama.cpp's --cpu-moe leaves in RAM. The rest takes {rest}"


def by_layers(names: Sequence[str]) -> str:
    """Names that differ only in their layer are shown as one, such as layers.{1,10-11}.mlp.gate."""
    layers: dict[tuple[str, str], set[int]] = {}
    for name in names:
        before, *rest = re.split(r"(?<=\.)(\d+)(?=\.)", name, maxsplit=1)
        after = re.sub(r"(?<=\.)\d+(?=\.)", "*", rest[1]) if rest else ""
        layers.setdefault((before, after), set()).update(map(int, rest[:1]))
    shown = (f"{before}{_ranges(numbers)}{after}" for (before, after), numbers in layers.items())
    return f"{listed(shown, 'and', limit=4)}; {len(names)} in all"


def _ranges(numbers: set[int]) -> str:
    firsts, lasts = (
        sorted(each for each in numbers if each + step not in numbers) for step in (-1, 1)
    )
    text = ",".join(
        f"{first}-{last}" if last > first else str(first)
        for first, last in zip(firsts, lasts, strict=True)
    )
    return f"{{{text}}}" if len(numbers) > 1 else text
