"""A conversation as the served model would see it, and where in that text the assistant speaks."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from itertools import product
from typing import Any

from stages.data.chats import PICTURE, Chat, without_system, without_tools

REFUSED = "The chat template refuses them, so they became plain text"
_NOW = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_TODAY = datetime(
    2025, 1, 1
)  # for templates that print the date: the bytes must not depend on the day of the run
_MARK = "\ue000"  # of Unicode's private use, so that no text begins or ends as it does

Render = Callable[[Chat], str | None]
"""Gives None for a chat that it refuses."""


@dataclass(frozen=True)
class Transcript:
    text: str
    answers: list[
        tuple[int, int]
    ]  # the start and the end of each of the assistant's turns, in characters
    change: str | None  # why and how it departs from the chat that was given

    def scored(self, ids: Sequence[int], encode: Callable[[str], list[int]]) -> list[bool]:
        """For each of the text's `ids`, whether it predicts a token of an answer.

        The token after an answer ends the turn, which is the assistant's doing too.
        """
        predicting: set[int] = set()
        for start, end in self.answers:
            first = shared_length(ids, encode(self.text[:start]))
            after = shared_length(ids, encode(self.text[:end]))
            predicting.update(range(first - 1, after))
        return [position in predicting for position in range(len(ids))]


def transcript(chat: Chat, tokenizer: Any, has_pictures: bool = False) -> Transcript:
    """In the richest form that the model's template takes without leaving anything out."""
    forms = (
        (chat, None),
        (
            without_tools(chat),
            "The chat template does not take their tools or turns, so those became ordinary turns",
        ),
        (
            without_system(chat),
            "The chat template takes no system prompt, so that went into the user's turn",
        ),
    )
    ways = (_with_pictures,) if has_pictures else (str, _as_one_part)
    renders = [partial(_by_template, tokenizer, way) for way in ways if tokenizer.chat_template]
    for render, (form, change) in product(renders, forms):
        if (text := render(form)) and all(render(other) != text for other in _altered(form)):
            return Transcript(text, list(_answers(form, text, render)), change)
    text = _as_plain_text(plain := without_tools(chat))
    change = REFUSED if renders else "The model has no chat template, so they became plain text"
    return Transcript(text, list(_answers(plain, text, _as_plain_text)), change)


def _as_one_part(text: str) -> list[dict[str, str]]:
    """Some templates of models that see pictures read only lists of parts."""
    return [{"type": "text", "text": text}]


def _with_pictures(text: str) -> list[dict[str, str]]:
    pieces = [piece for piece in re.split(f"({PICTURE})", text) if piece] or [""]
    return [
        {"type": "image"} if piece == PICTURE else {"type": "text", "text": piece}
        for piece in pieces
    ]


def _by_template(tokenizer: Any, as_content: Callable[[str], object], chat: Chat) -> str | None:
    messages = [message | {"content": as_content(message["content"])} for message in chat.messages]
    try:
        template = tokenizer.get_chat_template(tools=chat.tools)
        template = _NOW.sub(lambda call: json.dumps(_TODAY.strftime(call[2])), template)
        return str(
            tokenizer.apply_chat_template(
                messages, chat.tools, chat_template=template, tokenize=False
            )
        )
    except Exception:  # a template is a program, and may raise anything
        return None


def _as_plain_text(chat: Chat) -> str:
    return "".join(
        f"{message['role'].title()}: {message['content']}\n\n" for message in chat.messages
    )


def _altered(chat: Chat) -> Iterator[Chat]:
    """The chat with one sort of its parts changed. Some templates pass over what they do not know, in silence."""
    if chat.tools:
        yield replace(chat, tools=None)
    for role in {message["role"] for message in chat.messages if message["content"]} - {
        "assistant"
    }:
        yield replace(
            chat,
            messages=[_marked(each) if each["role"] == role else each for each in chat.messages],
        )
    if any(message.get("tool_calls") for message in chat.messages):
        yield replace(
            chat, messages=[_marked(each) | {"content": each["content"]} for each in chat.messages]
        )


def _answers(chat: Chat, text: str, render: Render) -> Iterator[tuple[int, int]]:
    """A turn lies where the text changes if that turn does. That holds for any template."""
    for index, message in enumerate(chat.messages):
        if message["role"] == "assistant":
            before, after = chat.messages[:index], chat.messages[index + 1 :]
            turns = (
                {"role": "assistant", "content": _MARK},
                _marked(message),
            )  # a tool's result may need its call
            other = next(
                filter(
                    None,
                    (render(replace(chat, messages=[*before, turn, *after])) for turn in turns),
                ),
                None,
            )
            if other and other != text:
                start = shared_length(text, other)
                yield start, len(text) - shared_length(text[start:][::-1], other[start:][::-1])


def shared_length(one: Sequence[object], other: Sequence[object]) -> int:
    """Of their common beginning."""
    differences = (at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differences, min(len(one), len(other)))


def _marked(message: dict[str, Any]) -> dict[str, Any]:
    """With a mark in place of its text and of its calls' arguments."""

    def marked(value: Any) -> Any:
        if isinstance(value, dict):
            return {
                key: {_MARK: _MARK} if key == "arguments" else marked(each)
                for key, each in value.items()
            }
        return list(map(marked, value)) if isinstance(value, list) else value

    return dict(marked(message), content=message["content"] and _MARK)
