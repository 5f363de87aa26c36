"""A question, and what a right answer to it is."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

CHARACTERS_PER_TOKEN = 3  # few, so that an estimate of a chat's tokens is seldom too low
# A whole number or a decimal with its sign, and no part of a fraction. The dash in 9-5 is no sign.
_NUMBER = re.compile(r"(?:(?<![\w)])-)?(?<![\d/])(?<!\d\.)\d++(?:\.\d++)?+(?!/\d)", re.ASCII)
# Of the scripts that put spaces between words, which Unicode has before Thai.
_SPACED_LETTER = r"[^\W_\u0e00-\U0010ffff]"


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: Any  # a mapping, unless the model has garbled it


@dataclass(frozen=True)
class Contains:
    """The answer has this text as whole words in any letter case, or this number, and calls no tool."""

    text: str

    def is_met_by(self, text: str, calls: list[ToolCall]) -> bool:
        wanted, given = _plain(self.text), _plain(text)
        if calls:
            return False
        if _NUMBER.fullmatch(wanted):
            return Decimal(wanted) in map(Decimal, _NUMBER.findall(given))
        before = rf"(?<!{_SPACED_LETTER})" if re.match(_SPACED_LETTER, wanted) else ""
        after = rf"(?!{_SPACED_LETTER})" if re.match(_SPACED_LETTER, wanted[-1:]) else ""
        return bool(re.search(before + re.escape(wanted) + after, given))


@dataclass(frozen=True)
class Calls:
    """The answer calls this tool with these arguments, and perhaps with further ones."""

    call: ToolCall

    def is_met_by(self, text: str, calls: list[ToolCall]) -> bool:
        for call in calls:
            if call.name == self.call.name and isinstance(call.arguments, dict):
                given = {name: call.arguments.get(name) for name in self.call.arguments}
                if _is_same(given, self.call.arguments):
                    return True
        return False


@dataclass(frozen=True)
class IsJson:
    """The answer, or its first block of code, is this JSON value."""

    value: Any

    def is_met_by(self, text: str, calls: list[ToolCall]) -> bool:
        block = re.search(r"```\w*\n(.*?)```", text, re.DOTALL)
        try:
            return _is_same(json.loads(block[1] if block else text), self.value)
        except (ValueError, RecursionError):
            return False


Expectation = Contains | Calls | IsJson


@dataclass(frozen=True)
class Question:
    kind: str
    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] = field(default_factory=list)
    expect: Expectation | None = None
    document_tokens: int = 0  # of the long text that it shares with other questions, if it has one

    @property
    def tokens(self) -> int:
        """An estimate, as only the engine has the tokenizer."""
        characters = len(json.dumps([self.messages, self.tools], ensure_ascii=False))
        return self.document_tokens or characters // CHARACTERS_PER_TOKEN

    @property
    def last_words(self) -> str:
        """What a reader knows it by."""
        text = str(self.messages[-1]["content"])
        return text.rpartition("\n")[2] if self.document_tokens else text


def _plain(text: str) -> str:
    """In lower case, with single spaces, and without the commas within numbers."""
    return re.sub(r"(?<=\d),(?=\d{3}(?!\d))", "", " ".join(text.casefold().split()))


def _is_same(given: Any, wanted: Any) -> bool:
    """As JSON values, but for the letter case of texts."""
    if isinstance(given, dict) and isinstance(wanted, dict):
        return given.keys() == wanted.keys() and all(
            _is_same(given[key], wanted[key]) for key in wanted
        )
    if isinstance(given, list) and isinstance(wanted, list):
        return len(given) == len(wanted) and all(map(_is_same, given, wanted))
    if isinstance(given, str) and isinstance(wanted, str):
        return _plain(given) == _plain(wanted)
    return bool(given == wanted) and isinstance(given, bool) == isinstance(wanted, bool)
