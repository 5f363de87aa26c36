"""Chats with pictures, in the forms that data files give them."""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.errors import UserError
from stages.data.chats import PICTURE, Chat, cleaned, content_of
from stages.data.pictures import Picture

PICTURE_COLUMNS = ("image", "images")
_PART_TYPES = ("image", "image_url", "input_image")
_PART_KEYS = ("image", "image_url", "path", "url")
_PLACEHOLDER = re.compile(r"<image>\n?")  # in a text, for the next picture of the row's column


@dataclass(frozen=True)
class PictureChat:
    """A chat whose pictures each have their place in it."""

    chat: Chat  # with PICTURE in its text where each one stands
    pictures: tuple[Picture, ...]
    row: str  # names it in an error
    # False turns off the processor's `do_image_splitting`. Some processors scale even a small
    # picture up, to cut it into many tiles.
    may_be_tiled: bool = True


@dataclass(frozen=True)
class PictureRow:
    """A chat with pictures, as it was read.

    Nothing of its pictures has been checked, as the model may not see any.
    """

    chat: Chat
    beside: list[Any]  # the pictures in a column of their own
    folder: Path  # where a picture's relative path starts
    row: str  # names it in an error

    @property
    def has_picture_parts(self) -> bool:
        """Whether the content of any message has a part that is a picture."""
        contents = [content_of(message) for message in self.chat.messages]
        for content in contents:
            if isinstance(content, list) and any(map(_is_picture, content)):
                return True
        return False

    def parsed(self) -> PictureChat:
        """Gives each picture its place.

        A place is a part of a message's content that is a picture, or an `<image>` in its text. If
        the chat marks none, the column's pictures come before its first question.
        """
        unplaced = list(self.beside)
        values = []  # the pictures as the row gives them, in the order of their places
        messages = []
        for message in self.chat.messages:
            text = ""
            for piece in self._pieces(content_of(message)):
                if isinstance(piece, str):
                    text += piece.replace(PICTURE, "")
                else:
                    text += PICTURE
                    values.append(self._value_of(piece, unplaced))
            messages.append(message | {"content": text})
        # With unlimited room no text is cut, so no picture loses its place.
        chat = cleaned(Chat(messages, self.chat.tools), sys.maxsize, self.row)
        if unplaced:
            if values:
                raise UserError(
                    f"{self.row} has more pictures than places for them. "
                    "Mark each place with <image>."
                )
            question = self._first_question(chat)
            question["content"] = PICTURE * len(unplaced) + question["content"]
            values = unplaced
        pictures = tuple(Picture.of(value, self.folder, self.row) for value in values)
        return PictureChat(chat, pictures, self.row)

    def _first_question(self, chat: Chat) -> Any:
        for message in chat.messages:
            if message["role"] == "user":
                return message
        raise UserError(
            f"{self.row} has a picture, and no message with the role user to put it in. Add one."
        )

    def _pieces(self, content: Any) -> Iterator[str | Mapping[str, Any]]:
        """A message's texts and its picture parts, in order."""
        parts = content if isinstance(content, list) else [content or ""]
        for part in parts:
            if _is_picture(part):
                yield part
                continue
            text = part.get("text") if isinstance(part, dict) else part
            if not isinstance(text, str):
                raise UserError(
                    f"{self.row} has a part that is neither text nor a picture. Remove it."
                )
            first, *others = _PLACEHOLDER.split(text)
            yield first
            for after_picture in others:
                # Beside picture parts, a placeholder only repeats what those say.
                if not self.has_picture_parts:
                    yield {"type": "image"}
                yield after_picture

    def _value_of(self, part: Mapping[str, Any], unplaced: list[Any]) -> Any:
        """The part's own picture, or else the column's next one."""
        for key in _PART_KEYS:
            if part.get(key):
                return part[key]
        if not unplaced:
            raise UserError(
                f"{self.row} has a place for a picture, and no picture for it. "
                "Add it to its images."
            )
        return unplaced.pop(0)


def with_pictures(
    chat: Chat, record: Mapping[str, Any], folder: Path, row: str
) -> Chat | PictureRow:
    """The chat together with its record's pictures, or the chat itself if it has none."""
    beside = []
    for name, value in record.items():
        if is_picture_column(name) and value:
            beside += _as_list(value)
    pictured = PictureRow(chat, beside, folder, row)
    return pictured if beside or pictured.has_picture_parts else chat


def is_picture_column(name: str) -> bool:
    return name.strip().lower() in PICTURE_COLUMNS


def _as_list(value: Any) -> list[Any]:
    """A column's value as a list of pictures. A table's cell holds several paths as JSON."""
    if isinstance(value, str) and value.startswith("["):
        with suppress(ValueError):
            value = json.loads(value)
    return value if isinstance(value, list) else [value]


def _is_picture(part: Any) -> bool:
    if not isinstance(part, dict):
        return False
    return str(part.get("type")).lower() in _PART_TYPES or bool(part.get("image"))
