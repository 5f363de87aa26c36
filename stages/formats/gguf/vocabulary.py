"""A tokenizer as GGUF's keys: its tokens, its merges, its starts and stops, and its templates."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial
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
_SPACE = "\u2581"  # as SentencePiece spells it
# A merge that never applies, for a tokenizer without any: llama.cpp wants at least one, and
# byte-level text never holds this character.
_NO_MERGE = "\u2603 \u2603"
STOPS = ("eos", "eot", "eom")  # end of sequence, turn and message. A file has a key for each id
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
# A vocabulary must have all of these to be given Phi-3's name, which `is_phi` explains.
_PHI_TOKENS = {"<unk>", "<s>", "</s>", "<|endoftext|>", "<|end|>"}


@dataclass(frozen=True)
class Vocabulary:
    keys: Metadata
    habits: TextHabits
    # Its special tokens strip the spaces beside them (lstrip, rstrip), and it has Phi-3's tokens.
    # llama.cpp strips those spaces if the model is named Phi-3.
    is_phi: bool
    warnings: list[str]


# The last vocabulary, by what it was made from. A sweep or a budget plans one file many times.
_LATEST: dict[str, Vocabulary] = {}


def trained_tokenizer(model: Model) -> Any:
    """The model's tokenizer, made to tokenize as its tokenizer.json or tokenizer.model says.

    Some classes of transformers replace the file's normalizer, pre-tokenizer or `ignore_merges`
    with their own. `lacking` raises, here and below: it refuses what llama.cpp cannot do.
    """
    from tokenizers import Tokenizer

    tokenizer = model.tokenizer()
    if not hasattr(tokenizer, "backend_tokenizer"):
        lacking("runs code of its own")
    backend = tokenizer.backend_tokenizer
    json_file = model.companions.get("tokenizer.json")
    sentencepiece_file = model.companions.get("tokenizer.model")
    if json_file:
        saved = Tokenizer.from_file(str(json_file))
        backend.normalizer = saved.normalizer
        backend.pre_tokenizer = saved.pre_tokenizer
        if hasattr(saved.model, "ignore_merges"):
            backend.model.ignore_merges = saved.model.ignore_merges
        mend_tekken(backend, model.companions)
    elif sentencepiece_file and backend.model.byte_fallback:
        _as_sentencepiece(backend, sentencepiece_file)
    return tokenizer


def _as_sentencepiece(backend: Any, file: Path) -> None:
    """Makes a tokenizer cut text as sentencepiece does with this file.

    That merges by score, where transformers' conversion merges by id. It also has no
    pre-tokenizer.
    """
    from tokenizers import models, normalizers
    from transformers.convert_slow_tokenizer import import_protobuf

    proto = import_protobuf().ModelProto()
    proto.ParseFromString(file.read_bytes())
    trainer = proto.trainer_spec
    if trainer.model_type != trainer.BPE or proto.normalizer_spec.precompiled_charsmap:
        lacking("is a SentencePiece that normalizes text, or has no merges")
    scores = {piece.piece: piece.score for piece in proto.pieces if piece.type == piece.NORMAL}
    backend.model = models.BPE(
        backend.get_vocab(),
        _merges_by_score(scores),
        unk_token=trainer.unk_piece,
        byte_fallback=True,
        fuse_unk=True,
    )
    steps = []
    if proto.normalizer_spec.add_dummy_prefix:
        steps.append(normalizers.Prepend(_SPACE))
    backend.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", _SPACE)])
    backend.pre_tokenizer = None


def _merges_by_score(scores: Mapping[str, float]) -> list[tuple[str, str]]:
    """Every way to join two tokens into a third, starting with the results that score best."""
    merges = []
    for token in sorted(scores, key=lambda token: -scores[token]):
        for cut in range(1, len(token)):
            left = token[:cut]
            right = token[cut:]
            if left in scores and right in scores:
                merges.append((left, right))
    return merges


def vocabulary(model: Model) -> Vocabulary:
    files = [(name, stamp(path)) for name, path in model.companions.items()]
    key = digest_of(model.folder, files, model.config, model.vocab, model.trust_remote_code)
    if key not in _LATEST:
        _LATEST.clear()
        _LATEST[key] = _vocabulary(model)
    return _LATEST[key]


def _vocabulary(model: Model) -> Vocabulary:
    tokenizer = trained_tokenizer(model)
    warnings: list[str] = []
    layout, _ = family_of(model)
    description = json.loads(tokenizer.backend_tokenizer.to_str())  # as in tokenizer.json
    merging = description["model"]
    marks_words = merging.get("continuing_subword_prefix") or merging.get("end_of_word_suffix")
    if merging["type"] != "BPE" or marks_words:
        lacking(f"is a {merging['type']} that is neither byte-level nor SentencePiece's BPE")

    tokens, types = _tokens(description, model.vocab, layout.shown_tokens, warnings.append)
    merges = [" ".join(pair) for pair in merging["merges"]] or [_NO_MERGE]
    if merging.get("byte_fallback"):
        keys, habits = _sentencepiece(tokenizer, description, tokens)
        # llama.cpp may have a tokenizer for this very family, under its name. That splits text at
        # line breaks, so it is right only if no token joins one with other characters.
        if layout.tokenizer_model and not any(map(_SPANS_LINES.search, tokens)):
            keys |= {"model": layout.tokenizer_model, "merges": merges}
    else:
        name, habits = byte_level_name(description)
        keys = {"model": "gpt2", "pre": name, "merges": merges}
    special_keys, further_stops = _special_tokens(tokenizer, model, warnings.append)
    keys |= {"tokens": tokens, "token_type": types} | special_keys
    if keys["model"] in ALWAYS_STARTED:  # llama.cpp adds BOS to these, whatever the file says
        keys["add_bos_token"] = True

    added_tokens = description["added_tokens"]
    space_eating = [
        added["content"] for added in added_tokens if added["lstrip"] or added["rstrip"]
    ]
    is_phi = bool(space_eating) and _PHI_TOKENS.issubset(tokens)
    habits = replace(
        habits,
        further_stops=listed(further_stops),
        space_eating_tokens="" if is_phi else listed(space_eating, "and", limit=3),
    )
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    metadata |= _chat_templates(tokenizer.chat_template)
    return Vocabulary(metadata, habits, is_phi, warnings)


def _tokens(
    description: Mapping[str, Any], count: int, shown: Collection[str], warn: Warn
) -> tuple[list[str], list[int]]:
    """The text and the type of a token for each of the embedding's `count` rows."""
    from gguf import TokenType

    merging = description["model"]
    is_sentencepiece = bool(merging.get("byte_fallback"))
    by_id = {number: (text, TokenType.NORMAL) for text, number in merging["vocab"].items()}
    for added in description["added_tokens"]:
        by_id[added["id"]] = _added_token(added, shown, is_sentencepiece)
    if is_sentencepiece:
        kinds = {f"<0x{byte:02X}>": TokenType.BYTE for byte in range(256)}
        kinds[merging["unk_token"]] = TokenType.UNKNOWN
        by_id = {number: (text, kinds.get(text, kind)) for number, (text, kind) in by_id.items()}
    beyond = [text for number, (text, _) in sorted(by_id.items()) if number >= count]
    if beyond:
        warn(
            f"The model has no embedding for {listed(beyond, 'and', limit=3)}, "
            "so the file leaves that out."
        )
    rows = [by_id.get(number, (f"[PAD{number}]", TokenType.UNUSED)) for number in range(count)]
    return [text for text, _ in rows], [int(kind) for _, kind in rows]


def _added_token(
    added: Mapping[str, Any], shown: Collection[str], is_sentencepiece: bool
) -> tuple[str, Any]:
    """The text and the type of an added token.

    `shown` are the special tokens that a server must print, so they do not become control tokens.
    """
    from gguf import TokenType

    text = added["content"]
    is_special = added["special"] or re.fullmatch(r"<\|.*\|>", text)
    if is_special and text not in shown:
        return text, TokenType.CONTROL
    if is_sentencepiece and _SPACE in text:
        if not added["normalized"]:  # plain text reaches it by merges alone, as runs of spaces do
            return text, TokenType.NORMAL
        # llama.cpp matches and prints user-defined tokens as they are, so with real spaces.
        text = text.replace(_SPACE, " ")
    return text, TokenType.USER_DEFINED


def _sentencepiece(
    tokenizer: Any, description: Mapping[str, Any], tokens: list[str]
) -> tuple[Metadata, TextHabits]:
    """The keys and habits of a SentencePiece tokenizer.

    llama.cpp merges the pair whose result has the best score, so the earliest merge gets the best.
    """
    check_sentencepiece(description)
    merges = description["model"]["merges"]
    first_merge: dict[str, int] = {}  # by the token that it makes
    for rank, pair in enumerate(merges):
        first_merge.setdefault("".join(pair), rank)
    scores = [-float(first_merge.get(token, len(merges))) for token in tokens]

    starts_with_space = tokenizer.tokenize("a")[0].startswith(_SPACE)
    added_tokens = description["added_tokens"]
    special = added_tokens[0]["content"] if added_tokens else None
    omits_space = False
    if starts_with_space and special:
        after_special = tokenizer.tokenize(f"{special}a")[1]
        omits_space = not after_special.startswith(_SPACE)
    keys = {
        "model": "llama",
        "pre": "default",
        "scores": scores,
        "add_space_prefix": starts_with_space,
    }
    return keys, TextHabits(omits_space_after_special=omits_space)


def _special_tokens(tokenizer: Any, model: Model, warn: Warn) -> tuple[Metadata, list[str]]:
    """The keys for the special tokens, and the stop tokens for which no key is left.

    add_bos_token and add_eos_token say what the tokenizer is seen to do, whatever it claims.
    """
    before, after = _ids_around_text(tokenizer)
    if "modules.json" not in model.companions:  # it is no embedding model
        after = []  # llama.cpp does not generate after an end token
    file = model.companions.get("generation_config.json")
    generation = read_json(file) if file else {}
    config = model.live_config().get_text_config()
    ids = partial(_valid_ids, model.vocab)

    declared_stops = generation.get("eos_token_id", getattr(config, "eos_token_id", None))
    stops = ids(after, tokenizer.eos_token_id, declared_stops)
    if not stops:
        warn(
            "The model names no token that ends a text, so llama.cpp will guess one. "
            "Set its eos_token_id."
        )

    def is_known(stop: int) -> bool:
        return tokenizer.decode(stop) in _KNOWN_STOPS

    if len(stops) > len(STOPS):  # the keys go first to those that llama.cpp would not know
        stops[1:] = sorted(stops[1:], key=is_known)
    without_key = [stop for stop in stops[len(STOPS) :] if not is_known(stop)]

    candidates = {
        "bos": ids(before, tokenizer.bos_token_id, getattr(config, "bos_token_id", None)),
        "unknown": ids(tokenizer.unk_token_id),
        "padding": ids(tokenizer.pad_token_id),
    }
    keys: Metadata = {}
    for name, numbers in candidates.items():
        if numbers:
            keys[f"{name}_token_id"] = numbers[0]
    for name, stop in zip(STOPS, stops, strict=False):
        keys[f"{name}_token_id"] = stop
    keys["add_bos_token"] = bool(before)
    keys["add_eos_token"] = bool(after)
    if len(stops) > 1:
        keys["eos_token_ids"] = stops  # where Ollama looks for them
    if suppressed := ids(generation.get("suppress_tokens")):
        keys["suppress_tokens"] = suppressed  # which llama.cpp then never samples
    return keys, tokenizer.convert_ids_to_tokens(without_key)


def _ids_around_text(tokenizer: Any) -> tuple[list[int], list[int]]:
    """The ids that a tokenizer puts before a text and after it. A file can say one of each."""
    bare = tokenizer("a", add_special_tokens=False).input_ids
    whole = tokenizer("a").input_ids
    start = whole.index(bare[0])
    before = whole[:start]
    after = whole[start + len(bare) :]
    if len(before) > 1 or len(after) > 1:
        lacking("puts several tokens before or after a text")
    return before, after


def _valid_ids(vocab: int, *candidates: Any) -> list[int]:
    """The distinct token ids among the candidates, each of which is an id, a list or None."""
    flat = []
    for candidate in candidates:
        flat += candidate if isinstance(candidate, list) else [candidate]
    valid = [number for number in flat if type(number) is int and 0 <= number < vocab]
    return list(dict.fromkeys(valid))


def _chat_templates(templates: str | Mapping[str, str] | None) -> Metadata:
    """The keys for a tokenizer's one chat template, or for its several named ones."""
    if isinstance(templates, str):
        return {"tokenizer.chat_template": templates}
    keys: Metadata = {}
    other_names = []
    for name, template in sorted((templates or {}).items()):
        keys[f"tokenizer.chat_template.{name}".removesuffix(".default")] = template
        if name != "default":
            other_names.append(name)
    if other_names:
        keys["tokenizer.chat_templates"] = other_names
    return keys


def special_ids(metadata: Metadata) -> dict[str, Any]:
    """The ids that start and end a text, for the config of a model that is read from a file."""
    stop_keys = [f"tokenizer.ggml.{name}_token_id" for name in STOPS]
    stops = [metadata[key] for key in stop_keys if key in metadata]
    stops += metadata.get("tokenizer.ggml.eos_token_ids", ())
    stops = list(dict.fromkeys(stops))
    ids = {"bos_token_id": metadata.get("tokenizer.ggml.bos_token_id"), "eos_token_id": None}
    if len(stops) == 1:
        ids["eos_token_id"] = stops[0]
    elif stops:
        ids["eos_token_id"] = stops
    return ids
