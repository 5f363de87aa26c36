"""Conversations in the form that chat templates expect, and in the plainer forms that some of them need."""

from __future__ import annotations

import json
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from pipeline.errors import UserError

PICTURE = "\ue001"  # stands for one in a message's text. It is of Unicode's private use
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}
_TURN = 16  # characters that a turn takes besides its text


@dataclass(frozen=True)
class Chat:
    messages: list[Any]
    tools: Any = None


def content_of(message: dict[str, Any]) -> Any:
    return message.get("content", message.get("value"))


def cleaned(chat: Chat, room: int, where: str) -> Chat:
    """In the forms that templates expect, and cut after about `room` characters besides its system prompt."""
    messages = []
    for message in chat.messages:
        role, content = message.get("role", message.get("from")), _text(content_of(message))
        if not isinstance(role, str) or content is None:
            raise UserError(f"{where} has a message without a role and a text as content.")
        role = role.strip().lower()
        if room > 0:
            rest = {
                key: value for key, value in message.items() if value is not None
            }  # tables fill gaps with null
            calls = {"tool_calls": parsed_tools(rest["tool_calls"])} if "tool_calls" in rest else {}
            messages.append(
                rest | calls | {"role": _ROLES.get(role, role), "content": content[:room]}
            )
            room -= _TURN if role == "system" and len(messages) == 1 else len(content) + _TURN
    return Chat(messages, parsed_tools(chat.tools) or None)


def length_of(chat: Chat) -> int:
    """In characters, roughly, and without a system prompt, which is mostly left out if all chats have it."""
    turns = (message for message in chat.messages if message["role"] != "system")
    return _TURN + sum(len(message["content"]) + _TURN for message in turns)


def _text(content: Any) -> str | None:
    if isinstance(content, list) and all(
        isinstance(part, dict) and isinstance(part.get("text"), str) for part in content
    ):
        return "".join(part["text"] for part in content)
    return content or "" if isinstance(content, str | None) else None


def parsed_tools(value: Any, is_json: bool = True) -> Any:
    """Tools and their calls, with what was kept as JSON text made a mapping."""
    if isinstance(value, str) and is_json:
        with suppress(ValueError):
            return parsed_tools(json.loads(value), False)
    if isinstance(value, dict):
        return {key: parsed_tools(each, key == "arguments") for key, each in value.items()}
    return [parsed_tools(each, False) for each in value] if isinstance(value, list) else value


def without_tools(chat: Chat) -> Chat:
    """Tools are listed in the system prompt, a call is JSON in the assistant's text, and the user gives its result."""

    def as_json(value: Any) -> str:
        bare = value.get("function", value) if isinstance(value, dict) else value
        return json.dumps(bare, ensure_ascii=False, default=str)

    def as_lines(values: Any) -> list[str]:
        return list(map(as_json, values if isinstance(values, list) else [values]))

    turns = (
        [("system", "\n".join(["You can call these tools:", *as_lines(chat.tools)]))]
        if chat.tools
        else []
    )
    for message in chat.messages:
        role = message["role"] if message["role"] in ("system", "assistant") else "user"
        turns += [
            (role, text)
            for text in (message["content"], *as_lines(message.get("tool_calls", [])))
            if text
        ]
    return _merged(turns)


def without_system(chat: Chat) -> Chat:
    """The user says what the system prompt did. Tools become text too."""
    messages = without_tools(chat).messages
    return _merged(
        [
            ("assistant" if each["role"] == "assistant" else "user", each["content"])
            for each in messages
        ]
    )


def _merged(turns: list[tuple[str, str]]) -> Chat:
    """Many templates want the roles to alternate."""
    runs = groupby(turns, key=lambda turn: turn[0])
    return Chat(
        [{"role": role, "content": "\n\n".join(text for _, text in run)} for role, run in runs]
    )
