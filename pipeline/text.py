"""Text that has two readers.

The user sees their own paths. Whoever downloads what the user publishes does not.
"""

from __future__ import annotations

import getpass
import re
from contextlib import suppress
from pathlib import Path, PurePath, PureWindowsPath


class Text(str):
    """A string as the user reads it, which also carries a `public` form.

    An f-string would lose that form, so join such texts with `sentence`.
    """

    public: str

    def __new__(cls, local: str, public: str = "") -> Text:
        text = super().__new__(cls, local)
        text.public = public
        return text


def any_path(path: object) -> PurePath:
    """Parses a path that may have been recorded on another system.

    Windows' rules serve for all, as they take both kinds of slash.
    """
    return PureWindowsPath(str(path))


def is_anchored(path: str) -> bool:
    """Whether it starts at a root or a drive, on any system."""
    return bool(any_path(path).anchor)


def leaves_its_folder(name: str) -> bool:
    """Whether a file's name could lead out of the folder that it is joined to."""
    return is_anchored(name) or ".." in any_path(name).parts


def place(path: object) -> Text:
    """Marks a path or a pattern. The public learns only its last name, without the user's in it."""
    name = any_path(path).name
    public = "folder" if name in ("", "..") else without_user(name)
    return Text(str(path), public)


def private(value: object, instead: str = "") -> Text:
    """Marks what the public must not see at all, such as an error's message."""
    return Text(str(value), instead)


def sentence(template: str, *values: object) -> Text:
    """Fills in the template for each reader. A `Path` among the values counts as a `place`."""
    marked = [place(value) if isinstance(value, PurePath) else value for value in values]
    local = template.format(*marked)
    public = template.format(*map(public_form, marked))
    return Text(local, public.strip())


def public_form(value: object) -> object:
    return value.public if isinstance(value, Text) else value


def user_names() -> list[str]:
    """Returns the user's login name and that of their home. In a container, both may be missing."""
    names = []
    for find in (getpass.getuser, lambda: Path.home().name):
        with suppress(KeyError, OSError, RuntimeError):
            names.append(find())
    return [name for name in names if name]


def without_user(text: str) -> str:
    """Puts "user" in place of each of the user's names, unless that is part of a longer word."""
    for name in user_names():
        text = re.sub(rf"(?i)(?<![a-z]){re.escape(name)}(?![a-z])", "user", text)
    return text
