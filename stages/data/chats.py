"""Conversations as chat templates expect them, and in the plainer forms that some need."""

from __future__ import annotations

import json
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from pipeline.errors import UserError

PICTURE = "\ue001"  # stands for a picture in a message's text. It is of Unicode's private use
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}
_TURN = 16  # characters that a turn takes besides its text


@dataclass(frozen=True)
class Chat:
    messages: list[Any]
    tools: Any = None


def content_of(message: dict[str, Any]) -> Any:
    """A message's content. ShareGPT's form has `from` and `value` for `role` and `content`."""
    return message.get("content", message.get("value"))


def cleaned(chat: Chat, room: int, where: str) -> Chat:
    """Checks a chat, and gives it the form that templates expect.

    It is cut after about `room` characters besides its system prompt.
    """
    messages = []
    for message in chat.messages:
        role = message.get("role", message.get("from"))
        content = _text(content_of(message))
        if not isinstance(role, str) or content is None:
            raise UserError(f"{where} has a message without a role and a text as content.")
        if room <= 0:
            continue  # the later messages are dropped, but still checked
        role = role.strip().lower()
        # Tables fill gaps with null.
        clean = {key: value for key, value in message.items() if value is not None}
        if "tool_calls" in clean:
            clean["tool_calls"] = parsed_tools(clean["tool_calls"])
        clean["role"] = _ROLES.get(role, role)
        clean["content"] = content[:room]
        messages.append(clean)
        room -= _TURN
        is_system_prompt = role == "system" and len(messages) == 1
        if not is_system_prompt:
            room -= len(content)
    return Chat(messages, parsed_tools(chat.tools) or None)


def length_of(chat: Chat) -> int:
    """A chat's rough length in characters.

    A system prompt does not count, since it is mostly left out if all chats have it.
    """
    turns = (message for message in chat.messages if message["role"] != "system")
    return _TURN + sum(len(message["content"]) + _TURN for message in turns)


def _text(content: Any) -> str | None:
    """A message's content as one text, or None if it holds anything else."""
    if content is None:
        return ""
    if isinstance(content, str):
        return content
    if isinstance(content, list) and all(map(_is_text_part, content)):
        return "".join(part["text"] for part in content)
    return None


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)


def parsed_tools(value: Any, is_json: bool = True) -> Any:
    """Parses what tools or their calls keep as JSON text: the whole value, or their arguments.

    `is_json` says whether a string at this level may be JSON. That holds at the top, and under a
    key `arguments`.
    """
    if isinstance(value, str) and is_json:
        with suppress(ValueError):
            return parsed_tools(json.loads(value), is_json=False)
    if isinstance(value, dict):
        return {key: parsed_tools(item, is_json=key == "arguments") for key, item in value.items()}
    if isinstance(value, list):
        return [parsed_tools(item, is_json=False) for item in value]
    return value


def without_tools(chat: Chat) -> Chat:
    """The chat with its tools as ordinary text.

    Tools are listed in the system prompt, a call is JSON in the assistant's text, and the user
    gives its result.
    """

    def as_json(value: Any) -> str:
        bare = value.get("function", value) if isinstance(value, dict) else value
        return json.dumps(bare, ensure_ascii=False, default=str)

    def as_lines(values: Any) -> list[str]:
        if not isinstance(values, list):
            values = [values]
        return [as_json(value) for value in values]

    turns = []
    if chat.tools:
        prompt = "\n".join(["You can call these tools:", *as_lines(chat.tools)])
        turns.append(("system", prompt))
    for message in chat.messages:
        role = message["role"] if message["role"] in ("system", "assistant") else "user"
        texts = [message["content"], *as_lines(message.get("tool_calls", []))]
        turns += [(role, text) for text in texts if text]
    return _merged(turns)


def without_system(chat: Chat) -> Chat:
    """The chat in which the user says what the system prompt did. Tools become text too."""
    turns = []
    for message in without_tools(chat).messages:
        role = "assistant" if message["role"] == "assistant" else "user"
        turns.append((role, message["content"]))
    return _merged(turns)


def _merged(turns: list[tuple[str, str]]) -> Chat:
    """Joins neighbouring turns of one role, as many templates want the roles to alternate."""
    messages = []
    for role, run in groupby(turns, key=lambda turn: turn[0]):
        content = "\n\n".join(text for _, text in run)
        messages.append({"role": role, "content": content})
    return Chat(messages)
