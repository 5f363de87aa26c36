"""How a tokenizer cuts text before it merges. llama.cpp does not read that: it has a list of ways, by name."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from pipeline.errors import UserError

_CONTRACTION, _LEAD = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WORDS = (_CONTRACTION, _LEAD + r"\p{L}+")
_CASED_WORDS = (f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*")
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"


def _pattern(words: tuple[str, ...], digits: str, after_signs: str = "") -> tuple[str]:
    signs = rf" ?[^\s\p{{L}}\p{{N}}]+[\r\n{after_signs}]*"
    return ("|".join([*words, digits, signs, r"\s*[\r\n]+|\s+(?!\S)|\s+"]),)


# By the steps, and by whether a word that is in the vocabulary skips the merges.
_NAMES: dict[tuple[tuple[str, ...], bool], str] = {
    (("ByteLevel",), False): "gpt-2",
    (("Digits", "ByteLevel"), False): "smollm",
    (_pattern(_WORDS, _THREE_DIGITS), True): "llama-bpe",
    (_pattern(_WORDS, _THREE_DIGITS), False): "dbrx",
    (_pattern(_WORDS, _DIGIT), False): "qwen2",
    (_pattern(_CASED_WORDS, _DIGIT, "/"), True): "tekken",
    (_pattern(tuple(f"{word}{_CONTRACTION}?" for word in _CASED_WORDS), _THREE_DIGITS, "/"), False): "gpt-4o",
}


def lacking(what: str) -> NoReturn:
    raise UserError(f"The tokenizer {what}, which llama.cpp cannot do, so it would get other ids. Use another export.")


def byte_level_name(description: Mapping[str, Any], warn: Callable[[str], None]) -> str:
    for step in _steps(description["normalizer"]):
        if step["type"] != "NFC":
            lacking(f"normalizes text by {step['type']}")
        warn("llama.cpp does not compose accents (NFC) as this tokenizer does. Decomposed text gets other ids there.")
    steps, model = _steps(description["pre_tokenizer"]), description["model"]
    if not any(step["type"] == "ByteLevel" for step in steps):
        lacking("is neither byte-level nor has a token for each byte")
    if any(step.get("add_prefix_space") for step in steps):
        lacking("puts a space before byte-level text")
    if not model["merges"]:  # where text is cut makes no difference
        return "gpt-2"
    cuts = tuple(_cut(step) for step in steps if step.get("use_regex", True))
    name = _NAMES.get((cuts, bool(model.get("ignore_merges")))) or lacking(f"cuts text by {' and '.join(cuts)[:200]}")
    if name in ("tekken", "gpt-4o"):
        warn("In cutting words, llama.cpp knows the case of ASCII letters only. Other scripts may get other ids.")
    return name


def check_sentencepiece(description: Mapping[str, Any]) -> None:
    """llama.cpp only marks the spaces, and may put one first."""
    for step in (*_steps(description["normalizer"]), *_steps(description["pre_tokenizer"])):
        is_about_spaces = step["type"] == "Prepend" or step.get("pattern") == {"String": " "}
        if not (is_about_spaces or (step["type"] == "Metaspace" and not step["split"])):
            lacking(f"prepares SentencePiece's text by {step['type']}")


def _steps(step: Mapping[str, Any] | None) -> list[Mapping[str, Any]]:
    if step is None or step["type"] != "Sequence":
        return [step] if step else []
    return [inner for each in step.get("pretokenizers") or step.get("normalizers") or () for inner in _steps(each)]


def _cut(step: Mapping[str, Any]) -> str:
    keeps_matches = (step.get("behavior"), step.get("invert")) in (("Isolated", False), ("Removed", True))
    if step["type"] == "Split" and keeps_matches:
        return str(step["pattern"].get("Regex"))
    return str(step["type"]) if step.get("individual_digits", True) else "runs of digits"
