"""Errors that are the user's to fix, and the wording that they share."""

import errno
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class UserError(Exception):
    """A mistake in a recipe or an input. The message names the cause and the remedy, and is shown alone."""


def refuse(problems: Iterable[str]) -> None:
    """Raise all the problems as one error, if there are any."""
    found = list(dict.fromkeys(problems))
    if len(found) == 1:
        raise UserError(found[0])
    if found:
        raise UserError(
            f"{len(found)} problems:\n" + "\n".join(f"- {problem}" for problem in found)
        )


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
    """Libraries in Rust and C++ raise errors of their own, with the system's words in them."""
    codes = errno.ENOSPC, errno.EDQUOT, errno.EFBIG
    return getattr(error, "errno", None) in codes or any(
        os.strerror(code) in str(error) for code in codes
    )


def is_out_of_memory(error: BaseException) -> bool:
    """torch has a class for it on CUDA only."""
    kind = type(error).__name__
    words = (
        "DefaultCPUAllocator: can't allocate",
        "DefaultCPUAllocator: not enough",
        "MPS backend out of memory",
    )
    return kind in ("MemoryError", "OutOfMemoryError") or any(each in str(error) for each in words)


def cause(error: BaseException) -> str:
    if isinstance(error, KeyError):
        return f"{error} is missing"
    text = error.strerror if isinstance(error, OSError) and error.strerror else str(error)
    return " ".join(text.split())[:300].rstrip(".") or type(error).__name__


def choices(word: str, known: Iterable[str]) -> str:
    names = sorted(known)
    if close := get_close_matches(word.lower(), names, n=1):
        return f"Did you mean {close[0]}?"
    return f"Choose from {listed(names, limit=30)}." if names else "There are none."


def listed(items: Iterable[object], last: str = "or", limit: int = 8) -> str:
    words = [str(item) for item in items]
    if len(words) > limit:
        words = [*words[: limit - 1], f"{len(words) - limit + 1} more"]
    return f"{', '.join(words[:-1])} {last} {words[-1]}" if len(words) > 1 else "".join(words)
