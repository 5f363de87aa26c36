"""How a tokenizer cuts text before it merges. llama.cpp does not read that: it has a list of ways, by name."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NoReturn

from pipeline.errors import UserError
from stages.engines.checkpoint_view import TextHabits
from stages.models.tokenizers import KIMI_CUT

_CONTRACTION, _LEAD = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WORDS = (_CONTRACTION, _LEAD + r"\p{L}+")
_CASED_WORDS = (f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*")
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"


def _pattern(
    words: tuple[str, ...], digits: str, after_signs: str = "", marks: str = ""
) -> tuple[str]:
    signs = rf" ?[^\s\p{{L}}{marks}\p{{N}}]+[\r\n{after_signs}]*"
    return ("|".join([*words, digits, signs, r"\s*[\r\n]+|\s+(?!\S)|\s+"]),)


_DEEPSEEK = (
    _THREE_DIGITS,
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*"""
    r"|\s*[\r\n]+|\s+(?!\S)|\s+",
)
# By the steps, and by whether a word that is in the vocabulary skips the merges.
_NAMES: dict[tuple[tuple[str, ...], bool], str] = {
    (("ByteLevel",), False): "gpt-2",
    (("Digits", "ByteLevel"), False): "smollm",
    (_pattern(_WORDS, _THREE_DIGITS), True): "llama-bpe",
    (_pattern(_WORDS, _THREE_DIGITS), False): "dbrx",
    (_pattern(_WORDS, _DIGIT), False): "qwen2",
    (_pattern(_CASED_WORDS, _DIGIT, "/"), True): "tekken",
    (
        _pattern(tuple(f"{word}{_CONTRACTION}?" for word in _CASED_WORDS), _THREE_DIGITS, "/"),
        False,
    ): "gpt-4o",
    (_pattern((_CONTRACTION, _LEAD + r"[\p{L}\p{M}]+"), _DIGIT, marks=r"\p{M}"), False): "qwen35",
    (_DEEPSEEK, False): "deepseek-v3",
    ((KIMI_CUT,), False): "kimi-k2",
    (("Punctuation", "ByteLevel", "runs of digits", "[0-9][0-9][0-9]"), False): "falcon",
}
# Names that other tools write for the same ways.
ALIASES = {
    **dict.fromkeys(("llama3", "llama-v3", "lfm2", "pixtral", "falcon3"), "llama-bpe"),
    **dict.fromkeys(("glm4", "smaug-bpe"), "dbrx"),
    **dict.fromkeys(("refact", "starcoder"), "smollm"),
    "deepseek-r1-qwen": "qwen2",
}


def lacking(what: str) -> NoReturn:
    raise UserError(
        f"The tokenizer {what}, which llama.cpp cannot do, so it would get other ids. Use another export."
    )


def byte_level_name(description: Mapping[str, Any]) -> tuple[str, TextHabits]:
    """With what the tokenizer does, and the way of that name does not."""
    normalizers = _steps(description["normalizer"])
    for step in normalizers:
        if step["type"] != "NFC":
            lacking(f"normalizes text by {step['type']}")
    habits = TextHabits(composes_accents=bool(normalizers))
    steps, model = _steps(description["pre_tokenizer"]), description["model"]
    if not any(step["type"] == "ByteLevel" for step in steps):
        lacking("is neither byte-level nor has a token for each byte")
    if any(step.get("add_prefix_space") for step in steps):
        lacking("puts a space before byte-level text")
    if not model["merges"]:  # where text is cut makes no difference
        return "gpt-2", habits
    cuts = tuple(_cut(step) for step in steps if step.get("use_regex", True))
    name = _NAMES.get((cuts, bool(model.get("ignore_merges"))))
    if not name:
        name = _NAMES.get((cuts, not model.get("ignore_merges"))) or lacking(
            f"cuts text by {' and '.join(cuts)[:200]}"
        )
        habits = replace(habits, unmerged_word=_unreached(description))
    if name == "falcon" and any(re.match(r"\u0120\d", token) for token in model["vocab"]):
        lacking("cuts a space from the digit after it, though it has tokens for both together")
    return name, replace(habits, cuts_words_by_case=name in ("tekken", "gpt-4o"))


def _unreached(description: Mapping[str, Any]) -> str | None:
    """A token that its own letters do not merge into. Without one, looking whole words up changes nothing."""
    from tokenizers.models import BPE

    vocab, added = (
        description["model"]["vocab"],
        {each["content"] for each in description["added_tokens"]},
    )
    merging = BPE(vocab, [tuple(pair) for pair in description["model"]["merges"]])
    return next(
        (token for token in vocab if token not in added and len(merging.tokenize(token)) > 1), None
    )


def check_sentencepiece(description: Mapping[str, Any]) -> None:
    """llama.cpp only marks the spaces, and may put one first."""
    for step in (*_steps(description["normalizer"]), *_steps(description["pre_tokenizer"])):
        is_about_spaces = step["type"] == "Prepend" or step.get("pattern") == {"String": " "}
        if not (is_about_spaces or (step["type"] == "Metaspace" and not step["split"])):
            lacking(f"prepares SentencePiece's text by {step['type']}")


def _steps(step: Mapping[str, Any] | None) -> list[Mapping[str, Any]]:
    if step is None or step["type"] != "Sequence":
        return [step] if step else []
    return [
        inner
        for each in step.get("pretokenizers") or step.get("normalizers") or ()
        for inner in _steps(each)
    ]


def _cut(step: Mapping[str, Any]) -> str:
    keeps_matches = (step.get("behavior"), step.get("invert")) in (
        ("Isolated", False),
        ("Removed", True),
    )
    if step["type"] == "Split" and keeps_matches:
        return str(step["pattern"].get("Regex")).replace("\r", r"\r").replace("\n", r"\n")
    if step["type"] == "Punctuation" and step["behavior"] != "Contiguous":
        return "single signs"
    return str(step["type"]) if step.get("individual_digits", True) else "runs of digits"
