"""A tokenizer as GGUF's keys: its tokens, how it merges them, where it starts and stops, and its chat templates."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pipeline.digest import digest_of, stamp
from pipeline.errors import listed
from pipeline.files import read_json
from stages.engines.checkpoint_view import TextHabits
from stages.engines.llama_cpp import ALWAYS_STARTED
from stages.engines.llama_cpp_pretokenizers import byte_level_name, check_sentencepiece, lacking
from stages.formats.gguf.layout import family_of
from stages.models.model import Model
from stages.models.tokenizers import mend_tekken
from stages.targets.gguf_rope import Metadata

Warn = Callable[[str], None]
_NO_MERGE = (
    "\u2603 \u2603"  # llama.cpp wants a merge, and byte-level text never holds this character
)
STOPS = ("eos", "eot", "eom")
# llama.cpp stops at these by their spelling.
_KNOWN_STOPS = (
    "<|eot_id|>",
    "<|im_end|>",
    "<|end|>",
    "<|return|>",
    "<|call|>",
    "<end_of_turn>",
    "<|endoftext|>",
)
_SPANS_LINES = re.compile(r"\n[^\n]|[^\n]\n")
_PHI_TOKENS = {"<unk>", "<s>", "</s>", "<|endoftext|>", "<|end|>"}


@dataclass(frozen=True)
class Vocabulary:
    keys: Metadata
    habits: TextHabits
    is_phi: bool  # its special tokens swallow spaces, as llama.cpp has those of a model that is named Phi-3 do
    warnings: list[str]


_LATEST: dict[
    str, Vocabulary
] = {}  # by what it was made from. A sweep or a budget plans one model's file many times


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
        mend_tekken(used, model.companions)
    elif (
        file := model.companions.get("tokenizer.model")
    ) and tokenizer.backend_tokenizer.model.byte_fallback:
        _as_sentencepiece(tokenizer.backend_tokenizer, file)
    return tokenizer


def _as_sentencepiece(used: Any, file: Path) -> None:
    """sentencepiece merges by score, and transformers' conversion by id. It also cuts no text before it merges."""
    from tokenizers import models, normalizers
    from transformers.convert_slow_tokenizer import import_protobuf

    (own := import_protobuf().ModelProto()).ParseFromString(file.read_bytes())
    if (
        own.trainer_spec.model_type != own.trainer_spec.BPE
        or own.normalizer_spec.precompiled_charsmap
    ):
        lacking("is a SentencePiece that normalizes text, or has no merges")
    scores, vocab = (
        {each.piece: each.score for each in own.pieces if each.type == each.NORMAL},
        used.get_vocab(),
    )
    tokens = sorted(scores, key=lambda token: -scores[token])
    cuts = ((token[:at], token[at:]) for token in tokens for at in range(1, len(token)))
    merges = [pair for pair in cuts if pair[0] in scores and pair[1] in scores]
    used.model = models.BPE(
        vocab, merges, unk_token=own.trainer_spec.unk_piece, byte_fallback=True, fuse_unk=True
    )
    first = [normalizers.Prepend("\u2581")] * own.normalizer_spec.add_dummy_prefix
    used.normalizer, used.pre_tokenizer = (
        normalizers.Sequence([*first, normalizers.Replace(" ", "\u2581")]),
        None,
    )


def vocabulary(model: Model) -> Vocabulary:
    files = [(name, stamp(path)) for name, path in model.companions.items()]
    key = digest_of(model.folder, files, model.config, model.vocab, model.trust_remote_code)
    if key not in _LATEST:
        _LATEST.clear()
        _LATEST[key] = _vocabulary(model)
    return _LATEST[key]


def _vocabulary(model: Model) -> Vocabulary:
    tokenizer, warnings = trained_tokenizer(model), list[str]()
    layout, _ = family_of(model)
    description = json.loads(tokenizer.backend_tokenizer.to_str())
    merging = description["model"]
    if (
        merging["type"] != "BPE"
        or merging.get("continuing_subword_prefix")
        or merging.get("end_of_word_suffix")
    ):
        lacking(f"is a {merging['type']} that is neither byte-level nor SentencePiece's BPE")
    tokens, types = _tokens(description, model.vocab, layout.shown_tokens, warnings.append)
    merges = [" ".join(pair) for pair in merging["merges"]] or [_NO_MERGE]
    if merging.get("byte_fallback"):
        keys, habits = _sentencepiece(tokenizer, description, tokens)
        if layout.tokenizer_model and not any(map(_SPANS_LINES.search, tokens)):
            keys |= {"model": layout.tokenizer_model, "merges": merges}
    else:
        name, habits = byte_level_name(description)
        keys = {"model": "gpt2", "pre": name, "merges": merges}
    special_keys, further_stops = _special_tokens(tokenizer, model, warnings.append)
    keys |= {"tokens": tokens, "token_type": types} | special_keys
    if keys["model"] in ALWAYS_STARTED:
        keys["add_bos_token"] = True
    space_eating = [
        each["content"] for each in description["added_tokens"] if each["lstrip"] or each["rstrip"]
    ]
    is_phi = bool(space_eating) and _PHI_TOKENS.issubset(tokens)
    habits = replace(
        habits,
        further_stops=listed(further_stops),
        space_eating_tokens="" if is_phi else listed(space_eating, "and", limit=3),
    )
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return Vocabulary(metadata | _chat_templates(tokenizer.chat_template), habits, is_phi, warnings)


def _tokens(
    description: Mapping[str, Any], count: int, shown: Collection[str], warn: Warn
) -> tuple[list[str], list[int]]:
    """One for each row of the embedding."""
    from gguf import TokenType

    merging = description["model"]
    found = {number: (text, TokenType.NORMAL) for text, number in merging["vocab"].items()}
    for added in description["added_tokens"]:
        text, has_spaces = (
            added["content"],
            merging.get("byte_fallback") and "\u2581" in added["content"],
        )
        if (added["special"] or re.fullmatch(r"<\|.*\|>", text)) and text not in shown:
            found[added["id"]] = text, TokenType.CONTROL
        elif (
            has_spaces and not added["normalized"]
        ):  # plain text reaches it by merges alone, as runs of spaces do
            found[added["id"]] = text, TokenType.NORMAL
        else:  # llama.cpp matches and prints these as they are, so with real spaces
            found[added["id"]] = (
                text.replace("\u2581", " ") if has_spaces else text,
                TokenType.USER_DEFINED,
            )
    if merging.get("byte_fallback"):
        kinds = {f"<0x{byte:02X}>": TokenType.BYTE for byte in range(256)} | {
            merging["unk_token"]: TokenType.UNKNOWN
        }
        found = {number: (text, kinds.get(text, kind)) for number, (text, kind) in found.items()}
    if beyond := [text for number, (text, _) in sorted(found.items()) if number >= count]:
        warn(
            f"The model has no embedding for {listed(beyond, 'and', limit=3)}, so the file leaves that out."
        )
    rows = [found.get(number, (f"[PAD{number}]", TokenType.UNUSED)) for number in range(count)]
    return [text for text, _ in rows], [int(kind) for _, kind in rows]


def _sentencepiece(
    tokenizer: Any, description: Mapping[str, Any], tokens: list[str]
) -> tuple[Metadata, TextHabits]:
    """llama.cpp merges the pair whose result has the best score, which is the one with the earliest merge."""
    check_sentencepiece(description)
    merges = description["model"]["merges"]
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
    starts_with_space = tokenizer.tokenize("a")[0].startswith("\u2581")
    special = next((each["content"] for each in description["added_tokens"]), None)
    omits_space = (
        starts_with_space
        and special
        and not tokenizer.tokenize(f"{special}a")[1].startswith("\u2581")
    )
    scores = [-float(ranks.get(token, len(merges))) for token in tokens]
    keys = {
        "model": "llama",
        "pre": "default",
        "scores": scores,
        "add_space_prefix": starts_with_space,
    }
    return keys, TextHabits(omits_space_after_special=bool(omits_space))


def _special_tokens(tokenizer: Any, model: Model, warn: Warn) -> tuple[Metadata, list[str]]:
    """With the stop tokens that have no key. The flags say what the tokenizer is seen to do, whatever it claims."""
    bare, whole = tokenizer("a", add_special_tokens=False).input_ids, tokenizer("a").input_ids
    before, after = whole[: whole.index(bare[0])], whole[whole.index(bare[0]) + len(bare) :]
    if len(before) > 1 or len(after) > 1:
        lacking("puts several tokens before or after a text")
    generation = read_json(file) if (file := model.companions.get("generation_config.json")) else {}
    config = model.live_config().get_text_config()

    def ids(*candidates: Any) -> list[int]:
        flat = (
            each for value in candidates for each in (value if isinstance(value, list) else [value])
        )
        return list(
            dict.fromkeys(each for each in flat if type(each) is int and 0 <= each < model.vocab)
        )

    after = (
        after if "modules.json" in model.companions else []
    )  # llama.cpp does not generate after an end token
    stops = ids(
        after,
        tokenizer.eos_token_id,
        generation.get("eos_token_id", getattr(config, "eos_token_id", None)),
    )
    stops[1:] = sorted(
        stops[1:], key=lambda stop: len(stops) > 3 and tokenizer.decode(stop) in _KNOWN_STOPS
    )
    if not stops:
        warn(
            "The model names no token that ends a text, so llama.cpp will guess one. Set its eos_token_id."
        )
    left = [stop for stop in stops[len(STOPS) :] if tokenizer.decode(stop) not in _KNOWN_STOPS]
    named = {
        "bos": ids(before, tokenizer.bos_token_id, getattr(config, "bos_token_id", None)),
        "unknown": ids(tokenizer.unk_token_id),
        "padding": ids(tokenizer.pad_token_id),
        **{name: [stop] for name, stop in zip(STOPS, stops, strict=False)},
    }
    flags: Metadata = {"add_bos_token": bool(before), "add_eos_token": bool(after)}
    flags |= {"eos_token_ids": stops} if len(stops) > 1 else {}  # where Ollama looks for them
    if suppressed := ids(generation.get("suppress_tokens")):  # which llama.cpp then never samples
        flags["suppress_tokens"] = suppressed
    keys = {f"{name}_token_id": found[0] for name, found in named.items() if found}
    return keys | flags, tokenizer.convert_ids_to_tokens(left)


def _chat_templates(templates: str | Mapping[str, str] | None) -> Metadata:
    by_name = (
        {"default": templates}
        if isinstance(templates, str)
        else dict(sorted((templates or {}).items()))
    )
    keys: Metadata = {
        f"tokenizer.chat_template.{name}".removesuffix(".default"): each
        for name, each in by_name.items()
    }
    others = [name for name in by_name if name != "default"]
    return keys | ({"tokenizer.chat_templates": others} if others else {})


def special_ids(metadata: Metadata) -> dict[str, Any]:
    """For the config of a model that is read from a file."""
    stops = [
        metadata[key] for name in STOPS if (key := f"tokenizer.ggml.{name}_token_id") in metadata
    ]
    stops = list(dict.fromkeys([*stops, *metadata.get("tokenizer.ggml.eos_token_ids", ())]))
    first = metadata.get("tokenizer.ggml.bos_token_id")
    return {"bos_token_id": first, "eos_token_id": stops[0] if len(stops) == 1 else stops or None}
