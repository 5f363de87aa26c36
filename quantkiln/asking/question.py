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
    """Expects this text as whole words in any letter case, or this number, and no tool call."""

    text: str

    def is_met_by(self, text: str, calls: list[ToolCall]) -> bool:
        if calls:
            return False
        wanted = _plain(self.text)
        said = _plain(text)
        if _NUMBER.fullmatch(wanted):
            return Decimal(wanted) in map(Decimal, _NUMBER.findall(said))
        before = rf"(?<!{_SPACED_LETTER})" if re.match(_SPACED_LETTER, wanted) else ""
        after = rf"(?!{_SPACED_LETTER})" if re.match(_SPACED_LETTER, wanted[-1:]) else ""
        return bool(re.search(before + re.escape(wanted) + after, said))


@dataclass(frozen=True)
class Calls:
    """Expects a call of this tool with these arguments, and perhaps with further ones."""

    call: ToolCall

    def is_met_by(self, text: str, calls: list[ToolCall]) -> bool:
        for call in calls:
            if call.name == self.call.name and isinstance(call.arguments, dict):
                passed = {name: call.arguments.get(name) for name in self.call.arguments}
                if _is_same(passed, self.call.arguments):
                    return True
        return False


@dataclass(frozen=True)
class IsJson:
    """Expects the answer, or its first block of code, to be this JSON value."""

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
        """An estimate of its length, as only the engine has the tokenizer."""
        characters = len(json.dumps([self.messages, self.tools], ensure_ascii=False))
        return self.document_tokens or characters // CHARACTERS_PER_TOKEN

    @property
    def last_words(self) -> str:
        """Its last message, without any long document. A reader knows the question by that."""
        text = str(self.messages[-1]["content"])
        return text.rpartition("\n")[2] if self.document_tokens else text


def _plain(text: str) -> str:
    """Returns the text in lower case, with single spaces, and without commas within numbers."""
    words = " ".join(text.casefold().split())
    return re.sub(r"(?<=\d),(?=\d{3}(?!\d))", "", words)


def _is_same(actual: Any, wanted: Any) -> bool:
    """Compares two JSON values, without regard to the letter case of texts."""
    if isinstance(actual, dict) and isinstance(wanted, dict):
        if actual.keys() != wanted.keys():
            return False
        return all(_is_same(actual[key], wanted[key]) for key in wanted)
    if isinstance(actual, list) and isinstance(wanted, list):
        return len(actual) == len(wanted) and all(map(_is_same, actual, wanted))
    if isinstance(actual, str) and isinstance(wanted, str):
        return _plain(actual) == _plain(wanted)
    return bool(actual == wanted) and isinstance(actual, bool) == isinstance(wanted, bool)
