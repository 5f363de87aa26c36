"""Questions from a file, through the readers of `data.path`."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from pipeline.errors import UserError, listed
from quantkiln.asking.question import Calls, Contains, Expectation, IsJson, Question, ToolCall
from stages.data.chats import Chat, cleaned, parsed_tools
from stages.data.columns import Columns
from stages.data.files import SUFFIXES, kind_of, read_rows

QUESTION_LIMIT = 10_000
_ROW_LIMIT = 2 * QUESTION_LIMIT  # empty rows count too
# The names that people give each column. Of the first two lists, the earliest name that a file has
# is taken.
_ASKING = (
    "messages",
    "conversations",
    "question",
    "prompt",
    "instruction",
    "query",
    "problem",
    "input",
    "text",
)
_EXPECTING = ("expect", "expected", "expected_answer", "answer")
_OTHERS = ("system", "context", "tools", "kind")
_NO_EXPECTATION = (
    'Give it a text, a call such as {"name": "f", "arguments": {}}, or {"json": VALUE}.'
)


def read_questions(path: Path, separator: str | None = None) -> list[Question]:
    if not path.is_file() or not kind_of(path):
        raise UserError(
            f"--questions {path} is no file of questions. "
            f"Give one of type {listed(SUFFIXES, limit=20)}."
        )
    questions = []
    rows = read_rows(path, _QuestionColumns((), separator, "--questions"))
    usual_kind = path.name.partition(".")[0]
    for number, row in enumerate(islice(rows, _ROW_LIMIT + 1), 1):
        cells = _filled_cells(row)
        if cells:
            questions.append(_question(cells, f"Row {number} of {path}", usual_kind))
        if len(questions) > QUESTION_LIMIT or number > _ROW_LIMIT:
            raise UserError(
                f"{path} has more than the limit of {QUESTION_LIMIT:,} questions. Split it."
            )
    if not questions:
        raise UserError(
            f"{path} has no questions. Give each row a column named question or messages."
        )
    return questions


class _QuestionColumns(Columns):
    """Gives the readers' rows as they are, with all the columns that a question can have."""

    @property
    def separator_key(self) -> str:
        return "--separator"

    def candidates(self, names: Sequence[str]) -> list[tuple[str, ...]]:
        return [(name,) for name in names if _usual(name) in _ASKING]

    def needed(self, names: Sequence[str], source: str) -> list[str]:
        if not self.candidates(names):
            raise self.undecided(names, source)
        known = [name for name in names if _usual(name) in (*_ASKING, *_EXPECTING, *_OTHERS)]
        if len(set(map(_usual, known))) < len(known):
            raise UserError(
                f"{source} has two columns of one name, among {listed(known, 'and')}. Rename one."
            )
        return known

    def undecided(self, names: Sequence[str], source: str) -> UserError:
        shown = listed((repr(name[:40]) for name in names), "and")
        return UserError(
            f"{source} has no column of questions, but {shown}. Name one question or messages."
        )

    def of_records(self, records: Iterable[Any], source: str) -> Iterator[Any]:
        return iter(records)


def _usual(name: str) -> str:
    """Returns a column's name in lower case, with underscores for spaces."""
    return "_".join(name.lower().split())


def _filled_cells(row: Any) -> dict[str, Any]:
    """Returns the cells that are not empty, by their usual names.

    A row without columns is a question, or a chat.
    """
    if not isinstance(row, dict):
        row = {"question": row}
    cells = {}
    for name, value in row.items():
        stripped = value.strip() if isinstance(value, str) else value
        if stripped not in (None, "", []):
            cells[_usual(name)] = stripped
    return cells


def _question(cells: Mapping[str, Any], row: str, usual_kind: str) -> Question:
    """Makes a question of a row's cells. `row` names that row in errors."""
    messages = _messages(cells, row)
    expected = next((cells[name] for name in _EXPECTING if name in cells), None)
    # A training example ends with its answer. The model is to give that, and if it was a call, the
    # same one.
    if messages[-1]["role"] == "assistant":
        calls = messages.pop().get("tool_calls")
        if expected is None and isinstance(calls, list) and calls:
            expected = calls[0]
    if not messages:
        raise UserError(f"{row} has an answer and no question. Add a message of the user's.")
    return Question(
        kind=str(cells.get("kind", usual_kind)),
        messages=[_for_the_protocol(message, number) for number, message in enumerate(messages)],
        tools=_tools(cells.get("tools"), row),
        expect=None if expected is None else _expectation(expected, row),
    )


def _messages(cells: Mapping[str, Any], row: str) -> list[dict[str, Any]]:
    name = next((name for name in _ASKING if name in cells), None)
    if name is None:
        raise UserError(
            f"{row} has no question, but {listed(cells, 'and')}. Add question or messages to it."
        )
    asked = cells[name]
    if isinstance(asked, str):
        parts = [cells.get("context"), asked]
        if name != "input":
            parts.append(cells.get("input"))
        content = "\n\n".join(str(part) for part in parts if part)
        asked = [{"role": "user", "content": content}]
    if not isinstance(asked, list) or not all(isinstance(message, dict) for message in asked):
        raise UserError(
            f"{row} has a {name} that is neither a text nor a list of messages. Correct it."
        )
    if "system" in cells:
        asked = [{"role": "system", "content": cells["system"]}, *asked]
    return cleaned(Chat(asked), sys.maxsize, row).messages


def _for_the_protocol(message: Mapping[str, Any], number: int) -> dict[str, Any]:
    """Drops the keys that servers refuse, and gives each call an id and its arguments as text."""
    accepted_keys = ("role", "content", "name", "tool_call_id")
    sent = {key: message[key] for key in accepted_keys if key in message}
    for index, call in enumerate(message.get("tool_calls") or ()):
        function = call.get("function", call)
        arguments = json.dumps(function.get("arguments", {}), ensure_ascii=False)
        sent.setdefault("tool_calls", []).append(
            {
                "id": call.get("id", f"call{number:03}{index:02}"),
                "type": "function",
                "function": {"name": function.get("name"), "arguments": arguments},
            }
        )
    return sent


def _tools(cell: Any, row: str) -> list[dict[str, Any]]:
    """Returns a cell's tools, wrapped as the protocol has them. Each may come bare or wrapped."""
    tools = parsed_tools(cell) or []
    if not isinstance(tools, list):
        tools = [tools]
    functions = []
    for tool in tools:
        function = tool.get("function", tool) if isinstance(tool, dict) else None
        if not isinstance(function, dict) or "name" not in function:
            raise UserError(
                f"{row} has a tool without a name. Give tools as a list of JSON objects."
            )
        functions.append({"type": "function", "function": function})
    return functions


def _expectation(cell: Any, row: str) -> Expectation:
    value = cell
    if isinstance(cell, str) and cell.startswith("{"):  # a table's cell holds a call as JSON
        value = parsed_tools(cell)
    if isinstance(value, str):
        result = value.rpartition("#### ")[2]  # GSM8K and its like have it after that mark
        return Contains(result)
    if isinstance(value, int | float):
        return Contains(str(value).removesuffix(".0"))
    if isinstance(value, dict) and value.keys() == {"json"}:
        return IsJson(value["json"])
    for wrapper in ("tool_call", "function"):
        if isinstance(value, dict):
            value = value.get(wrapper, value)
    if isinstance(value, dict) and isinstance(value.get("name"), str):
        arguments = parsed_tools(value.get("arguments") or {})
        if isinstance(arguments, dict) and value.keys() <= {"name", "arguments"}:
            return Calls(ToolCall(value["name"], arguments))
    raise UserError(f"{row} expects {str(cell)[:60]}, which cannot be checked. {_NO_EXPECTATION}")
