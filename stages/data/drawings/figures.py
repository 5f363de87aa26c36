"""Charts, tables and pages of text.

`draw` is the seeded random generator. Sizes and coordinates are in pixels, from the top left.
"""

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
_CELL_WIDTH = 130  # of a table, in pixels
_CELL_HEIGHT = 48
_MOST_WORDS = 70  # on a page


def _sheet(draw: Random) -> tuple[Image.Image, ImageDraw.ImageDraw]:
    """A blank sheet of paper, and a pen for it."""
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
    values = draw.sample(range(8, 99), len(labels))
    return title, dict(zip(labels, values, strict=True))


def chart(draw: Random) -> Drawing:
    """Draws a bar chart or a line chart."""
    title, values = _figures(draw)
    sort = draw.choice(("bar", "line"))
    color = draw.choice(("red", "green", "blue", "orange", "purple"))
    image, pen = _sheet(draw)
    step = (SIDE - 48) / len(values)  # from one value to the next, in pixels
    base = SIDE - 50  # the height of the axis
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
    lowest, *_, highest = sorted(values, key=lambda label: values[label])
    high = values[highest]
    low = values[lowest]
    labels = listed(values, "and", limit=6)
    description = (
        f'This is a {sort} chart in {color} with the title "{title}". It compares {labels}. '
        f"{highest} has the highest value, {high}, and {lowest} has the lowest, {low}."
    )
    question = "How far apart are the extremes?"
    answer = f"They differ by {high} - {low} = {high - low}."
    return described(image, draw, description, (question, answer))


def table(draw: Random) -> Drawing:
    """Draws a table of figures for two years."""
    title, values = _figures(draw)
    year = draw.randint(1990, 2024)
    rows = [("Name", str(year), str(year + 1))]
    for label, value in values.items():
        next_value = value + draw.randint(-7, 20)
        rows.append((label, str(value), str(next_value)))
    image, pen = _sheet(draw)
    _write(pen, SIDE / 2, 34, title, 24)
    for line, row in enumerate(rows):
        for column, cell in enumerate(row):
            x = 29 + _CELL_WIDTH * column
            y = 70 + _CELL_HEIGHT * line
            fill = COLORS["beige"] if line == 0 else None
            pen.rectangle((x, y, x + _CELL_WIDTH, y + _CELL_HEIGHT), fill, outline=COLORS["gray"])
            _write(pen, x + _CELL_WIDTH // 2, y + _CELL_HEIGHT // 2, cell, size=20)
    label, _, later = draw.choice(rows[1:])
    markdown_rows = [rows[0], ("---", "---", "---"), *rows[1:]]
    markdown = "\n".join("| " + " | ".join(row) + " |" for row in markdown_rows)
    question = f"What does the table give for {label} in {year + 1}?"
    answer = f'The table "{title}" gives {later} for {label} in {year + 1}.'
    return Drawing(image, [(question, answer), ("Write the table out in Markdown.", markdown)])


def page_from(part: Path) -> Callable[[Random], Drawing]:
    """Returns a function that draws a page of prose from that part of the shipped text."""

    def page(draw: Random) -> Drawing:
        prose = str(draw.choice(shipped.rows(part, "prose")))
        words = prose.encode("ascii", "ignore").decode().split()
        size = draw.randint(17, 24)
        line_length = int(1.8 * SIDE / size)  # in characters
        most_lines = int(SIDE / size / 1.5) - 1
        lines = textwrap.wrap(" ".join(words[:_MOST_WORDS]), line_length)[:most_lines]
        image, pen = _sheet(draw)
        for number, line in enumerate(lines):
            _write(pen, 20, 1.5 * size * (number + 1), line, size, "lm")
        question = draw.choice(
            ("What does this page say?", "Transcribe the text.", "Read this to me.")
        )
        return Drawing(image, [(question, " ".join(lines))])

    return page
