"""Pictures that a seeded program draws, each with model-written questions and answers about it."""

from __future__ import annotations

import io
import random
from pathlib import Path

from stages.data import shipped
from stages.data.chats import PICTURE, Chat
from stages.data.picture_rows import PictureChat
from stages.data.pictures import Picture


def is_tiled(part: Path, number: int) -> bool:
    """Tiles take many times as long. But a model is served on them, and calibrating on a few scenes so gains much."""
    return part == shipped.CALIBRATION and number % 20 in (0, 2, 3)


def drawn_chat(part: Path, seed: int, number: int) -> PictureChat:
    """The sorts of picture take turns. `part` is that of the shipped text from which a page takes its words."""
    from stages.data.drawings import figures, scenes

    sorts = (
        scenes.landscape, figures.chart, scenes.still_life, scenes.texture, figures.page_from(part), scenes.landscape,
        scenes.shapes, figures.table, scenes.texture, scenes.still_life,
    )  # fmt: skip
    draw = random.Random(f"{part.name} {seed} {number}")
    drawing = sorts[number % len(sorts)](draw)
    drawing.image.save(file := io.BytesIO(), "JPEG", quality=draw.randint(70, 95))
    messages: list[dict[str, str]] = []
    for question, answer in drawing.turns:
        messages.append({"role": "user", "content": question if messages else PICTURE + question})
        messages.append({"role": "assistant", "content": answer})
    row = "A drawn picture"
    return PictureChat(
        Chat(messages), (Picture(file.getvalue(), row),), row, is_tiled(part, number)
    )
