"""Translates a Jinja chat template into Go's language, which is Ollama's.

That is done only where Go can lay out every chat in the same way. The Jinja template is not parsed.
It is run on some chats, to see what it puts between the messages of any two roles. Such a
text is a *joint*. The Go template writes each message's content, with the joints around it.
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

ROLES = ("system", "user", "assistant", "tool")
EDGE = ""  # stands for a chat's start and its end, in the place of a role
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
_MARK = "\ue000"  # tags a trial message. It is from Unicode's private area, so no template has it


def with_template(habits: TextHabits, metadata: Metadata) -> TextHabits:
    """Adds to the habits what a file's chat template asks of an engine."""
    has_template = "tokenizer.chat_template" in metadata
    needs_jinja = has_template and not go_template(metadata)
    return replace(habits, has_chat_template=has_template, needs_jinja=needs_jinja)


def go_template(metadata: Metadata) -> str | None:
    """A file's chat template in Go's language, or None if it has none that Go can say exactly."""
    jinja = metadata.get("tokenizer.chat_template")
    if not jinja or _SAYS_MORE.search(jinja):
        return None
    if "tool_use" in metadata.get("tokenizer.chat_templates", ()):
        return None

    def token(name: str) -> str:
        number = metadata.get(f"tokenizer.ggml.{name}_token_id")
        if number is None:
            return ""
        return str(metadata["tokenizer.ggml.tokens"][number])

    engine_adds_bos = bool(metadata.get("tokenizer.ggml.add_bos_token"))
    return _translated(jinja, token("bos"), token("eos"), engine_adds_bos)


@lru_cache(maxsize=1)
def _translated(jinja: str, bos: str, eos: str, engine_adds_bos: bool) -> str | None:
    """Learns the joints from the trial chats. It gives None if those do not agree on them."""
    joints: Joints = {}
    dropped: set[str] = set()  # the roles whose messages the template passes over
    for chat in _CHATS:
        roles = chat.split()
        text = _rendered(jinja, roles, {"bos_token": bos, "eos_token": eos})
        if text is None:
            continue
        kept = [number for number in range(len(roles)) if f"{_MARK}{number}" in text]
        dropped |= {role for number, role in enumerate(roles) if number not in kept}
        if engine_adds_bos:
            text = text.removeprefix(bos)
        between = _texts_around(kept, text)
        if between is None:
            return None
        kept_roles = [roles[number] for number in kept]
        for neighbours, joint in zip(pairwise([EDGE, *kept_roles, EDGE]), between, strict=True):
            if joints.setdefault(neighbours, joint) != joint:
                return None
    is_dropped_at_times = any(before in dropped or after in dropped for before, after in joints)
    if is_dropped_at_times or (EDGE, "user") not in joints or ("assistant", "user") not in joints:
        return None
    return _in_go(joints, [role for role in ROLES if role not in dropped])


def _texts_around(messages: list[int], text: str) -> tuple[str, ...] | None:
    """What a rendered chat has before, between and after the messages with these numbers.

    It is None if a message's text is changed, moved or repeated.
    """
    contents = [re.escape(_content(number)) for number in messages]
    pattern = "(.*)".join(["", *contents, ""])
    match = re.fullmatch(pattern, text, re.DOTALL)
    if not match or any(_MARK in joint for joint in match.groups()):
        return None
    return match.groups()


def _content(number: int) -> str:
    """A trial message's text. It has a blank line, and spaces at its ends, which Go cannot trim."""
    return f" {_MARK}{number}\n\ntext "


def _rendered(jinja: str, roles: list[str], tokens: Mapping[str, str]) -> str | None:
    """Renders a trial chat, or gives None if the template refuses such a chat.

    A vision model's template may take only lists of parts, so those are tried too.
    """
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
    """Writes the template that puts these joints around the messages of these roles.

    After a last message of the assistant comes nothing, since Ollama has the model go on with it.

    In the template, $last is the role of the message written last, or `EDGE`. $is_done is false
    while the latest message is the assistant's.
    """
    openings = ""
    for before, after in product([EDGE, *roles], roles):
        condition = f'and (eq $last "{before}") (eq .Role "{after}")'
        openings += _text_if(condition, _joint(joints, before, after))
    endings = ""
    for role in roles:
        endings += _text_if(f'and $is_done (eq $last "{role}")', _joint(joints, role, EDGE))
    is_kept = "eq .Role " + " ".join(f'"{role}"' for role in roles)
    return "".join(
        [
            '{{ $last := "" }}{{ $is_done := true }}',
            "{{ range .Messages }}",
            '{{ $is_done = ne .Role "assistant" }}',
            _only_if(is_kept, openings + "{{ .Content }}{{ $last = .Role }}"),
            "{{ end }}",
            endings,
        ]
    )


def _joint(joints: Joints, before: str, after: str) -> str:
    """The text between two roles.

    In a chat that the Jinja template refuses, what the system or a tool says counts as the user's.
    """
    if (before, after) in joints:
        return joints[before, after]
    as_user = {"system": "user", "tool": "user"}
    plainer = (as_user.get(before, before), as_user.get(after, after))
    return joints.get(plainer, "\n\n")


def _only_if(condition: str, template: str) -> str:
    return "{{ if " + condition + " }}" + template + "{{ end }}"


def _text_if(condition: str, text: str) -> str:
    return _only_if(condition, "{{ " + _quoted(text) + " }}")


def _quoted(text: str) -> str:
    """Makes a Go string literal. Quotes become \\u0022, lest they end the Modelfile's string."""
    parts = (json.dumps(part, ensure_ascii=False)[1:-1] for part in text.split('"'))
    return '"' + "\\u0022".join(parts) + '"'
