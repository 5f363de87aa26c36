"""Four kinds of text that are no part of the shipped corpus, as one model's token ids.

usage: outside_texts.py MODEL WIKITEXT_TEST DECLARATIONS FOLDER

It writes two sets that share no text: FOLDER/reported for the tables, and FOLDER/tuning for
choosing defaults. Each kind is a JSON list of samples, and a sample is its token ids with the first
position that is scored.
"""

import html
import json
import re
import sys
import sysconfig
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

SEQ_LEN, ANSWER_LEN = 512, 320
# On subjects that the shipped corpus does not have.
REQUESTS = {
    "reported": [
        "Why is the sky blue, and why are sunsets red?",
        "Write a Python function that checks whether a word is a palindrome, and explain it.",
        "Draft an email inviting my team to a summer picnic.",
        "What is worth seeing in Nairobi?",
        "Who was Marie Curie, and what did she discover?",
        "A shop sells pens at 3 for $2. How much do 27 pens cost? Think step by step.",
        "Write a short story about a lighthouse keeper who finds a map.",
        "What do the kidneys do?",
        "Compare tennis and badminton.",
        "How do I make sushi at home?",
        "Write a poem about the first snow.",
        "What is the difference between TCP and UDP?",
        "I feel nervous before job interviews. What can I do?",
        "Write an SQL query for the five customers who spent the most last year.",
        "Explain gravity to a ten-year-old.",
        "List ten ways to use less plastic, with a reason for each.",
        "Summarize the plot of Romeo and Juliet.",
        "How does a neural network learn?",
        "How should I start learning to play the drums?",
        "Is it ever right to tell a lie? Argue both sides.",
        "Write a bash script that prints the five largest files in a folder.",
        "What should I know before keeping a rabbit?",
        "Solve 2x + 7 = 3x - 5 and check the result.",
        "Write a short speech for the opening of a new swimming pool.",
    ],
    "tuning": [
        "How do plants turn sunlight into food?",
        "Write a JavaScript function that counts the words in a string.",
        "Write a thank-you note to a teacher.",
        "Why were the pyramids of Egypt built?",
        "A rectangle is 7 cm by 12 cm. Find its area and perimeter, and show the steps.",
        "Tell me a story about a robot that learns to paint.",
        "How can I get better at public speaking?",
        "What is a blockchain?",
    ],
}
# Files of CPython, which every machine that runs this has: its library, its C headers and its shell
# scripts.
SOURCES = {
    "reported": {
        "stdlib": [
            "argparse.py",
            "asyncio/base_events.py",
            "http/client.py",
            "tarfile.py",
            "statistics.py",
        ],
        "include": ["object.h", "pyport.h"],
        "LIBPL": ["install-sh"],
    },
    "tuning": {
        "stdlib": ["smtplib.py", "calendar.py"],
        "include": ["pymem.h"],
        "LIBPL": ["makesetup"],
    },
}
LANGUAGES = {
    "reported": ["spa", "cmn_hans", "fra", "rus", "deu_1996", "jpn", "por_BR", "arb"],
    "tuning": ["ita", "ukr", "nld", "cmn_hant"],
}
WINDOWS = {"reported": 16, "tuning": 4}

source, wikitext, declarations, folder = map(Path, sys.argv[1:])
tokenizer = AutoTokenizer.from_pretrained(source)


def windows(texts: list[str], count: int) -> list[tuple[list[int], int]]:
    """As many of each text, spread evenly over it."""
    found, each = [], count // len(texts)
    for text in texts:
        ids = tokenizer(text, add_special_tokens=False, verbose=False).input_ids
        starts = [(len(ids) - SEQ_LEN) * (2 * number + 1) // (2 * each) for number in range(each)]
        found += [(ids[start : start + SEQ_LEN], 0) for start in starts]
    return found


def answers(requests: list[str]) -> list[tuple[list[int], int]]:
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    chats = [[{"role": "user", "content": request}] for request in requests]
    tokenizer.padding_side = "left"
    prompts = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    torch.manual_seed(0)
    sampled = model.generate(
        **prompts, max_new_tokens=ANSWER_LEN, do_sample=True, temperature=0.8, top_k=50
    )
    found = []
    for mask, row in zip(prompts["attention_mask"], sampled.tolist(), strict=True):
        prompt, answer = row[len(mask) - int(mask.sum()) : len(mask)], row[len(mask) :]
        end = (
            answer.index(tokenizer.eos_token_id)
            if tokenizer.eos_token_id in answer
            else len(answer)
        )
        found.append((prompt + answer[:end], len(prompt) - 1))
    return found


def source_files(names: dict[str, list[str]]) -> list[str]:
    places = sysconfig.get_paths() | {"LIBPL": sysconfig.get_config_var("LIBPL")}
    return [
        Path(places[place], name).read_text("utf-8")
        for place, each in names.items()
        for name in each
    ]


def declaration(language: str) -> str:
    page = (declarations / f"{language}.html").read_text("utf-8")
    return "\n".join(map(html.unescape, re.findall(r"<(?:p|h\d)>(.*?)</", page)))


articles = wikitext.read_text("utf-8")
halves = {"reported": articles[: len(articles) // 2], "tuning": articles[len(articles) // 2 :]}
for name, count in WINDOWS.items():
    kinds = {
        "answers": answers(REQUESTS[name]),
        "code": windows(source_files(SOURCES[name]), count),
        "languages": windows(list(map(declaration, LANGUAGES[name])), count),
        "prose": windows([halves[name]], count),
    }
    (folder / name).mkdir(parents=True, exist_ok=True)
    for kind, samples in kinds.items():
        (folder / name / f"{kind}.json").write_text(json.dumps(samples))
