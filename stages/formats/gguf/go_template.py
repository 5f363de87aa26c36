"""A Jinja chat template in Go's language, which is Ollama's, where that can lay out every chat in the same way.

The Jinja template is not parsed. It is run on some chats, to see what it puts between the messages of any two roles.
"""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from itertools import pairwise, product

from stages.engines.checkpoint_view import TextHabits
from stages.targets.gguf_rope import Metadata

ROLES, EDGE = (
    ("system", "user", "assistant", "tool"),
    "",
)  # EDGE stands for a chat's start and its end
Joints = dict[tuple[str, str], str]  # the text between the messages of two roles

# Such a template depends on more than the roles and texts of the messages.
_SAYS_MORE = re.compile("tool|think|reasoning|strftime_now", re.IGNORECASE)
_CHATS = (
    "user",
    "system user",
    "user assistant user assistant user",
    "system user assistant user assistant user",
    "user assistant system user",
    "user system",
    "user assistant tool tool assistant user",
    "user assistant tool",
    "assistant user",
)
_MARK = "\ue000"  # from Unicode's private area, so no template has it


def with_template(habits: TextHabits, metadata: Metadata) -> TextHabits:
    """With what a file's chat template asks of an engine."""
    has_one = "tokenizer.chat_template" in metadata
    return replace(
        habits, has_chat_template=has_one, needs_jinja=has_one and not go_template(metadata)
    )


def go_template(metadata: Metadata) -> str | None:
    """None if the file has no chat template, or one that Go's language cannot say exactly."""
    jinja = metadata.get("tokenizer.chat_template")
    if (
        not jinja
        or _SAYS_MORE.search(jinja)
        or "tool_use" in metadata.get("tokenizer.chat_templates", ())
    ):
        return None

    def token(name: str) -> str:
        number = metadata.get(f"tokenizer.ggml.{name}_token_id")
        return "" if number is None else str(metadata["tokenizer.ggml.tokens"][number])

    return _translated(
        jinja, token("bos"), token("eos"), bool(metadata.get("tokenizer.ggml.add_bos_token"))
    )


@lru_cache(maxsize=1)
def _translated(jinja: str, bos: str, eos: str, engine_adds_bos: bool) -> str | None:
    joints: Joints = {}
    dropped: set[str] = set()  # the roles whose messages it passes over
    for chat in _CHATS:
        roles = chat.split()
        if (text := _rendered(jinja, roles, {"bos_token": bos, "eos_token": eos})) is None:
            continue
        kept = [number for number in range(len(roles)) if f"{_MARK}{number}" in text]
        dropped |= {role for number, role in enumerate(roles) if number not in kept}
        pattern = "(.*)".join(["", *(re.escape(_content(number)) for number in kept), ""])
        found = re.fullmatch(pattern, text.removeprefix(bos if engine_adds_bos else ""), re.DOTALL)
        if not found or any(
            _MARK in joint for joint in found.groups()
        ):  # a text is changed, moved or repeated
            return None
        neighbours = pairwise([EDGE, *(roles[number] for number in kept), EDGE])
        for pair, joint in zip(neighbours, found.groups(), strict=True):
            if joints.setdefault(pair, joint) != joint:
                return None
    is_dropped_at_times = any(role in dropped for pair in joints for role in pair)
    if is_dropped_at_times or (EDGE, "user") not in joints or ("assistant", "user") not in joints:
        return None
    return _in_go(joints, [role for role in ROLES if role not in dropped])


def _content(number: int) -> str:
    """With spaces at its ends, which Go's language cannot trim, and a blank line."""
    return f" {_MARK}{number}\n\ntext "


def _rendered(jinja: str, roles: list[str], tokens: Mapping[str, str]) -> str | None:
    """None if the template refuses such a chat. A vision model's may take only lists of parts."""
    from transformers.utils.chat_template_utils import render_jinja_template

    plain = [{"role": role, "content": _content(number)} for number, role in enumerate(roles)]
    in_parts = [
        message | {"content": [{"type": "text", "text": message["content"]}]} for message in plain
    ]
    for chat in (plain, in_parts):
        try:
            (text,), _ = render_jinja_template(
                [chat], chat_template=jinja, add_generation_prompt=True, **tokens
            )
        except Exception:  # a template is a program, and may raise anything
            continue
        if _MARK in text:
            return str(text)
    return None


def _in_go(joints: Joints, roles: list[str]) -> str:
    """After a last message of the assistant comes nothing, since Ollama has the model go on with it."""

    def joint(before: str, after: str) -> str:
        """In a chat that the Jinja template refuses, what the system or a tool says counts as the user's."""
        as_user = {"system": "user", "tool": "user"}
        plainer = as_user.get(before, before), as_user.get(after, after)
        return joints.get((before, after), joints.get(plainer, "\n\n"))

    def case(condition: str, text: str) -> str:
        return f"{{{{ if {condition} }}}}{{{{ {_quoted(text)} }}}}{{{{ end }}}}"

    openings = "".join(
        case(f'and (eq $last "{before}") (eq .Role "{after}")', joint(before, after))
        for before, after in product([EDGE, *roles], roles)
    )
    endings = "".join(
        case(f'and $is_done (eq $last "{role}")', joint(role, EDGE)) for role in roles
    )
    is_kept = "eq .Role " + " ".join(f'"{role}"' for role in roles)
    message = (
        f"{{{{ if {is_kept} }}}}{openings}{{{{ .Content }}}}{{{{ $last = .Role }}}}{{{{ end }}}}"
    )
    start = '{{ $last := "" }}{{ $is_done := true }}{{ range .Messages }}{{ $is_done = ne .Role "assistant" }}'
    return start + message + "{{ end }}" + endings


def _quoted(text: str) -> str:
    """As a string of Go, so that it stays text. A quote within would end the Modelfile's own."""
    parts = (json.dumps(part, ensure_ascii=False)[1:-1] for part in text.split('"'))
    return '"' + "\\u0022".join(parts) + '"'
