"""The card of a repository that holds one model at several sizes, and its picture."""

from __future__ import annotations

import io
from collections.abc import Iterator, Mapping
from itertools import product
from pathlib import Path

from rich.filesize import decimal as size

from pipeline.recipe_file import RECIPE
from quantkiln.comparing.ranking import Run, compared, figures, kinds_in
from quantkiln.publish.card import again, answers, card, changes, inputs, method, prompts, scheme
from quantkiln.publish.contents import Contents
from quantkiln.publish.serving import budgeted_context, serving, verdicts
from quantkiln.showing.checkpoints import experts_apart
from quantkiln.showing.markdown import markdown, markdown_link, markdown_table
from quantkiln.showing.scores import meaning, with_error
from stages.models.kv_size import USUAL_CONTEXT
from stages.passes.scores import Score
from stages.sources.cards import CARD

PICTURE = "frontier.png"
MEMORIES = (8, 16, 24)  # gigabytes
ENGINE_BYTES = 1e9  # left for an engine's own buffers


def sweep_files(points: Mapping[str, Contents], repo: str | None) -> dict[str, bytes]:
    """Returns the card and, if any point has a score, its picture.

    `points` are by the file or the folder that a user takes.
    """
    runs = _runs_by_size(points)
    points = {name: points[name] for name in runs}
    scores = {}
    for name, point in points.items():
        if score := point.score:
            scores[name] = score
    advice = _Advice(points, runs)
    example, reason = advice.example()
    is_file = example in points[example].copied
    first_column = "File" if is_file else "Folder"

    all_points = list(points.values())
    if is_file:
        commands = serving(points[example], repo, all_points)
    else:
        commands = serving(points[example], None, all_points, "its folder")
    sections = {
        "": [_table(runs, first_column), *_other_files(points)],
        "Which one to take": advice.paragraphs(),
        "Serving": [
            f"These commands take {markdown(example)}, {reason}, and the others go likewise.",
            *commands,
            *verdicts(all_points),
        ],
        "Prompts": prompts(points[example]),
        "Accuracy": _accuracy(scores),
        "Answers": answers(points),
        "What each holds": [markdown_table([first_column, "Holds"], _holdings(points, runs))],
        "Making them again": _again(points, example, is_file),
    }
    files = {CARD: card(points, sections)}
    if scores:
        labelled = {}
        for name in scores:
            label = points[name].label if is_file else name
            labelled[str(label)] = runs[name]
        files[PICTURE] = _picture(labelled)
    return files


def _runs_by_size(points: Mapping[str, Contents]) -> dict[str, Run]:
    """Ranks the points, and returns their figures as they are published, the smallest first."""
    ranked = compared([point.place for point in points.values()])
    runs = {}
    for name, run in zip(points, ranked, strict=True):
        runs[name] = run | figures(points[name].manifest)
    return dict(sorted(runs.items(), key=lambda item: item[1]["bytes"]))


def _accuracy(scores: Mapping[str, Score]) -> list[str]:
    if not scores:
        return ["The runs that made these files did not measure it."]
    meanings = [f"{name}: {meaning(score)}" for name, score in scores.items()]
    first_score = next(iter(scores.values()))
    return [
        f"![KL divergence against size]({PICTURE})",
        method(first_score),
        "\n".join(f"- {markdown(line)}" for line in meanings),
    ]


def _table(runs: Mapping[str, Run], first_column: str) -> str:
    kinds = kinds_in(runs.values())
    header = [first_column, "Size", "Bits per weight"]
    if kinds:
        header += [f"KL on {markdown(kind)}" for kind in kinds]
        header += ["Mean KL", "Top-1"]
    rows = []
    for name, run in runs.items():
        row = [markdown_link(name), size(run["bytes"]), f"{run['bits_per_weight']:.2f}"]
        for kind in kinds:
            scores = run["kinds"].get(kind)
            row.append(f"{scores['kl']:.3g}" if scores else "")
        if run["kl"] is not None:
            row += [with_error(run["kl"], run["kl_error"]), f"{run['top1']:.1%}"]
        padding = [""] * (len(header) - len(row))
        rows.append(row + padding)
    return markdown_table(header, rows)


def _other_files(points: Mapping[str, Contents]) -> Iterator[str]:
    """Yields a sentence on a ladder's further files: later parts, towers, importance matrices."""
    files: list[str] = []
    for name, point in points.items():
        if name in point.copied:
            files += [file for file in point.copied if file.endswith(".gguf") and file != name]
    if files:
        links = [markdown_link(file) for file in dict.fromkeys(files)]
        yield f"With them go {', '.join(links)}."


def _holdings(points: Mapping[str, Contents], runs: Mapping[str, Run]) -> Iterator[list[str]]:
    """Yields a row for each point, which says how it was quantized and changed."""
    for name, point in points.items():
        sentences = [scheme(point)]
        sentences += [f"{label}: {text}" for label, text in changes(point)]
        if point.traits.expert_bytes:
            experts = experts_apart(point.traits.expert_bytes, runs[name]["bytes"])
            sentences.append(f"Experts: {experts}")
        yield [name, ". ".join(sentences)]


def _again(points: Mapping[str, Contents], example: str, is_file: bool) -> Iterator[str]:
    """Returns the paragraphs on making the example again or, if inputs are shared, all points."""
    manifest = points[example].manifest
    recipe = next(name for name in points[example].written if name.endswith(RECIPE))
    if not is_file:
        recipe = Path(example, recipe).as_posix()
    share_inputs = all(inputs(point.manifest) == inputs(manifest) for point in points.values())
    replayed = "." if share_inputs else example
    made = "all" if share_inputs else "it"
    introduction = f"The first command makes one. The second makes {made}, and compares the bytes."
    return again(manifest, recipe, replayed, introduction)


class _Advice:
    """Picks, for each memory and format, the most accurate point that fits.

    Unless all points have scores, it picks the largest that fits.
    """

    def __init__(self, points: Mapping[str, Contents], runs: Mapping[str, Run]) -> None:
        """Takes the points and their figures, both in the order of their sizes."""
        self._runs = runs
        positions = [point.traits.positions for point in points.values()]
        context = budgeted_context(list(points.values())) or USUAL_CONTEXT
        self._tokens = min(context, *positions)
        self._needs = {}  # the bytes of memory that serving each point takes
        for name, run in runs.items():
            kv_bytes = points[name].traits.kv.at(self._tokens)
            self._needs[name] = run["bytes"] + kv_bytes + ENGINE_BYTES
        self._is_scored = all(run["kl"] is not None for run in runs.values())
        self._formats = list(dict.fromkeys(run["format"] for run in runs.values()))

    def example(self) -> tuple[str, str]:
        """Returns the point for the least memory that any fits, and why it is the one."""
        for gigabytes, format in product(MEMORIES, self._formats):
            if name := self._choice(gigabytes, format):
                return name, f"the one for {gigabytes} GB"
        return next(iter(self._runs)), "the smallest"

    def paragraphs(self) -> Iterator[str]:
        rows = []
        for gigabytes in MEMORIES:
            row = [f"{gigabytes} GB"]
            for format in self._formats:
                if name := self._choice(gigabytes, format):
                    row.append(f"{name}, which needs {size(int(self._needs[name]))}")
                else:
                    row.append("none fits")
            rows.append(row)
        columns = ["Take"] if len(self._formats) == 1 else map(markdown, self._formats)
        yield markdown_table(["Memory", *columns], rows)
        best = "most accurate" if self._is_scored else "largest"
        yield (
            f"That is the {best} one that fits with a KV cache for "
            f"{self._tokens:,} tokens, and {size(int(ENGINE_BYTES))} for the engine."
        )

    def _choice(self, gigabytes: float, format: str) -> str | None:
        runs = self._runs
        in_format = [name for name in runs if runs[name]["format"] == format]
        fitting = [name for name in in_format if self._needs[name] <= gigabytes * 1e9]
        if self._is_scored:
            return min(fitting, key=lambda name: runs[name]["kl"], default=None)
        return max(fitting, key=lambda name: runs[name]["bytes"], default=None)


def _picture(runs: Mapping[str, Run]) -> bytes:
    from matplotlib.figure import Figure

    from quantkiln.comparing.page import draw_frontier

    figure = Figure(figsize=(7, 4), layout="constrained")
    draw_frontier(figure.subplots(), runs)
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=110)
    return buffer.getvalue()
