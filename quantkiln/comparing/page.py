"""The self-contained page of `quantkiln compare --html`, and its plots."""

from __future__ import annotations

import io
from collections.abc import Mapping, Sequence
from itertools import starmap
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter, MaxNLocator

from quantkiln.showing.html import html_notes, html_page, html_table

Table = tuple[Sequence[str], Sequence[Sequence[str]]]  # its header and its rows


def page(tables: Sequence[Table], notes: Sequence[str], runs: Sequence[dict[str, Any]]) -> str:
    """The first table has a row for each run."""
    (header, rows), *others = tables
    numbered = ["#", *header], [[str(number), *cells] for number, cells in enumerate(rows, 1)]
    text = "".join(starmap(html_table, (numbered, *others))) + html_notes(notes)
    picture = "<p>No run was evaluated, so there is nothing to plot. Set evaluate.enabled=true.</p>"
    if any(run["kl"] is not None for run in runs):
        buffer = io.StringIO()
        plots(runs).savefig(
            buffer, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type"))
        )
        picture = buffer.getvalue()[buffer.getvalue().index("<svg") :]
    return html_page("Runs compared", text + picture)


def plots(runs: Sequence[dict[str, Any]]) -> Figure:
    """Runs are labelled by their number in the table, so none of a user's text enters the picture."""
    figure = Figure(figsize=(11, 4), layout="constrained")
    trade, depth = figure.subplots(1, 2)
    draw_frontier(trade, {str(number): run for number, run in enumerate(runs, 1)})
    for index, run in enumerate(runs):
        if run["layer_error"]:
            depth.plot(run["layer_error"], color=f"C{index % 10}", label=str(index + 1))
    depth.set(title="Error by layer", xlabel="layer", ylabel="relative error of the hidden state")
    depth.xaxis.set_major_locator(MaxNLocator(integer=True))
    depth.legend(title="run", ncols=1 + len(runs) // 7)
    return figure


def draw_frontier(axes: Axes, runs: Mapping[str, dict[str, Any]]) -> None:
    """By label. A run that another beats is hollow."""
    front = sorted((run["bytes"] / 1e6, run["kl"]) for run in runs.values() if run["best"])
    axes.plot(
        [size for size, _ in front], [kl for _, kl in front], color="0.7", linestyle="--", zorder=0
    )
    for index, (label, run) in enumerate(runs.items()):
        if run["bytes"] and run["kl"] is not None:
            point, colour = (run["bytes"] / 1e6, run["kl"]), f"C{index % 10}"
            axes.scatter(
                *point, s=70, edgecolor=colour, facecolor=colour if run["best"] else "white"
            )
            axes.errorbar(*point, yerr=run["kl_error"], color=colour, zorder=0)
            axes.annotate(label, point, xytext=(7, 3), textcoords="offset points", parse_math=False)
    if all(run["kl"] is None or run["kl"] > 0 for run in runs.values()):
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter(_Decimals(minor_thresholds=(2, 0.5)))
    axes.margins(0.12)
    axes.set(title="Size against KL", xlabel="size (MB)", ylabel="KL divergence from the source")


class _Decimals(LogFormatter):
    def __call__(self, x: float, pos: int | None = None) -> str:
        return super().__call__(x, pos) and f"{x:g}"
