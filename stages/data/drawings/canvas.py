"""What all drawings share: their size, their colors, and what a camera does to a scene.

Throughout `drawings/`, `draw` is the seeded random generator, and `pen` is Pillow's ImageDraw.
"""

from __future__ import annotations

from dataclasses import dataclass
from random import Random

import numpy as np
from PIL import Image, ImageFilter

Color = tuple[int, ...]
SIDE = 448  # in pixels
COLORS: dict[str, Color] = {
    "red": (196, 48, 44),
    "orange": (232, 136, 40),
    "yellow": (236, 208, 70),
    "green": (66, 140, 72),
    "teal": (40, 140, 144),
    "blue": (52, 96, 184),
    "purple": (124, 72, 160),
    "pink": (232, 150, 176),
    "brown": (122, 82, 52),
    "beige": (214, 192, 160),
    "gray": (128, 130, 134),
    "black": (28, 28, 32),
    "white": (238, 238, 234),
}
_DESCRIBE = (
    "Describe this picture.",
    "What is shown here?",
    "Tell me what you see.",
    "Can you describe the image in detail?",
    "Write a caption for this image, and then say more about it.",
    "What is in this image?",
)


@dataclass(frozen=True)
class Drawing:
    image: Image.Image
    turns: list[tuple[str, str]]  # questions and their answers


def described(
    image: Image.Image, draw: Random, description: str, *further: tuple[str, str]
) -> Drawing:
    """A drawing whose first question asks for the description, and which has `further` turns."""
    return Drawing(image, [(draw.choice(_DESCRIBE), description), *further])


def shade_of(name: str, draw: Random, spread: int = 22) -> Color:
    """The named color, lighter or darker by up to `spread`, and with a slight tint."""
    lightness = draw.randint(-spread, spread)
    channels = []
    for value in COLORS[name]:
        tint = draw.randint(-8, 8)
        channels.append(min(255, max(0, value + lightness + tint)))
    return tuple(channels)


def clouds(draw: Random, roughness: float, stretch: float = 1) -> np.ndarray:
    """Makes [SIDE, SIDE] of noise with a mean of 0 and a standard deviation of 1.

    Its amplitude at the frequency f is 1 / f ** (2 - roughness). So a roughness of 2 is white
    noise, 1 falls as a photograph's spectrum does, and 0 is smooth. A `stretch` above 1 draws the
    features out horizontally.
    """
    generator = np.random.default_rng(draw.getrandbits(32))
    frequencies = np.fft.fftfreq(SIDE)
    radius = np.hypot(frequencies[:, None], stretch * frequencies[None, :]) + 1 / SIDE
    white_spectrum = np.fft.fft2(generator.standard_normal((SIDE, SIDE)))
    values = np.fft.ifft2(white_spectrum / radius ** (2 - roughness)).real
    noise: np.ndarray = (values - values.mean()) / values.std()
    return noise


def as_image(values: np.ndarray) -> Image.Image:
    return Image.fromarray(values.clip(0, 255).astype(np.uint8))


def material(
    color: Color, draw: Random, contrast: float, roughness: float = 1, stretch: float = 1
) -> Image.Image:
    """A surface of one color, unevenly light."""
    light = 1 + contrast * clouds(draw, roughness, stretch)
    return as_image(light[..., None] * np.array(color))


def photographed(image: Image.Image, draw: Random) -> Image.Image:
    """Adds uneven light, a lens's blur and a sensor's noise.

    Some pictures become close-ups, as a tile of a large picture is.
    """
    if draw.random() < 0.5:
        side = int(SIDE * draw.uniform(0.55, 0.9))
        margin = (SIDE - side) // 2
        middle = (margin, margin, margin + side, margin + side)
        image = image.resize((SIDE, SIDE), Image.Resampling.BICUBIC, box=middle)
    blur = ImageFilter.GaussianBlur(draw.uniform(0.4, 1.8))
    values = np.asarray(image.filter(blur), np.float64)
    light = 1 + 0.1 * clouds(draw, 0.1)
    grain = draw.uniform(1, 4) * clouds(draw, 1.8)
    return as_image(values * light[..., None] + grain[..., None])
