"""The answers of several models for a reader, for a program, and as text to calibrate on."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from quantkiln.asking.answer import Answer
from quantkiln.asking.question import Question
from quantkiln.asking.tally import HEADER, INTERVALS, Share, Tally
from quantkiln.showing.html import html_notes, html_page, html_table
from quantkiln.showing.terminal import print_table, say

SHOWN_DIFFERENCES = 3
SHOWN_CHARACTERS = 160
Table = tuple[list[str], list[list[str]]]  # its header and its rows


@dataclass
class Outcome:
    """What asking one model has brought. It grows as the answers come."""

    name: str
    answers: dict[int, Answer] = field(default_factory=dict)  # by number
    warnings: list[str] = field(default_factory=list)
    failure: str | None = None  # why it is unfinished

    def in_order(self) -> list[Answer]:
        return [self.answers[number] for number in sorted(self.answers)]

    def fault_of_the_server(self) -> str | None:
        """Says what the server did wrong, if anything.

        It may refuse some questions, such as those with tools. It may not fail at one, or give
        nothing at all.
        """
        answers = self.in_order()
        if failed := [answer for answer in answers if answer.status >= 500]:
            return f"The server failed at {len(failed)} of the questions. {failed[0].error}"
        if all(answer.error for answer in answers):
            return f"No question was answered. {answers[0].error}"
        if not any(answer.text or answer.thinking or answer.calls for answer in answers):
            return "All answers are empty. Check the model's chat template, and the server's log."
        return None

    def remarks(self) -> Iterator[str]:
        """Yields what the shares do not show."""
        yield from self.warnings
        answers = self.in_order()
        errors = Counter(answer.error for answer in answers if answer.error)
        for error, count in errors.most_common(SHOWN_DIFFERENCES):
            yield f"The shares leave out {count} of the questions. {error}"
        if garbled := sum(answer.garbled for answer in answers):
            yield f"In {garbled} of the answers, the model wrote what the engine could not read."
        silent = [answer for answer in answers if not answer.shown]
        if empty := sum(answer.ended for answer in silent):
            yield f"In {empty} of the answers, the model ended its turn without a word."
        if unfinished := sum(bool(answer.thinking) and not answer.ended for answer in silent):
            yield (
                f"In {unfinished} of the answers, the model was cut off while it thought. "
                "Raise --max-tokens."
            )


def as_json(outcomes: Sequence[Outcome]) -> list[dict[str, Any]]:
    results = []
    for outcome in outcomes:
        shares = Tally.of(outcome.in_order()).shares
        results.append(
            {
                "name": outcome.name,
                **{name: share.value for name, share in shares.items()},
                "intervals": {name: share.interval for name, share in shares.items()},
                "warnings": list(outcome.remarks()),
                "failure": outcome.failure,
                "answers": [asdict(answer) for answer in outcome.in_order()],
            }
        )
    return results


def print_report(outcomes: Sequence[Outcome]) -> None:
    for header, rows in _tables(outcomes):
        print_table(header, rows)
        say("")
    first, *others = outcomes
    for outcome in others:
        for first_answer, answer in _differences(first, outcome)[:SHOWN_DIFFERENCES]:
            say(f"Question {answer.number}: {_brief(answer.question)}")
            say(f"  {first.name} ({first_answer.verdict}): {_brief(first_answer.shown)}")
            say(f"  {outcome.name} ({answer.verdict}): {_brief(answer.shown)}", "")
    say(*_notes(outcomes))


def as_page(outcomes: Sequence[Outcome]) -> str:
    """Makes a page with the shares, and every answer side by side."""
    questions: dict[int, str] = {}
    for outcome in outcomes:
        questions |= {number: answer.question for number, answer in outcome.answers.items()}
    rows = []
    for number, question in sorted(questions.items()):
        row = [str(number), question]
        for outcome in outcomes:
            answer = outcome.answers.get(number)
            row.append(f"[{answer.verdict}]\n{answer.shown}" if answer else "")
        rows.append(row)
    shares = "".join(html_table(*table) for table in _tables(outcomes))
    answers = html_table(["#", "question", *(outcome.name for outcome in outcomes)], rows)
    return html_page("Answers", shares + html_notes(_notes(outcomes)) + answers)


def as_chats(outcome: Outcome, questions: Mapping[int, Question]) -> list[str]:
    """Returns the chats as lines of a file for `data.path`.

    Loops, errors and our long documents are left out, as they would make poor samples.
    """
    lines = []
    for answer in outcome.in_order():
        question = questions[answer.number]
        is_empty = not (answer.shown or answer.thinking)
        if answer.error or answer.looped or question.document_tokens or is_empty:
            continue
        reply: dict[str, Any] = {"role": "assistant", "content": answer.text}
        if answer.thinking:
            reply["reasoning_content"] = answer.thinking
        if answer.calls:
            reply["tool_calls"] = [
                {"type": "function", "function": asdict(call)} for call in answer.calls
            ]
        chat = {"messages": [*question.messages, reply], "tools": question.tools or None}
        lines.append(json.dumps(chat, ensure_ascii=False) + "\n")
    return lines


def _tables(outcomes: Sequence[Outcome]) -> Iterator[Table]:
    header = ["model", *HEADER]
    rows = [[outcome.name, *Tally.of(outcome.in_order()).cells()] for outcome in outcomes]
    if len(outcomes) > 1:
        header.append("as the first")
        rows[0].append("")
        for row, outcome in zip(rows[1:], outcomes[1:], strict=True):
            pairs = _pairs(outcomes[0], outcome)
            same = sum(first.shown == other.shown for first, other in pairs)
            row.append(str(Share(same, len(pairs))))
    yield header, rows

    checked = []
    for outcome in outcomes:
        checked += [answer for answer in outcome.in_order() if answer.right is not None]
    kinds = list(dict.fromkeys(answer.kind for answer in checked))
    if len(kinds) > 1:
        rows = []
        for kind in kinds:
            cells = [_right_of_kind(outcome, kind) for outcome in outcomes]
            rows.append([kind, *cells])
        yield ["right, by kind", *(outcome.name for outcome in outcomes)], rows


def _right_of_kind(outcome: Outcome, kind: str) -> str:
    right = Tally.of([answer for answer in outcome.in_order() if answer.kind == kind]).right
    return f"{right.count} of {right.total}"


def _notes(outcomes: Sequence[Outcome]) -> Iterator[str]:
    yield INTERVALS
    for outcome in outcomes:
        for remark in outcome.remarks():
            yield f"Warning for {outcome.name}: {remark}"


def _pairs(first: Outcome, other: Outcome) -> list[tuple[Answer, Answer]]:
    """Pairs the answers to the questions that both have answered without an error."""
    pairs = []
    for answer in other.in_order():
        first_answer = first.answers.get(answer.number)
        if first_answer and not (first_answer.error or answer.error):
            pairs.append((first_answer, answer))
    return pairs


def _differences(first: Outcome, other: Outcome) -> list[tuple[Answer, Answer]]:
    """Returns the pairs that differ: those with another verdict, then those with other words."""
    other_verdict = []
    other_words = []
    for one, another in _pairs(first, other):
        if one.shown == another.shown:
            continue
        if one.verdict != another.verdict:
            other_verdict.append((one, another))
        else:
            other_words.append((one, another))
    return other_verdict + other_words


def _brief(text: str) -> str:
    line = " ".join(text.split())
    return line if len(line) <= SHOWN_CHARACTERS else f"{line[:SHOWN_CHARACTERS]}..."
