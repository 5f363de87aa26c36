"""A conversation as the served model would see it, and where in it the assistant speaks.

Templates are never parsed. To learn where something stands in the text, or whether it is there at
all, the chat is rendered again with a *mark* in its place, and the two texts are compared.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from typing import Any

from stages.data.chats import PICTURE, Chat, without_system, without_tools

REFUSED = "The chat template refuses them, so they became plain text"
_NO_TEMPLATE = "The model has no chat template, so they became plain text"
_NO_TOOLS = "The chat template does not take their tools or turns, so those became ordinary turns"
_NO_SYSTEM = "The chat template takes no system prompt, so that went into the user's turn"
_NOW = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
# For templates that print the date: the bytes must not depend on the day of the run.
_TODAY = datetime(2025, 1, 1)
_MARK = "\ue000"  # of Unicode's private use, so that no text begins or ends as it does

Render = Callable[[Chat], str | None]
"""Writes a chat out as text. It gives None for a chat that it refuses."""


@dataclass(frozen=True)
class Transcript:
    """A chat that is written out as one text."""

    text: str
    # The start and the end of each of the assistant's turns, in characters.
    answers: list[tuple[int, int]]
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
    """Writes a chat out in the richest form of which the model's template leaves nothing out.

    The forms are the chat as it is, then with its tools as text, then also without a system prompt.
    If the template takes none, the chat becomes plain text.
    """
    forms = ((chat, None), (without_tools(chat), _NO_TOOLS), (without_system(chat), _NO_SYSTEM))
    renders = _renders(tokenizer, has_pictures)
    for render in renders:
        for form, change in forms:
            text = render(form)
            if text and _shows_all_parts(form, text, render):
                return Transcript(text, list(_answers(form, text, render)), change)
    plain = without_tools(chat)
    text = _as_plain_text(plain)
    change = REFUSED if renders else _NO_TEMPLATE
    return Transcript(text, list(_answers(plain, text, _as_plain_text)), change)


def _renders(tokenizer: Any, has_pictures: bool) -> list[Render]:
    """The ways to try the model's template, which differ in the form of a message's content."""
    if not tokenizer.chat_template:
        return []
    if has_pictures:
        return [partial(_by_template, tokenizer, _with_pictures)]
    return [partial(_by_template, tokenizer, str), partial(_by_template, tokenizer, _as_one_part)]


def _shows_all_parts(chat: Chat, text: str, render: Render) -> bool:
    """Whether the text changes with each sort of the chat's parts.

    Some templates pass over what they do not know, in silence.
    """
    return all(render(altered) != text for altered in _altered(chat))


def _as_one_part(text: str) -> list[dict[str, str]]:
    """A text as a list of parts. Some templates of models that see pictures read only those."""
    return [{"type": "text", "text": text}]


def _with_pictures(text: str) -> list[dict[str, str]]:
    """A text as a list of one or more parts, with a picture for each PICTURE in it."""
    parts = []
    for piece in re.split(f"({PICTURE})", text):
        if piece == PICTURE:
            parts.append({"type": "image"})
        elif piece:
            parts.append({"type": "text", "text": piece})
    return parts or _as_one_part("")


def _by_template(tokenizer: Any, as_content: Callable[[str], object], chat: Chat) -> str | None:
    messages = [message | {"content": as_content(message["content"])} for message in chat.messages]
    try:
        template = tokenizer.get_chat_template(tools=chat.tools)
        template = _NOW.sub(lambda call: json.dumps(_TODAY.strftime(call[2])), template)
        text = tokenizer.apply_chat_template(
            messages, chat.tools, chat_template=template, tokenize=False
        )
        return str(text)
    except Exception:  # a template is a program, and may raise anything
        return None


def _as_plain_text(chat: Chat) -> str:
    return "".join(
        f"{message['role'].title()}: {message['content']}\n\n" for message in chat.messages
    )


def _altered(chat: Chat) -> Iterator[Chat]:
    """Yields the chat with one sort of its parts changed: its tools, a role's texts, its calls."""
    if chat.tools:
        yield replace(chat, tools=None)
    roles = {message["role"] for message in chat.messages if message["content"]}
    for role in roles - {"assistant"}:
        messages = [
            _marked(message) if message["role"] == role else message for message in chat.messages
        ]
        yield replace(chat, messages=messages)
    if any(message.get("tool_calls") for message in chat.messages):
        messages = [_marked(message) | {"content": message["content"]} for message in chat.messages]
        yield replace(chat, messages=messages)


def _answers(chat: Chat, text: str, render: Render) -> Iterator[tuple[int, int]]:
    """Yields the start and the end of each of the assistant's turns in the text.

    A turn lies where the text changes if that turn does. That holds for any template.
    """
    for index, message in enumerate(chat.messages):
        if message["role"] != "assistant":
            continue
        other = _with_other_answer(chat, index, render)
        if other and other != text:
            start = shared_length(text, other)
            shared_end = _shared_end_length(text[start:], other[start:])
            yield start, len(text) - shared_end


def _with_other_answer(chat: Chat, index: int, render: Render) -> str | None:
    """Renders the chat with a mark in place of the assistant's turn at `index`."""
    bare_mark = {"role": "assistant", "content": _MARK}
    with_calls = _marked(chat.messages[index])  # a tool's result may need its call
    for turn in (bare_mark, with_calls):
        messages = list(chat.messages)
        messages[index] = turn
        if text := render(replace(chat, messages=messages)):
            return text
    return None


def _shared_end_length(one: str, other: str) -> int:
    """The length of their common end, which is the common beginning of their reverses."""
    return shared_length(one[::-1], other[::-1])


def shared_length(one: Sequence[object], other: Sequence[object]) -> int:
    """The length of their common beginning."""
    for index, (in_one, in_other) in enumerate(zip(one, other, strict=False)):
        if in_one != in_other:
            return index
    return min(len(one), len(other))


def _marked(message: dict[str, Any]) -> dict[str, Any]:
    """A copy of a message, with a mark in place of any text and of its calls' arguments."""
    marked: dict[str, Any] = _with_marked_arguments(message)
    if message["content"]:
        marked["content"] = _MARK
    return marked


def _with_marked_arguments(value: Any) -> Any:
    """A copy of nested values, with a mark under each key `arguments`."""
    if isinstance(value, list):
        return [_with_marked_arguments(item) for item in value]
    if not isinstance(value, dict):
        return value
    marked = {}
    for key, item in value.items():
        marked[key] = {_MARK: _MARK} if key == "arguments" else _with_marked_arguments(item)
    return marked
