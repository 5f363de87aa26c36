"""The card of a repository that holds one model at several sizes, and its picture."""

from __future__ import annotations

import io
from collections.abc import Iterator, Mapping
from itertools import product
from pathlib import Path

from rich.filesize import decimal as size

from pipeline.recipe_file import RECIPE
from quantkiln.comparing.ranking import Run, compared, figures
from quantkiln.publish.card import again, answers, card, changes, inputs, method, prompts, scheme
from quantkiln.publish.contents import Contents
from quantkiln.publish.serving import budgeted_context, serving, verdicts
from quantkiln.showing.checkpoints import experts_apart
from quantkiln.showing.markdown import markdown, markdown_link, markdown_table
from quantkiln.showing.scores import meaning, with_error
from stages.models.kv_size import USUAL_CONTEXT
from stages.sources.cards import CARD

PICTURE = "frontier.png"
MEMORIES = (8, 16, 24)  # gigabytes
ENGINE_BYTES = 1e9  # left for an engine's own buffers


def sweep_files(points: Mapping[str, Contents], repo: str | None) -> dict[str, bytes]:
    """`points` are by the file or the folder that a user takes."""
    ranked = compared([point.place for point in points.values()])
    runs = {
        name: run | figures(points[name].manifest) for name, run in zip(points, ranked, strict=True)
    }
    runs = dict(sorted(runs.items(), key=lambda item: item[1]["bytes"]))
    points = {name: points[name] for name in runs}
    scores = {name: score for name, point in points.items() if (score := point.score)}
    advice = _Advice(points, runs)
    example, reason = advice.example()
    is_file = example in points[example].copied
    what = "File" if is_file else "Folder"

    accuracy = ["The runs that made these files did not measure it."]
    if scores:
        meanings = [f"- {markdown(f'{name}: {meaning(score)}')}" for name, score in scores.items()]
        accuracy = [
            f"![KL divergence against size]({PICTURE})",
            method(next(iter(scores.values()))),
        ]
        accuracy.append("\n".join(meanings))
    everything = list(points.values())
    if is_file:
        commands = serving(points[example], repo, everything)
    else:
        commands = serving(points[example], None, everything, "its folder")
    sections = {
        "": [_table(runs, what), *_other_files(points)],
        "Which one to take": advice.paragraphs(),
        "Serving": [
            f"These commands take {markdown(example)}, {reason}, and the others go likewise.",
            *commands,
            *verdicts(everything),
        ],
        "Prompts": prompts(points[example]),
        "Accuracy": accuracy,
        "Answers": answers(points),
        "What each holds": [markdown_table([what, "Holds"], _holdings(points, runs))],
        "Making them again": _again(points, example, is_file),
    }
    files = {CARD: card(points, sections)}
    if scores:
        files[PICTURE] = _picture(
            {points[name].label if is_file else name: runs[name] for name in scores}
        )
    return files


def _table(runs: Mapping[str, Run], what: str) -> str:
    kinds = list(dict.fromkeys(kind for run in runs.values() for kind in run["kinds"]))
    header = [what, "Size", "Bits per weight", *(f"KL on {markdown(kind)}" for kind in kinds)]
    if kinds:
        header += ["Mean KL", "Top-1"]
    rows = []
    for name, run in runs.items():
        row = [markdown_link(name), size(run["bytes"]), f"{run['bits_per_weight']:.2f}"]
        row += [f"{run['kinds'][kind]['kl']:.3g}" if kind in run["kinds"] else "" for kind in kinds]
        if run["kl"] is not None:
            row += [with_error(run["kl"], run["kl_error"]), f"{run['top1']:.1%}"]
        rows.append(row + [""] * (len(header) - len(row)))
    return markdown_table(header, rows)


def _other_files(points: Mapping[str, Contents]) -> Iterator[str]:
    """In a ladder: later parts, towers and importance matrices."""
    files: list[str] = []
    for name, point in points.items():
        if name in point.copied:
            files += [file for file in point.copied if file.endswith(".gguf") and file != name]
    if files:
        yield f"With them go {', '.join(map(markdown_link, dict.fromkeys(files)))}."


def _holdings(points: Mapping[str, Contents], runs: Mapping[str, Run]) -> Iterator[list[str]]:
    for name, point in points.items():
        sentences = [scheme(point), *map(": ".join, changes(point))]
        if point.traits.expert_bytes:
            sentences.append(
                f"Experts: {experts_apart(point.traits.expert_bytes, runs[name]['bytes'])}"
            )
        yield [name, ". ".join(sentences)]


def _again(points: Mapping[str, Contents], example: str, is_file: bool) -> Iterator[str]:
    manifest = points[example].manifest
    recipe = next(name for name in points[example].written if name.endswith(RECIPE))
    if not is_file:
        recipe = Path(example, recipe).as_posix()
    share_inputs = all(inputs(point.manifest) == inputs(manifest) for point in points.values())
    replayed, made = (".", "all") if share_inputs else (example, "it")
    what = f"The first command makes one. The second makes {made}, and compares the bytes."
    return again(manifest, recipe, replayed, what)


class _Advice:
    """For each memory and format, the most accurate point that fits. Without scores for all, the largest."""

    def __init__(self, points: Mapping[str, Contents], runs: Mapping[str, Run]) -> None:
        """Both are in the order of their sizes."""
        self._runs = runs
        positions = [point.traits.positions for point in points.values()]
        self._tokens = min(budgeted_context(list(points.values())) or USUAL_CONTEXT, *positions)
        self._needs = {
            name: run["bytes"] + points[name].traits.kv.at(self._tokens) + ENGINE_BYTES
            for name, run in runs.items()
        }
        self._is_scored = all(run["kl"] is not None for run in runs.values())
        self._formats = list(dict.fromkeys(run["format"] for run in runs.values()))

    def example(self) -> tuple[str, str]:
        """The point for the least memory that any fits, and why it is the one."""
        for gigabytes, format in product(MEMORIES, self._formats):
            if name := self._choice(gigabytes, format):
                return name, f"the one for {gigabytes} GB"
        return next(iter(self._runs)), "the smallest"

    def paragraphs(self) -> Iterator[str]:
        rows = []
        for gigabytes in MEMORIES:
            row = [f"{gigabytes} GB"]
            for format in self._formats:
                name = self._choice(gigabytes, format)
                row.append(
                    f"{name}, which needs {size(int(self._needs[name]))}" if name else "none fits"
                )
            rows.append(row)
        columns = ["Take"] if len(self._formats) == 1 else map(markdown, self._formats)
        yield markdown_table(["Memory", *columns], rows)
        yield (
            f"That is the {'most accurate' if self._is_scored else 'largest'} one that fits with a KV cache for "
            f"{self._tokens:,} tokens, and {size(int(ENGINE_BYTES))} for the engine."
        )

    def _choice(self, gigabytes: float, format: str) -> str | None:
        runs = self._runs
        fitting = [
            name
            for name in runs
            if runs[name]["format"] == format and self._needs[name] <= gigabytes * 1e9
        ]
        if self._is_scored:
            return min(fitting, key=lambda name: runs[name]["kl"], default=None)
        return max(fitting, key=lambda name: runs[name]["bytes"], default=None)


def _picture(runs: Mapping[str | None, Run]) -> bytes:
    from matplotlib.figure import Figure

    from quantkiln.comparing.page import draw_frontier

    figure, buffer = Figure(figsize=(7, 4), layout="constrained"), io.BytesIO()
    draw_frontier(figure.subplots(), {str(label): run for label, run in runs.items()})
    figure.savefig(buffer, format="png", dpi=110)
    return buffer.getvalue()
