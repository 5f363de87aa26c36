"""Pictures that a seeded program draws, each with model-written questions and answers."""

from __future__ import annotations

import io
import random
from pathlib import Path

from stages.data import shipped
from stages.data.chats import PICTURE, Chat
from stages.data.picture_rows import PictureChat
from stages.data.pictures import Picture

_CYCLE = 20  # pictures
_TILED_IN_CYCLE = (0, 2, 3)  # a landscape, a still life and a texture


def is_tiled(part: Path, number: int) -> bool:
    """Whether the processor may cut that picture into tiles.

    A tiled picture takes many times as long. But a served model gets tiles, so tiling a few of the
    calibration pictures gains much.
    """
    return part == shipped.CALIBRATION and number % _CYCLE in _TILED_IN_CYCLE


def drawn_chat(part: Path, seed: int, number: int) -> PictureChat:
    """Draws the picture with that number, and makes a chat about it.

    The sorts of picture take turns. `part` is `shipped.CALIBRATION` or `shipped.HELD_OUT`. It is
    in the seed, and a picture of a page takes its words from there.
    """
    from stages.data.drawings import figures, scenes

    sorts = (
        scenes.landscape,
        figures.chart,
        scenes.still_life,
        scenes.texture,
        figures.page_from(part),
        scenes.landscape,
        scenes.shapes,
        figures.table,
        scenes.texture,
        scenes.still_life,
    )
    draw = random.Random(f"{part.name} {seed} {number}")
    sort = sorts[number % len(sorts)]
    drawing = sort(draw)
    file = io.BytesIO()
    drawing.image.save(file, "JPEG", quality=draw.randint(70, 95))
    messages: list[dict[str, str]] = []
    for question, answer in drawing.turns:
        if not messages:
            question = PICTURE + question
        messages.append({"role": "user", "content": question})
        messages.append({"role": "assistant", "content": answer})
    row = "A drawn picture"
    picture = Picture(file.getvalue(), row)
    return PictureChat(Chat(messages), (picture,), row, may_be_tiled=is_tiled(part, number))
