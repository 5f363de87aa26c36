"""Conversations, as the served model would see them through its chat template."""

from __future__ import annotations

import json
import re
from contextlib import suppress
from datetime import datetime
from typing import Any

from pipeline.errors import UserError, reading
from stages.data.columns import Chat

_ROLES = {"human": "user", "gpt": "assistant"}
_NOW = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_TODAY = datetime(2025, 1, 1)  # for templates that print the date: the bytes must not depend on the day of the run


def cleaned(chat: Chat, room: int, where: str) -> Chat:
    """In the forms that templates expect, and cut after about `room` characters."""
    messages = []
    for message in chat.messages:
        role, content = message.get("role", message.get("from")), _text(message.get("content", message.get("value")))
        if not isinstance(role, str) or content is None:
            raise UserError(f"{where} has a message without a role and a text as content.")
        if room > 0:
            rest = {key: value for key, value in message.items() if value is not None}  # tables fill gaps with null
            calls = {"tool_calls": _parsed(rest["tool_calls"])} if "tool_calls" in rest else {}
            messages.append(rest | calls | {"role": _ROLES.get(role, role), "content": content[:room]})
            room -= len(content) + 1
    return Chat(messages, _parsed(chat.tools) or None)


def _text(content: Any) -> str | None:
    if isinstance(content, list) and all(
        isinstance(part, dict) and isinstance(part.get("text"), str) for part in content
    ):
        return "".join(part["text"] for part in content)
    return content or "" if isinstance(content, str | None) else None


def _parsed(value: Any, is_json: bool = True) -> Any:
    """Tools and their calls, with what was kept as JSON text made a mapping."""
    if isinstance(value, str) and is_json:
        with suppress(ValueError):
            return _parsed(json.loads(value), False)
    if isinstance(value, dict):
        return {key: _parsed(each, key == "arguments") for key, each in value.items()}
    return [_parsed(each, False) for each in value] if isinstance(value, list) else value


def rendered(chat: Chat, tokenizer: Any, source: str) -> str:
    if not tokenizer.chat_template:
        raise UserError(f"{source} holds chat messages, but the model has no chat template. Give it plain text.")
    with reading(f"a conversation in {source}", "The model's chat template refuses it."):
        template = _NOW.sub(
            lambda call: json.dumps(_TODAY.strftime(call[2])), tokenizer.get_chat_template(tools=chat.tools)
        )
        return str(tokenizer.apply_chat_template(chat.messages, chat.tools, chat_template=template, tokenize=False))
