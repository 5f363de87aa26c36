"""Errors that are the user's to fix, and the wording that they share."""

import errno
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches

_CAUSE_LENGTH = 300  # characters of another error's message that ours may quote
_OUT_OF_DISK_CODES = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_OUT_OF_MEMORY_PHRASES = (
    "DefaultCPUAllocator: can't allocate",
    "DefaultCPUAllocator: not enough",
    "MPS backend out of memory",
)


class UserError(Exception):
    """A mistake in a recipe or an input.

    The message names the cause and the remedy, and is shown alone.
    """


def refuse(problems: Iterable[str]) -> None:
    """Raise all the problems as one error, if there are any."""
    distinct = list(dict.fromkeys(problems))
    if len(distinct) == 1:
        raise UserError(distinct[0])
    if distinct:
        bullets = "\n".join(f"- {problem}" for problem in distinct)
        raise UserError(f"{len(distinct)} problems:\n{bullets}")


@contextmanager
def reading(source: object, remedy: str) -> Iterator[None]:
    """Turn whatever a damaged file provokes in its parser into an error that names the file."""
    try:
        yield
    except (UserError, MemoryError):
        raise
    except Exception as error:
        if is_out_of_disk(error):
            raise
        raise UserError(f"Cannot read {source}: {cause(error)}. {remedy}") from error


@contextmanager
def writing() -> Iterator[None]:
    """Turn whatever a full disk provokes into an error that says so."""
    try:
        yield
    except Exception as error:
        if isinstance(error, UserError) or not is_out_of_disk(error):
            raise
        raise UserError(
            f"The disk is full ({cause(error)}). Free space, or move output or cache.dir."
        ) from error


def is_out_of_disk(error: BaseException) -> bool:
    """Whether the error comes from a full disk or a limit on its use."""
    if getattr(error, "errno", None) in _OUT_OF_DISK_CODES:
        return True
    # Libraries in Rust and C++ raise errors of their own, with the system's words in them.
    return any(os.strerror(code) in str(error) for code in _OUT_OF_DISK_CODES)


def is_out_of_memory(error: BaseException) -> bool:
    """Whether the error comes from a lack of memory. torch has a class for it on CUDA only."""
    if type(error).__name__ in ("MemoryError", "OutOfMemoryError"):
        return True
    return any(phrase in str(error) for phrase in _OUT_OF_MEMORY_PHRASES)


def cause(error: BaseException) -> str:
    """Returns what an error says, as one short line that fits inside a sentence of ours."""
    if isinstance(error, KeyError):
        return f"{error} is missing"
    text = error.strerror if isinstance(error, OSError) and error.strerror else str(error)
    one_line = " ".join(text.split())
    phrase = one_line[:_CAUSE_LENGTH].rstrip(".")
    return phrase or type(error).__name__


def choices(word: str, known: Iterable[str]) -> str:
    """Returns a sentence for one who typed an unknown word: the closest known one, or a list."""
    names = sorted(known)
    if close := get_close_matches(word.lower(), names, n=1):
        return f"Did you mean {close[0]}?"
    if not names:
        return "There are none."
    return f"Choose from {listed(names, limit=30)}."


def listed(items: Iterable[object], last: str = "or", limit: int = 8) -> str:
    """Joins items as "a, b or c". A list longer than `limit` ends as "a, b or 5 more"."""
    words = [str(item) for item in items]
    if len(words) > limit:
        shown = limit - 1
        words = [*words[:shown], f"{len(words) - shown} more"]
    if len(words) <= 1:
        return "".join(words)
    return f"{', '.join(words[:-1])} {last} {words[-1]}"
