"""Puts questions to a server of the OpenAI protocol, several at a time."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from threading import Event, Thread
from typing import Any

from pipeline.errors import UserError
from quantkiln.asking.answer import Answer
from quantkiln.asking.question import Question
from stages.engines.server import ErrorReply, Server

LEAST_ROOM = 32  # tokens that any answer gets
# These statuses may come of one question, such as one that is too long. Any other error would meet
# all questions.
_ERRORS_OF_A_QUESTION = (400, 413, 422, 500, 501)


@dataclass(frozen=True)
class Interview:
    server: Server
    context: int | None  # the model's
    max_tokens: int
    temperature: float
    seed: int
    parallel: int

    def answers(self, questions: Mapping[int, Question]) -> Iterator[Answer]:
        """Yields the answers to the questions, which are by number, as they come.

        After a failure, the answers that are under way are still awaited.
        """
        waiting: SimpleQueue[list[int]] = SimpleQueue()
        for numbers in _in_turns(questions):
            waiting.put(numbers)
        # A worker puts None when it is done.
        results: SimpleQueue[Answer | Exception | None] = SimpleQueue()
        has_failed = Event()

        def work() -> None:
            try:
                while True:
                    for number in waiting.get_nowait():
                        if not has_failed.is_set():
                            results.put(self._answer(number, questions[number]))
            except Empty:
                pass
            except Exception as error:
                has_failed.set()
                results.put(error)
            results.put(None)

        for _ in range(self.parallel):
            Thread(target=work, daemon=True).start()  # so that Ctrl-C need not wait for a reply
        failures = []
        for _ in range(self.parallel):
            for result in iter(results.get, None):
                if isinstance(result, Answer):
                    yield result
                else:
                    failures.append(result)
        if failures:
            raise failures[0]

    def _answer(self, number: int, question: Question) -> Answer:
        try:
            reply = self.server.request("chat/completions", self._request(number, question))
        except ErrorReply as error:
            if error.garbled_text is not None:
                return Answer.of_garbled(number, question, error.garbled_text)
            if error.status not in _ERRORS_OF_A_QUESTION:
                raise
            return Answer(
                number, question.kind, question.last_words, error=str(error), status=error.status
            )
        try:
            return Answer.of(number, question, reply["choices"][0])
        except (LookupError, TypeError, AttributeError) as error:
            raise UserError(
                f"{self.server.title} sent a reply without an answer: {str(reply)[:200]}. "
                "Check that it speaks the OpenAI protocol."
            ) from error

    def _request(self, number: int, question: Question) -> dict[str, Any]:
        room = self.max_tokens
        if self.context:  # vLLM refuses a request that could pass it
            room = min(room, max(self.context - question.tokens, LEAST_ROOM))
        request = {
            "model": self.server.model,
            "messages": question.messages,
            "max_tokens": room,
            "temperature": self.temperature,
            "seed": self.seed + number,
        }
        if question.tools:
            request["tools"] = question.tools
        return request


def _in_turns(questions: Mapping[int, Question]) -> list[list[int]]:
    """Groups the questions' numbers into lists, each of which one worker asks in order.

    Questions on one document are such a list, so that the engine reads it once. They take longest,
    and go first.
    """
    on_documents: dict[int, list[int]] = {}
    alone = []
    for number, question in questions.items():
        if question.document_tokens:
            on_documents.setdefault(question.document_tokens, []).append(number)
        else:
            alone.append([number])
    return [*on_documents.values(), *alone]
