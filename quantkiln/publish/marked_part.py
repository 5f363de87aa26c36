"""The part of a model card that quantkiln rewrites. All around it is the user's."""

from __future__ import annotations

import re
from pathlib import Path

from pipeline.digest import digest_of
from pipeline.errors import UserError

_BEGIN, _END = "<!-- quantkiln: begin", "<!-- quantkiln: end -->"
_ADVICE = "Write your own text above or below this part, which an update rewrites."
_MARKED = re.compile(
    rf"^{_BEGIN}(?: (?P<digest>[0-9a-f]{{8}}))?[^\n]*\n(?P<text>.*?)^{_END}",
    re.MULTILINE | re.DOTALL,
)


def marked(text: str) -> str:
    """Its digest shows later whether it was edited."""
    return f"{_BEGIN} {_digest(text)}. {_ADVICE} -->\n\n{text}\n\n{_END}"


def with_new_part(card: Path, new_card: bytes) -> bytes:
    """The card as it lies there, with the marked part of the new one in place of its own."""
    old_text = card.read_bytes().decode(
        errors="surrogateescape"
    )  # so that the user's bytes come back as they are
    parts = list(_MARKED.finditer(old_text))
    if len(parts) != 1:
        raise UserError(
            f"{card} does not have exactly one part that is marked as quantkiln's. "
            f"Put the lines {_BEGIN} --> and {_END} around what is to be rewritten."
        )
    (part,) = parts
    if part["digest"] and part["digest"] != _digest(part["text"]):
        raise UserError(
            f"{card} was edited between quantkiln's marks, and an update would lose that. Move your text above "
            f"or below them, and delete {part['digest']} from the first mark."
        )
    (new_part,) = _MARKED.finditer(new_card.decode())
    new_text = new_part[0].replace("\n", "\r\n") if "\r\n" in old_text else new_part[0]
    return (old_text[: part.start()] + new_text + old_text[part.end() :]).encode(
        errors="surrogateescape"
    )


def _digest(text: str) -> str:
    """Of its words, as an editor may change line endings and trim spaces."""
    return digest_of(text.split())[:8]
