"""How a tokenizer cuts text before it merges.

That is its pre-tokenizer. llama.cpp does not read one from a file: it has a fixed list of them,
called *ways* here, and the key tokenizer.ggml.pre names one. A `description` here is the content of
a tokenizer.json.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NoReturn

from pipeline.errors import UserError
from stages.engines.checkpoint_view import TextHabits
from stages.models.tokenizers import KIMI_CUT

# The pieces of the tokenizers' regular expressions.
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_DIGIT = r"\p{N}"
_THREE_DIGITS = r"\p{N}{1,3}"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_WORDS = (_CONTRACTION, _LEAD + r"\p{L}+")
_MARKED_WORDS = (_CONTRACTION, _LEAD + r"[\p{L}\p{M}]+")
_CASED_WORDS = (f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*")
_CASED_CONTRACTED_WORDS = tuple(f"{word}{_CONTRACTION}?" for word in _CASED_WORDS)


def _pattern(
    words: tuple[str, ...], digits: str, after_signs: str = "", marks: str = ""
) -> tuple[str]:
    """The one step of a tokenizer that cuts text into words, digits, signs and spaces."""
    signs = rf" ?[^\s\p{{L}}{marks}\p{{N}}]+[\r\n{after_signs}]*"
    return ("|".join([*words, digits, signs, _SPACES]),)


_DEEPSEEK = (
    _THREE_DIGITS,
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+"""
    r"|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"
    r"| ?[\p{P}\p{S}]+[\r\n]*"
    f"|{_SPACES}",
)
# llama.cpp's names, by the steps and by BPE's `ignore_merges`: whether a word that is in the
# vocabulary is taken whole, without the merges.
_NAMES: dict[tuple[tuple[str, ...], bool], str] = {
    (("ByteLevel",), False): "gpt-2",
    (("Digits", "ByteLevel"), False): "smollm",
    (_pattern(_WORDS, _THREE_DIGITS), True): "llama-bpe",
    (_pattern(_WORDS, _THREE_DIGITS), False): "dbrx",
    (_pattern(_WORDS, _DIGIT), False): "qwen2",
    (_pattern(_CASED_WORDS, _DIGIT, after_signs="/"), True): "tekken",
    (_pattern(_CASED_CONTRACTED_WORDS, _THREE_DIGITS, after_signs="/"), False): "gpt-4o",
    (_pattern(_MARKED_WORDS, _DIGIT, marks=r"\p{M}"), False): "qwen35",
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
    """Refuses a tokenizer for doing `what`."""
    raise UserError(
        f"The tokenizer {what}, which llama.cpp cannot do, so it would get other ids. "
        "Use another export."
    )


def byte_level_name(description: Mapping[str, Any]) -> tuple[str, TextHabits]:
    """llama.cpp's name for a byte-level tokenizer's way, and what the tokenizer does beyond it."""
    normalizers = _steps(description["normalizer"])
    for step in normalizers:
        if step["type"] != "NFC":
            lacking(f"normalizes text by {step['type']}")
    habits = TextHabits(composes_accents=bool(normalizers))
    steps = _steps(description["pre_tokenizer"])
    model = description["model"]
    if not any(step["type"] == "ByteLevel" for step in steps):
        lacking("is neither byte-level nor has a token for each byte")
    if any(step.get("add_prefix_space") for step in steps):
        lacking("puts a space before byte-level text")
    if not model["merges"]:  # where text is cut makes no difference
        return "gpt-2", habits
    cuts = tuple(_cut(step) for step in steps if step.get("use_regex", True))
    skips_merges = bool(model.get("ignore_merges"))
    name = _NAMES.get((cuts, skips_merges))
    if not name:
        # A way with the other value of `ignore_merges` will do. It differs only on the words of the
        # vocabulary that the merges do not build.
        name = _NAMES.get((cuts, not skips_merges))
        if not name:
            lacking(f"cuts text by {' and '.join(cuts)[:200]}")
        habits = replace(habits, unmerged_word=_unreached(description))
    # \u0120 is a space in a byte-level vocabulary.
    if name == "falcon" and any(re.match(r"\u0120\d", token) for token in model["vocab"]):
        lacking("cuts a space from the digit after it, though it has tokens for both together")
    return name, replace(habits, cuts_words_by_case=name in ("tekken", "gpt-4o"))


def _unreached(description: Mapping[str, Any]) -> str | None:
    """A token that its own letters do not merge into.

    Without one, `ignore_merges` changes nothing.
    """
    from tokenizers.models import BPE

    vocab: dict[str, int] = description["model"]["vocab"]
    added = {token["content"] for token in description["added_tokens"]}
    merging = BPE(vocab, [tuple(pair) for pair in description["model"]["merges"]])
    for token in vocab:
        if token not in added and len(merging.tokenize(token)) > 1:
            return token
    return None


def check_sentencepiece(description: Mapping[str, Any]) -> None:
    """Refuses a tokenizer that does more than llama.cpp: mark spaces, and maybe put one first."""
    for step in (*_steps(description["normalizer"]), *_steps(description["pre_tokenizer"])):
        is_about_spaces = step["type"] == "Prepend" or step.get("pattern") == {"String": " "}
        only_marks_spaces = step["type"] == "Metaspace" and not step["split"]
        if not (is_about_spaces or only_marks_spaces):
            lacking(f"prepares SentencePiece's text by {step['type']}")


def _steps(step: Mapping[str, Any] | None) -> list[Mapping[str, Any]]:
    """A normalizer or a pre-tokenizer as a flat list of steps."""
    if step is None:
        return []
    if step["type"] != "Sequence":
        return [step]
    steps = []
    for inner in step.get("pretokenizers") or step.get("normalizers") or ():
        steps += _steps(inner)
    return steps


def _cut(step: Mapping[str, Any]) -> str:
    """How one step cuts text, as the keys of `_NAMES` say it."""
    behavior = (step.get("behavior"), step.get("invert"))
    keeps_matches = behavior in (("Isolated", False), ("Removed", True))
    if step["type"] == "Split" and keeps_matches:
        return str(step["pattern"].get("Regex")).replace("\r", r"\r").replace("\n", r"\n")
    if step["type"] == "Punctuation" and step["behavior"] != "Contiguous":
        return "single signs"
    if not step.get("individual_digits", True):  # a key of the step Digits
        return "runs of digits"
    return str(step["type"])
