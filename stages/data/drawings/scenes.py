"""Shapes, textures, and scenes that have some of a photograph's light, edges and grain.

`draw` is the seeded random generator. Sizes and coordinates are in pixels, from the top left.
"""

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
)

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
    """Draws a few flat shapes on a plain background."""
    ground, *colors = draw.sample(list(COLORS), draw.randint(3, 5))
    image = Image.new("RGB", (SIDE, SIDE), COLORS[ground])
    items = []
    for color, place in zip(colors, draw.sample(list(_PLACES), len(colors)), strict=True):
        name = draw.choice(list(_CORNERS))
        x, y = _PLACES[place]
        circle = x * SIDE, y * SIDE, draw.uniform(45, 95)
        rotation = draw.randint(0, 20)
        ImageDraw.Draw(image).regular_polygon(circle, _CORNERS[name], rotation, COLORS[color])
        items.append((f"{color} {name}", place))
    parts = listed((f"the {item} {place}" for item, place in items), "and")
    item, place = draw.choice(items)
    description = (
        f"There are {_COUNTS[len(items)]} flat shapes on a plain {ground} background: {parts}."
    )
    question = f"Where is the {item}?"
    answer = f"It is {place} of the picture."
    return described(image, draw, description, (question, answer))


def texture(draw: Random) -> Drawing:
    """Draws a close-up of a surface."""
    color, *others = draw.sample(list(COLORS), 3)
    surfaces = (
        (
            "overlapping pebbles",
            _pebbles,
            "The larger ones hide parts of the smaller ones, with no gaps between.",
        ),
        (
            "fur or long fibers",
            _fibers,
            "The thin strands lie in roughly one direction, and some catch the light.",
        ),
        (
            "a brick wall",
            _bricks,
            "The rows are offset from each other, with lines of mortar between them.",
        ),
        (
            "polished stone with veins",
            _veins,
            "The bands wind across the whole surface, and never quite repeat.",
        ),
    )
    name, paint, remark = draw.choice(surfaces)
    palette = [color, color, color, *others]
    image = photographed(paint(draw, palette), draw)
    description = (
        f"The image is a close-up of a surface that looks like {name}. It is mostly {color}, "
        f"with some {listed(others, 'and')}. {remark}"
    )
    question = "Are there any people or animals?"
    answer = f"No, nobody is visible. The {color} surface fills the entire frame."
    return described(image, draw, description, (question, answer))


def _unevenly_lit(
    image: Image.Image, draw: Random, contrast: float, roughness: float
) -> Image.Image:
    light = 1 + contrast * clouds(draw, roughness)
    return as_image(np.asarray(image) * light[..., None])


def _pebbles(draw: Random, colors: list[str]) -> Image.Image:
    """Paints pebbles. Their sizes follow a power law, as those of a photograph's things do."""
    image = material(shade_of(colors[0], draw), draw, 0.2)
    pen = ImageDraw.Draw(image)
    for _ in range(1500):
        x = draw.uniform(0, SIDE)
        y = draw.uniform(0, SIDE)
        width = min(110, 7 / math.sqrt(draw.random() + 1e-3))
        height = width * draw.uniform(0.6, 1.3)
        shade = shade_of(draw.choice(colors), draw, spread=60)
        pen.ellipse((x - width, y - height, x + width, y + height), shade)
    return _unevenly_lit(image, draw, contrast=0.15, roughness=1)


def _fibers(draw: Random, colors: list[str]) -> Image.Image:
    image = material(shade_of(colors[0], draw), draw, 0.3)
    pen = ImageDraw.Draw(image)
    slant = draw.uniform(0, math.pi)
    swirl = clouds(draw, roughness=0)
    for _ in range(5000):
        x = draw.randrange(SIDE)
        y = draw.randrange(SIDE)
        length = draw.uniform(10, 50)
        angle = slant + 0.5 * swirl[y, x] + draw.gauss(0, 0.12)
        end = x + length * math.cos(angle), y + length * math.sin(angle)
        shade = shade_of(draw.choice(colors), draw, spread=60)
        pen.line([(x, y), end], shade, width=draw.randint(1, 2))
    return image


def _bricks(draw: Random, colors: list[str]) -> Image.Image:
    image = Image.new("RGB", (SIDE, SIDE), shade_of("gray", draw, 60))
    pen = ImageDraw.Draw(image)
    height = draw.randint(22, 70)
    width = 2 * height
    mortar = 5
    for row, y in enumerate(range(0, SIDE, height)):
        start = -height if row % 2 else 0
        for x in range(start, SIDE, width):
            shade = shade_of(draw.choice(colors), draw)
            pen.rectangle((x, y, x + width - mortar, y + height - mortar), shade)
    return _unevenly_lit(image, draw, contrast=0.16, roughness=1.2)


def _veins(draw: Random, colors: list[str]) -> Image.Image:
    image = material(shade_of(colors[0], draw), draw, 0.12)
    for color in colors[-2:]:
        frequency = draw.uniform(1.5, 4)
        stretch = draw.uniform(1, 4)
        bands = np.sin(frequency * clouds(draw, roughness=0.2, stretch=stretch)) ** 8
        image.paste(shade_of(color, draw), mask=as_image(230 * bands))
    return image


def landscape(draw: Random) -> Drawing:
    """Draws a sky, hills, the ground, and trees or buildings."""
    sky = draw.choice(list(_SKIES))
    ground = draw.choice(list(_GROUNDS))
    horizon = int(SIDE * draw.uniform(0.45, 0.65))
    image = _sky_and_hills(draw, sky, horizon)
    ground_color = shade_of(_GROUNDS[ground], draw)
    floor = material(ground_color, draw, contrast=0.18, roughness=1.1, stretch=4)
    image.paste(floor.crop((0, horizon, SIDE, SIDE)), (0, horizon))
    count = draw.randint(2, 5)
    things, paint = draw.choice((("trees", _tree), ("buildings", _building)))
    for place in range(count):
        x = SIDE * (0.2 + 0.6 * (place + draw.random()) / count)
        foot = horizon + draw.uniform(5, 50)
        height = draw.uniform(70, 190)
        paint(image, draw, x, foot, height)
    description = (
        f"The image shows an outdoor scene under {sky}. In the foreground there is {ground}, "
        f"and behind it stand {_COUNTS[count]} {things}. Hills rise in the distance, "
        "where they fade into the haze. The place seems quiet."
    )
    question = "What can you tell about the light?"
    answer = f"There is {sky}, which sets the colors of the hills and the {things}."
    return described(photographed(image, draw), draw, description, (question, answer))


def _sky_and_hills(draw: Random, sky: str, horizon: int) -> Image.Image:
    """Paints a cloudy sky, and three ridges that take on its color with their distance."""
    rows = np.arange(SIDE)[:, None]
    nearness = (rows / horizon).clip(0, 1)[..., None]  # to the horizon
    top, low = map(np.array, _SKIES[sky])
    gradient = top * (1 - nearness) + low * nearness
    cloud_cover = clouds(draw, roughness=0.5, stretch=3).clip(0)
    image = as_image(gradient + 22 * cloud_cover[..., None])
    for distance in (3, 2, 1):
        ridge = horizon - 25 * distance + 22 * clouds(draw, roughness=0.3)[0]
        green = np.array(shade_of("green", draw))
        hazy = tuple((low * distance + green * 3) // 7)
        image.paste(material(hazy, draw, contrast=0.14), mask=as_image(255 * (rows > ridge)))
    return image


def _tree(image: Image.Image, draw: Random, x: float, foot: float, height: float) -> None:
    pen = ImageDraw.Draw(image)
    trunk_top = x + draw.gauss(0, 4), foot - 0.7 * height
    pen.line([(x, foot), trunk_top], shade_of("brown", draw), width=int(height / 14))
    for _ in range(500):
        leaf = draw.gauss(x, height / 8), draw.gauss(foot - 0.72 * height, height / 7)
        pen.circle(leaf, draw.uniform(1, 4), shade_of("green", draw, 55))


def _building(image: Image.Image, draw: Random, x: float, foot: float, height: float) -> None:
    pen = ImageDraw.Draw(image)
    half_width = draw.randint(25, 50)
    roof = foot - height
    wall = shade_of(draw.choice(("gray", "beige", "white", "brown", "red")), draw)
    pen.rectangle((x - half_width, roof, x + half_width, foot), wall)
    shaded_wall = tuple(value * 3 // 5 for value in wall)
    pen.rectangle((x + half_width, roof + 4, x + half_width + 12, foot), shaded_wall)
    for top in range(int(roof) + 8, int(foot) - 16, 20):
        for left in range(int(x) - half_width + 6, int(x) + half_width - 10, 15):
            window = shade_of(draw.choice(("black", "black", "yellow")), draw)
            pen.rectangle((left, top, left + 8, top + 11), window)


def still_life(draw: Random) -> Drawing:
    """Draws two or three glossy objects on a table."""
    wall, table, *colors = draw.sample(list(COLORS), draw.randint(4, 5))
    edge = int(SIDE * draw.uniform(0.4, 0.55))
    image = material(shade_of(wall, draw), draw, contrast=0.16, roughness=0.2)
    wood = material(shade_of(table, draw), draw, contrast=0.15, roughness=0.9, stretch=12)
    image.paste(wood.crop((0, edge, SIDE, SIDE)), (0, edge))
    items = []
    for place, color in enumerate(colors):
        name = draw.choice(("ball", "vase", "bottle", "bowl", "cup"))
        x = SIDE * (0.15 + 0.7 * (place + 0.5) / len(colors))
        shade = shade_of(color, draw)
        foot = edge + draw.uniform(70, 130)
        size = draw.uniform(45, 80)
        _turned_object(image, name, shade, x, foot, size)
        items.append(f"{color} {name}")
    objects = listed((f"one {item}" for item in items), "and")
    description = (
        f"This looks like a still life, taken indoors. From left to right, {objects} stand on a "
        f"{table} table. They are smooth and glossy, and cast soft shadows. "
        f"The {wall} wall is out of focus."
    )
    question = "What is on the left?"
    answer = f"The object on the left is the {items[0]}, right next to the {items[1]}."
    return described(photographed(image, draw), draw, description, (question, answer))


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
    """Paints a solid that is round about its upright axis, lit from the left."""
    shadow = Image.new("L", image.size)
    shadow_box = (x - 0.6 * size, foot - 0.3 * size, x + 1.6 * size, foot + 0.15 * size)
    ImageDraw.Draw(shadow).ellipse(shadow_box, fill=170)
    image.paste(COLORS["black"], mask=shadow.filter(ImageFilter.GaussianBlur(9)))
    height, radii = _PROFILES[name]
    # [rows, 1]: 0 at the foot, and 1 at the top.
    level = (foot - np.arange(SIDE)[:, None]) / (height * size)
    radius = size * np.interp(level, np.linspace(0, 1, len(radii)), radii, left=0, right=0)
    # [rows, columns]: -1 at the left edge, and 1 at the right.
    across = ((np.arange(SIDE) - x) / (radius + 1e-6)).clip(-1, 1)
    facing = (0.85 * np.sqrt(1 - across**2) - 0.5 * across).clip(0)
    gloss = 150 * facing**60 * np.exp(-8 * (level - 0.6) ** 2)
    lit = (0.3 + 0.8 * facing)[..., None] * np.array(color) + gloss[..., None]
    is_inside = (abs(across) < 1) & (radius > 0)
    image.paste(as_image(lit), mask=as_image(255 * is_inside))
