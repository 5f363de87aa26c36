"""The questions that ship: those of a model-written file, and facts buried in long documents."""

from __future__ import annotations

import random
from pathlib import Path

from quantkiln.asking.question import Contains, Question
from quantkiln.asking.question_files import read_questions

DOCUMENT_TOKENS = (2000, 8000)
TOKENS_PER_LINE = 21  # by GPT-2's and SmolLM2's tokenizers. Granite's takes a tenth more
# What is buried, and how far into the document.
_SECRETS = {"garden gate": 0.1, "boat shed": 0.35, "bell tower": 0.6, "wine cellar": 0.85}
_PASSWORDS = ("walrus", "tulip", "cactus", "violin", "comet", "falcon", "pepper", "marble")
_DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
_PEOPLE = (
    "the cook",
    "the driver",
    "a neighbour",
    "the teacher",
    "an old friend",
    "the doctor",
    "a visitor",
)
_DEEDS = ("painted", "repaired", "cleaned", "measured", "moved", "counted", "checked", "carried")
_THINGS = (
    "the chairs",
    "the windows",
    "some boxes",
    "the lamps",
    "the tables",
    "two doors",
    "the books",
)
_PLACES = ("in the kitchen", "near the river", "behind the school", "at the market", "in the hall")
_WEATHER = ("it rained", "the sun was out", "it was cold", "the wind was strong", "it was warm")


def shipped_questions() -> list[Question]:
    questions = read_questions(Path(__file__).with_name("questions.jsonl"))
    for tokens in DOCUMENT_TOKENS:
        questions += _buried_facts(tokens)
    return questions


def _buried_facts(tokens: int) -> list[Question]:
    """Makes questions on one document of about that many tokens, which an engine reads once."""
    chance = random.Random(tokens)
    lines = [_diary_line(chance) for _ in range(tokens // TOKENS_PER_LINE)]
    passwords = dict(zip(_SECRETS, chance.sample(_PASSWORDS, len(_SECRETS)), strict=True))
    for door, depth in _SECRETS.items():
        lines[int(depth * len(lines))] = f"The password for the {door} is {passwords[door]}."
    document = "\n".join(["Here is a diary.", "", *lines])
    questions = []
    for door, password in passwords.items():
        message = {"role": "user", "content": f"{document}\n\nWhat is the password for the {door}?"}
        kind = f"a fact in {tokens:,} tokens"
        questions.append(
            Question(kind, [message], expect=Contains(password), document_tokens=tokens)
        )
    return questions


def _diary_line(chance: random.Random) -> str:
    day = chance.choice(_DAYS)
    person = chance.choice(_PEOPLE)
    deed = chance.choice(_DEEDS)
    thing = chance.choice(_THINGS)
    place = chance.choice(_PLACES)
    weather = chance.choice(_WEATHER)
    return f"On {day} morning {person} {deed} {thing} {place}, and {weather} all day."
