"""What an engine said to one question, and how that is judged. Nothing in it is ever executed."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass, field
from typing import Any

from quantkiln.asking.question import Question, ToolCall
from stages.data.chats import parsed_tools

LOOP_CHARACTERS = 50
LOOP_REPEATS = 3


@dataclass(frozen=True)
class Answer:
    number: int  # of its question, from 1
    kind: str
    question: str
    text: str = ""
    thinking: str = ""
    calls: list[ToolCall] = field(default_factory=list)
    ended: bool = False  # by itself, and not at the limit of tokens
    looped: bool = False
    right: bool | None = None  # None if nothing is expected
    garbled: bool = False  # the engine could not read what the model wrote
    error: str | None = None  # which the engine gave in place of an answer
    status: int = 200  # of HTTP

    @staticmethod
    def of(number: int, question: Question, choice: Any) -> Answer:
        """Reads and judges `choice`, which is the first of a reply in the OpenAI protocol."""
        message = choice["message"]
        # Some engines leave a model's thoughts in its text.
        thoughts, _, text = (message.get("content") or "").rpartition("</think>")
        if "<think>" in text:
            thoughts = text
            text = ""
        thinking = message.get("reasoning_content") or message.get("reasoning") or thoughts
        calls = []
        for call in message.get("tool_calls") or ():
            function = call["function"]
            name = function["name"]
            arguments = parsed_tools(function.get("arguments") or {})
            calls.append(ToolCall(name, arguments))
        ended = choice["finish_reason"] != "length"
        looped = _loops(thinking + text, ended)
        right = None
        if question.expect:
            right = not looped and question.expect.is_met_by(text, calls)
        return Answer(
            number=number,
            kind=question.kind,
            question=question.last_words,
            text=text.strip(),
            thinking=thinking,
            calls=calls,
            ended=ended,
            looped=looped,
            right=right,
        )

    @staticmethod
    def of_garbled(number: int, question: Question, text: str) -> Answer:
        """Makes the answer for a text that the engine could not read.

        That is the model's fault, so it counts: as wrong, and as not ended.
        """
        right = False if question.expect else None
        return Answer(number, question.kind, question.last_words, text, right=right, garbled=True)

    @property
    def shown(self) -> str:
        """Its text and its calls, or its error."""
        calls = [
            f"{call.name}({json.dumps(call.arguments, ensure_ascii=False)})" for call in self.calls
        ]
        return self.error or "\n".join([self.text, *calls]).strip()

    @property
    def verdict(self) -> str:
        if self.error:
            return "an error"
        words = []
        if self.right is not None:
            words.append("right" if self.right else "wrong")
        if self.looped:
            words.append("loops")
        if not self.ended:
            words.append("garbled" if self.garbled else "cut off")
        return ", ".join(words) or "ended"


def _loops(text: str, ended: bool) -> bool:
    """Says whether the text's last characters have come twice before."""
    if not ended:  # a list that counts on for ever is a loop, and a table that ends is none
        text = re.sub(r"\d+", "0", text)
    ending = text[-LOOP_CHARACTERS:]
    return len(ending) == LOOP_CHARACTERS and text.count(ending) >= LOOP_REPEATS
