"""The part of a model card that quantkiln rewrites. All around it is the user's."""

from __future__ import annotations

import re
from pathlib import Path

from pipeline.digest import digest_of
from pipeline.errors import UserError

_BEGIN = "<!-- quantkiln: begin"
_END = "<!-- quantkiln: end -->"
_ADVICE = "Write your own text above or below this part, which an update rewrites."
_MARKED = re.compile(
    rf"^{_BEGIN}(?: (?P<digest>[0-9a-f]{{8}}))?[^\n]*\n(?P<text>.*?)^{_END}",
    re.MULTILINE | re.DOTALL,
)


def marked(text: str) -> str:
    """Puts the marks around a text. The first has a digest, which shows any later edit."""
    return f"{_BEGIN} {_digest(text)}. {_ADVICE} -->\n\n{text}\n\n{_END}"


def with_new_part(card: Path, new_card: bytes) -> bytes:
    """Returns the card on disk, with the new card's marked part in place of its own."""
    # With surrogateescape, the user's bytes come back as they are.
    old_text = card.read_bytes().decode(errors="surrogateescape")
    parts = list(_MARKED.finditer(old_text))
    if len(parts) != 1:
        raise UserError(
            f"{card} does not have exactly one part that is marked as quantkiln's. "
            f"Put the lines {_BEGIN} --> and {_END} around what is to be rewritten."
        )
    (part,) = parts
    if part["digest"] and part["digest"] != _digest(part["text"]):
        raise UserError(
            f"{card} was edited between quantkiln's marks, and an update would lose that. "
            f"Move your text above or below them, and delete {part['digest']} from the first mark."
        )
    (new_part,) = _MARKED.finditer(new_card.decode())
    replacement = new_part[0]
    if "\r\n" in old_text:
        replacement = replacement.replace("\n", "\r\n")
    new_text = old_text[: part.start()] + replacement + old_text[part.end() :]
    return new_text.encode(errors="surrogateescape")


def _digest(text: str) -> str:
    """Hashes only the words, as an editor may change line endings and trim spaces."""
    return digest_of(text.split())[:8]
