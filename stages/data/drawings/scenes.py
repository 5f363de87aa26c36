"""Shapes, textures, and scenes that have some of a photograph's light, edges and grain."""

from __future__ import annotations

import math
from random import Random

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from pipeline.errors import listed
from stages.data.drawings.canvas import (
    COLORS,
    SIDE,
    Color,
    Drawing,
    as_image,
    clouds,
    described,
    material,
    photographed,
    shade_of,
)  # fmt: skip

_CORNERS = {"triangle": 3, "square": 4, "pentagon": 5, "hexagon": 6, "circle": 64}
_PLACES = {
    "at the top left": (0.27, 0.27), "at the top right": (0.73, 0.27),
    "at the bottom left": (0.27, 0.73), "at the bottom right": (0.73, 0.73),
}  # fmt: skip
_SKIES: dict[str, tuple[Color, Color]] = {  # at the top, and at the horizon
    "a clear blue sky at midday": ((58, 116, 200), (186, 212, 236)),
    "an overcast, gray sky": ((120, 126, 136), (206, 208, 210)),
    "the orange glow of a sunset": ((70, 66, 120), (248, 160, 78)),
    "a dark night sky": ((6, 8, 22), (34, 44, 80)),
}
_GROUNDS = {
    "a green meadow": "green",
    "dry sand": "beige",
    "calm water": "teal",
    "fresh snow": "white",
    "a field": "brown",
}
_COUNTS = ("no", "one", "two", "three", "four", "five", "six")


def shapes(draw: Random) -> Drawing:
    ground, *colors = draw.sample(list(COLORS), draw.randint(3, 5))
    image = Image.new("RGB", (SIDE, SIDE), COLORS[ground])
    items = []
    for color, place in zip(colors, draw.sample(list(_PLACES), len(colors)), strict=True):
        name, (x, y) = draw.choice(list(_CORNERS)), _PLACES[place]
        circle = x * SIDE, y * SIDE, draw.uniform(45, 95)
        ImageDraw.Draw(image).regular_polygon(
            circle, _CORNERS[name], draw.randint(0, 20), COLORS[color]
        )
        items.append((f"{color} {name}", place))
    parts = listed((f"the {item} {place}" for item, place in items), "and")
    item, place = draw.choice(items)
    description = (
        f"There are {_COUNTS[len(items)]} flat shapes on a plain {ground} background: {parts}."
    )
    return described(
        image, draw, description, (f"Where is the {item}?", f"It is {place} of the picture.")
    )


def texture(draw: Random) -> Drawing:
    color, *others = draw.sample(list(COLORS), 3)
    name, paint, remark = draw.choice((
        ("overlapping pebbles", _pebbles, "The larger ones hide parts of the smaller ones, with no gaps between."),
        ("fur or long fibers", _fibers, "The thin strands lie in roughly one direction, and some catch the light."),
        ("a brick wall", _bricks, "The rows are offset from each other, with lines of mortar between them."),
        ("polished stone with veins", _veins, "The bands wind across the whole surface, and never quite repeat."),
    ))  # fmt: skip
    image = photographed(paint(draw, [color, color, color, *others]), draw)
    return described(
        image,
        draw,
        f"The image is a close-up of a surface that looks like {name}. It is mostly {color}, with some "
        f"{listed(others, 'and')}. {remark}",
        (
            "Are there any people or animals?",
            f"No, nobody is visible. The {color} surface fills the entire frame.",
        ),
    )


def _pebbles(draw: Random, colors: list[str]) -> Image.Image:
    """Their sizes follow a power law, as those of the things in a photograph do."""
    image = material(shade_of(colors[0], draw), draw, 0.2)
    pen = ImageDraw.Draw(image)
    for _ in range(1500):
        x, y = draw.uniform(0, SIDE), draw.uniform(0, SIDE)
        width = min(110, 7 / math.sqrt(draw.random() + 1e-3))
        height = width * draw.uniform(0.6, 1.3)
        pen.ellipse(
            (x - width, y - height, x + width, y + height), shade_of(draw.choice(colors), draw, 60)
        )
    return as_image(np.asarray(image) * (1 + 0.15 * clouds(draw, 1))[..., None])


def _fibers(draw: Random, colors: list[str]) -> Image.Image:
    image = material(shade_of(colors[0], draw), draw, 0.3)
    pen, slant, swirl = ImageDraw.Draw(image), draw.uniform(0, math.pi), clouds(draw, 0)
    for _ in range(5000):
        x, y, length = draw.randrange(SIDE), draw.randrange(SIDE), draw.uniform(10, 50)
        angle = slant + 0.5 * swirl[y, x] + draw.gauss(0, 0.12)
        end = x + length * math.cos(angle), y + length * math.sin(angle)
        pen.line([(x, y), end], shade_of(draw.choice(colors), draw, 60), draw.randint(1, 2))
    return image


def _bricks(draw: Random, colors: list[str]) -> Image.Image:
    image = Image.new("RGB", (SIDE, SIDE), shade_of("gray", draw, 60))
    pen, height = ImageDraw.Draw(image), draw.randint(22, 70)
    for row, y in enumerate(range(0, SIDE, height)):
        for x in range(-height * (row % 2), SIDE, 2 * height):
            pen.rectangle(
                (x, y, x + 2 * height - 5, y + height - 5), shade_of(draw.choice(colors), draw)
            )
    return as_image(np.asarray(image) * (1 + 0.16 * clouds(draw, 1.2))[..., None])


def _veins(draw: Random, colors: list[str]) -> Image.Image:
    image = material(shade_of(colors[0], draw), draw, 0.12)
    for color in colors[-2:]:
        bands = np.sin(draw.uniform(1.5, 4) * clouds(draw, 0.2, draw.uniform(1, 4))) ** 8
        image.paste(shade_of(color, draw), mask=as_image(230 * bands))
    return image


def landscape(draw: Random) -> Drawing:
    sky, ground = draw.choice(list(_SKIES)), draw.choice(list(_GROUNDS))
    horizon = int(SIDE * draw.uniform(0.45, 0.65))
    rows = np.arange(SIDE)[:, None]
    nearness = (rows / horizon).clip(0, 1)[..., None]
    top, low = map(np.array, _SKIES[sky])
    image = as_image(
        top * (1 - nearness) + low * nearness + 22 * clouds(draw, 0.5, 3).clip(0)[..., None]
    )
    for distance in (3, 2, 1):
        ridge = horizon - 25 * distance + 22 * clouds(draw, 0.3)[0]
        hazy = tuple((low * distance + np.array(shade_of("green", draw)) * 3) // 7)
        image.paste(material(hazy, draw, 0.14), mask=as_image(255 * (rows > ridge)))
    floor = material(shade_of(_GROUNDS[ground], draw), draw, 0.18, 1.1, 4)
    image.paste(floor.crop((0, horizon, SIDE, SIDE)), (0, horizon))
    count, (things, paint) = (
        draw.randint(2, 5),
        draw.choice((("trees", _tree), ("buildings", _building))),
    )
    for place in range(count):
        x = SIDE * (0.2 + 0.6 * (place + draw.random()) / count)
        paint(image, draw, x, horizon + draw.uniform(5, 50), draw.uniform(70, 190))
    return described(
        photographed(image, draw),
        draw,
        f"The image shows an outdoor scene under {sky}. In the foreground there is {ground}, and behind it stand "
        f"{_COUNTS[count]} {things}. Hills rise in the distance, where they fade into the haze. The place seems quiet.",
        (
            "What can you tell about the light?",
            f"There is {sky}, which sets the colors of the hills and the {things}.",
        ),
    )


def _tree(image: Image.Image, draw: Random, x: float, foot: float, height: float) -> None:
    pen = ImageDraw.Draw(image)
    pen.line(
        [(x, foot), (x + draw.gauss(0, 4), foot - 0.7 * height)],
        shade_of("brown", draw),
        int(height / 14),
    )
    for _ in range(500):
        leaf = draw.gauss(x, height / 8), draw.gauss(foot - 0.72 * height, height / 7)
        pen.circle(leaf, draw.uniform(1, 4), shade_of("green", draw, 55))


def _building(image: Image.Image, draw: Random, x: float, foot: float, height: float) -> None:
    pen, half = ImageDraw.Draw(image), draw.randint(25, 50)
    wall = shade_of(draw.choice(("gray", "beige", "white", "brown", "red")), draw)
    pen.rectangle((x - half, foot - height, x + half, foot), wall)
    pen.rectangle(
        (x + half, foot - height + 4, x + half + 12, foot), tuple(value * 3 // 5 for value in wall)
    )
    for top in range(int(foot - height) + 8, int(foot) - 16, 20):
        for left in range(int(x) - half + 6, int(x) + half - 10, 15):
            pen.rectangle(
                (left, top, left + 8, top + 11),
                shade_of(draw.choice(("black", "black", "yellow")), draw),
            )


def still_life(draw: Random) -> Drawing:
    wall, table, *colors = draw.sample(list(COLORS), draw.randint(4, 5))
    edge = int(SIDE * draw.uniform(0.4, 0.55))
    image = material(shade_of(wall, draw), draw, 0.16, 0.2)
    image.paste(
        material(shade_of(table, draw), draw, 0.15, 0.9, 12).crop((0, edge, SIDE, SIDE)), (0, edge)
    )
    items = []
    for place, color in enumerate(colors):
        name = draw.choice(("ball", "vase", "bottle", "bowl", "cup"))
        x = SIDE * (0.15 + 0.7 * (place + 0.5) / len(colors))
        _turned_object(
            image,
            name,
            shade_of(color, draw),
            x,
            edge + draw.uniform(70, 130),
            draw.uniform(45, 80),
        )
        items.append(f"{color} {name}")
    objects = listed((f"one {item}" for item in items), "and")
    return described(
        photographed(image, draw),
        draw,
        f"This looks like a still life, taken indoors. From left to right, {objects} stand on a {table} table. "
        f"They are smooth and glossy, and cast soft shadows. The {wall} wall is out of focus.",
        (
            "What is on the left?",
            f"The object on the left is the {items[0]}, right next to the {items[1]}.",
        ),
    )


_PROFILES = {  # a height, and radii from the foot to the top, in units of the size
    "ball": (2.0, (0, 0.66, 0.87, 0.97, 1, 0.97, 0.87, 0.66, 0)),
    "vase": (2.8, (0.45, 0.75, 0.9, 0.8, 0.5, 0.3, 0.32, 0.5)),
    "bottle": (3.2, (0.5, 0.55, 0.55, 0.55, 0.5, 0.22, 0.17, 0.2)),
    "bowl": (0.9, (0.45, 0.8, 1.05, 1.15)),
    "cup": (1.5, (0.5, 0.62, 0.68, 0.72)),
}


def _turned_object(
    image: Image.Image, name: str, color: Color, x: float, foot: float, size: float
) -> None:
    """A solid that is round about its upright axis, lit from the left."""
    shadow = Image.new("L", image.size)
    ImageDraw.Draw(shadow).ellipse(
        (x - 0.6 * size, foot - 0.3 * size, x + 1.6 * size, foot + 0.15 * size), 170
    )
    image.paste(COLORS["black"], mask=shadow.filter(ImageFilter.GaussianBlur(9)))
    height, radii = _PROFILES[name]
    level = (foot - np.arange(SIDE)[:, None]) / (height * size)
    radius = size * np.interp(level, np.linspace(0, 1, len(radii)), radii, left=0, right=0)
    across = ((np.arange(SIDE) - x) / (radius + 1e-6)).clip(-1, 1)
    facing = (0.85 * np.sqrt(1 - across**2) - 0.5 * across).clip(0)
    gloss = 150 * facing**60 * np.exp(-8 * (level - 0.6) ** 2)
    lit = (0.3 + 0.8 * facing)[..., None] * np.array(color) + gloss[..., None]
    image.paste(as_image(lit), mask=as_image(255 * ((abs(across) < 1) & (radius > 0))))
