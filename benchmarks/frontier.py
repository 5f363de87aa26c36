"""The plot of KL against size, from the points that the tables' parts have left."""

from collections import defaultdict
from pathlib import Path

OURS = "recipe="
KINDS, LADDER = (
    "SmolLM2-135M-Instruct, mean of four kinds",
    "GPT-2 from IQ2_XXS to Q6_K, on WikiText",
)


def keep_point(work: Path, panel: str, series: str, size: float, kl: float) -> None:
    with (work / "points.tsv").open("a") as file:
        print(panel, series, size, kl, sep="\t", file=file)


def draw(work: Path, picture: Path) -> None:
    from matplotlib.figure import Figure

    panels = defaultdict(lambda: defaultdict(dict))
    for panel, name, size, kl in (
        line.split("\t") for line in (work / "points.tsv").read_text().splitlines()
    ):
        panels[panel][name][round(float(size) / 1e6, 1)] = float(kl)
    figure = Figure(figsize=(6 * len(panels), 5.5), layout="constrained")
    for axes, (title, series) in zip(
        figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True
    ):
        for name, points in sorted(series.items(), key=lambda item: not item[0].startswith(OURS)):
            sizes, kls = zip(*sorted(points.items()), strict=True)
            axes.plot(sizes, kls, marker="o" if name.startswith(OURS) else "X", label=name)
        axes.set(title=title, xlabel="size (MB)", ylabel="KL divergence", yscale="log")
        axes.grid(color="0.9")
        axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.12), fontsize="small")
    figure.savefig(picture, dpi=100)
