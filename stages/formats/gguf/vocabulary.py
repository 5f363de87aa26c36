"""A tokenizer as GGUF's keys: its tokens, how it merges them, where it starts and stops, and its chat templates."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from pipeline.errors import listed
from pipeline.files import read_json
from stages.formats.gguf.pretokenizers import byte_level_name, check_sentencepiece, lacking
from stages.models.model import Model
from stages.sources.gguf_file import Metadata

Warn = Callable[[str], None]
_NO_MERGE = "\u2603 \u2603"  # llama.cpp wants a merge, and byte-level text never holds this character
_STOPS = ("eos", "eot", "eom")


def trained_tokenizer(model: Model) -> Any:
    """Cuts text as tokenizer.json says. Some classes of transformers put their own way in place of the file's."""
    from tokenizers import Tokenizer

    tokenizer = model.tokenizer()
    if not hasattr(tokenizer, "backend_tokenizer"):
        lacking("runs code of its own")
    if file := model.companions.get("tokenizer.json"):
        saved, used = Tokenizer.from_file(str(file)), tokenizer.backend_tokenizer
        used.normalizer, used.pre_tokenizer = saved.normalizer, saved.pre_tokenizer
        if hasattr(saved.model, "ignore_merges"):
            used.model.ignore_merges = saved.model.ignore_merges
    return tokenizer


def vocabulary(model: Model, warn: Warn) -> Metadata:
    tokenizer = trained_tokenizer(model)
    description = json.loads(tokenizer.backend_tokenizer.to_str())
    merging = description["model"]
    if merging["type"] != "BPE" or merging.get("continuing_subword_prefix") or merging.get("end_of_word_suffix"):
        lacking(f"is a {merging['type']} that is neither byte-level nor SentencePiece's BPE")
    tokens, types = _tokens(description, model.vocab, warn)
    if merging.get("byte_fallback"):
        keys = _sentencepiece(tokenizer, description, tokens, warn)
    else:
        merges = [" ".join(pair) for pair in merging["merges"]] or [_NO_MERGE]
        keys = {"model": "gpt2", "pre": byte_level_name(description, warn), "merges": merges}
    keys |= {"tokens": tokens, "token_type": types} | _special_tokens(tokenizer, model, warn)
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return metadata | _chat_templates(tokenizer.chat_template) | _stripping(description, tokens, warn)


def _tokens(description: Mapping[str, Any], count: int, warn: Warn) -> tuple[list[str], list[int]]:
    """One for each row of the embedding."""
    from gguf import TokenType

    merging = description["model"]
    found = {number: (text, TokenType.NORMAL) for text, number in merging["vocab"].items()}
    for added in description["added_tokens"]:
        text, has_spaces = added["content"], merging.get("byte_fallback") and "\u2581" in added["content"]
        if added["special"] or re.fullmatch(r"<\|.*\|>", text):
            found[added["id"]] = text, TokenType.CONTROL
        elif has_spaces and not added["normalized"]:  # plain text reaches it by merges alone, as Gemma's runs of spaces
            found[added["id"]] = text, TokenType.NORMAL
        else:  # llama.cpp matches and prints these as they are, so with real spaces
            found[added["id"]] = text.replace("\u2581", " ") if has_spaces else text, TokenType.USER_DEFINED
    if merging.get("byte_fallback"):
        kinds = {f"<0x{byte:02X}>": TokenType.BYTE for byte in range(256)} | {merging["unk_token"]: TokenType.UNKNOWN}
        found = {number: (text, kinds.get(text, kind)) for number, (text, kind) in found.items()}
    if beyond := [text for number, (text, _) in sorted(found.items()) if number >= count]:
        warn(f"The model has no embedding for {listed(beyond, 'and', limit=3)}, so the file leaves that out.")
    rows = [found.get(number, (f"[PAD{number}]", TokenType.UNUSED)) for number in range(count)]
    return [text for text, _ in rows], [int(kind) for _, kind in rows]


def _sentencepiece(tokenizer: Any, description: Mapping[str, Any], tokens: list[str], warn: Warn) -> Metadata:
    """llama.cpp merges the pair whose result has the best score, which is the one with the earliest merge."""
    check_sentencepiece(description)
    merges = description["model"]["merges"]
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
    starts_with_space = tokenizer.tokenize("a")[0].startswith("\u2581")
    special = next((each["content"] for each in description["added_tokens"]), None)
    if starts_with_space and special and not tokenizer.tokenize(f"{special}a")[1].startswith("\u2581"):
        warn("llama.cpp puts a space before text that follows a special token, and this tokenizer does not.")
    scores = [-float(ranks.get(token, len(merges))) for token in tokens]
    return {"model": "llama", "pre": "default", "scores": scores, "add_space_prefix": starts_with_space}


def _special_tokens(tokenizer: Any, model: Model, warn: Warn) -> Metadata:
    """The flags say what the tokenizer is seen to do, whatever its config claims."""
    bare, whole = tokenizer("a", add_special_tokens=False).input_ids, tokenizer("a").input_ids
    before, after = whole[: whole.index(bare[0])], whole[whole.index(bare[0]) + len(bare) :]
    if len(before) > 1 or len(after) > 1:
        lacking("puts several tokens before or after a text")
    generation = read_json(file) if (file := model.companions.get("generation_config.json")) else {}
    config = model.live_config().get_text_config()

    def ids(*candidates: Any) -> list[int]:
        flat = (each for value in candidates for each in (value if isinstance(value, list) else [value]))
        return list(dict.fromkeys(each for each in flat if type(each) is int and 0 <= each < model.vocab))

    stops = ids(after, tokenizer.eos_token_id, generation.get("eos_token_id", config.eos_token_id))
    if not stops:
        warn("The model names no token that ends a text, so llama.cpp will guess one. Set its eos_token_id.")
    if left := stops[len(_STOPS) :]:
        warn(
            f"GGUF holds three stop tokens. Give llama.cpp {listed(tokenizer.convert_ids_to_tokens(left), 'and')} too."
        )
    named = {
        "bos": ids(before, tokenizer.bos_token_id, config.bos_token_id),
        "unknown": ids(tokenizer.unk_token_id),
        "padding": ids(tokenizer.pad_token_id),
        **{name: [stop] for name, stop in zip(_STOPS, stops, strict=False)},
    }
    flags = {"add_bos_token": bool(before), "add_eos_token": bool(after)}
    return {f"{name}_token_id": found[0] for name, found in named.items() if found} | flags


def _chat_templates(templates: str | Mapping[str, str] | None) -> Metadata:
    by_name = {"default": templates} if isinstance(templates, str) else dict(sorted((templates or {}).items()))
    keys: Metadata = {
        f"tokenizer.chat_template.{name}".removesuffix(".default"): each for name, each in by_name.items()
    }
    others = [name for name in by_name if name != "default"]
    return keys | ({"tokenizer.chat_templates": others} if others else {})


def _stripping(description: Mapping[str, Any], tokens: list[str], warn: Warn) -> Metadata:
    """Some special tokens swallow the spaces beside them. llama.cpp does that for a model whose name is Phi-3."""
    stripping = [each for each in description["added_tokens"] if each["lstrip"] or each["rstrip"]]
    if stripping and {"<unk>", "<s>", "</s>", "<|endoftext|>", "<|end|>"} <= set(tokens):
        return {"general.name": "Phi-3"}
    if stripping:
        names = listed((each["content"] for each in stripping), "and", limit=3)
        warn(f"This tokenizer drops the spaces beside {names}, and llama.cpp keeps them.")
    return {}
