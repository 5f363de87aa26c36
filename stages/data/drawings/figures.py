"""Charts, tables and pages of text."""

from __future__ import annotations

import textwrap
from collections.abc import Callable
from pathlib import Path
from random import Random

from PIL import Image, ImageDraw, ImageFont

from pipeline.errors import listed
from stages.data import shipped
from stages.data.drawings.canvas import COLORS, SIDE, Drawing, described, shade_of

_SUBJECTS = {
    "Rainfall in mm": ("January", "March", "May", "July", "August", "October"),
    "Visitors per day": ("Monday", "Tuesday", "Thursday", "Friday", "Saturday", "Sunday"),
    "Harvest in tons": ("Wheat", "Barley", "Maize", "Rice", "Oats", "Beans"),
    "Trips to work": ("Bus", "Train", "Car", "Bicycle", "Walking", "Ferry"),
    "Sales by region": ("North", "South", "East", "West", "Coast", "Islands"),
    "Books on loan": ("Novels", "History", "Poetry", "Science", "Travel", "Cooking"),
    "Power in MW": ("Wind", "Solar", "Hydro", "Gas", "Coal", "Nuclear"),
}


def _sheet(draw: Random) -> tuple[Image.Image, ImageDraw.ImageDraw]:
    image = Image.new("RGB", (SIDE, SIDE), shade_of("white", draw, 12))
    return image, ImageDraw.Draw(image)


def _write(
    pen: ImageDraw.ImageDraw, x: float, y: float, text: str, size: int = 16, anchor: str = "mm"
) -> None:
    pen.text((x, y), text, COLORS["black"], ImageFont.load_default(size), anchor)


def _figures(draw: Random) -> tuple[str, dict[str, int]]:
    """A title, and distinct values by label."""
    title = draw.choice(list(_SUBJECTS))
    labels = _SUBJECTS[title][: draw.randint(4, 6)]
    return title, dict(zip(labels, draw.sample(range(8, 99), len(labels)), strict=True))


def chart(draw: Random) -> Drawing:
    title, values = _figures(draw)
    sort, color = (
        draw.choice(("bar", "line")),
        draw.choice(("red", "green", "blue", "orange", "purple")),
    )
    image, pen = _sheet(draw)
    step, base = (SIDE - 48) / len(values), SIDE - 50
    tops = [
        (32 + step * (place + 0.5), base - 3.2 * value)
        for place, value in enumerate(values.values())
    ]
    for (x, y), (label, value) in zip(tops, values.items(), strict=True):
        if sort == "bar":
            pen.rectangle((x - step / 3, y, x + step / 3, base), COLORS[color])
        _write(pen, x, y - 14, str(value))
        _write(pen, x, base + 18, label, 14)
    if sort == "line":
        pen.line(tops, COLORS[color], 4)
    pen.line([(32, 56), (32, base), (SIDE - 12, base)], COLORS["black"], 2)
    _write(pen, SIDE / 2, 28, title, 24)
    lowest, *_, highest = sorted(values, key=values.__getitem__)
    return described(
        image,
        draw,
        f'This is a {sort} chart in {color} with the title "{title}". It compares {listed(values, "and", limit=6)}. '
        f"{highest} has the highest value, {values[highest]}, and {lowest} has the lowest, {values[lowest]}.",
        (
            "How far apart are the extremes?",
            f"They differ by {values[highest]} - {values[lowest]} = {values[highest] - values[lowest]}.",
        ),
    )


def table(draw: Random) -> Drawing:
    title, values = _figures(draw)
    year = draw.randint(1990, 2024)
    rows = [("Name", str(year), str(year + 1))]
    rows += [
        (label, str(value), str(value + draw.randint(-7, 20))) for label, value in values.items()
    ]
    image, pen = _sheet(draw)
    _write(pen, SIDE / 2, 34, title, 24)
    for line, row in enumerate(rows):
        for column, cell in enumerate(row):
            x, y = 29 + 130 * column, 70 + 48 * line
            pen.rectangle(
                (x, y, x + 130, y + 48), None if line else COLORS["beige"], COLORS["gray"]
            )
            _write(pen, x + 65, y + 24, cell, 20)
    label, _, later = draw.choice(rows[1:])
    lines = ["| " + " | ".join(row) + " |" for row in (rows[0], ("---",) * 3, *rows[1:])]
    question = f"What does the table give for {label} in {year + 1}?"
    answer = f'The table "{title}" gives {later} for {label} in {year + 1}.'
    return Drawing(
        image, [(question, answer), ("Write the table out in Markdown.", "\n".join(lines))]
    )


def page_from(part: Path) -> Callable[[Random], Drawing]:
    def page(draw: Random) -> Drawing:
        words = (
            str(draw.choice(shipped.rows(part, "prose"))).encode("ascii", "ignore").decode().split()
        )
        size = draw.randint(17, 24)
        lines = textwrap.wrap(" ".join(words[:70]), int(1.8 * SIDE / size))[
            : int(SIDE / size / 1.5) - 1
        ]
        image, pen = _sheet(draw)
        for number, line in enumerate(lines):
            _write(pen, 20, 1.5 * size * (number + 1), line, size, "lm")
        question = draw.choice(
            ("What does this page say?", "Transcribe the text.", "Read this to me.")
        )
        return Drawing(image, [(question, " ".join(lines))])

    return page
