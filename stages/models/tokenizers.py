"""A model's tokenizer, from its files."""

from __future__ import annotations

import base64
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pipeline.files import read_json
from stages.models.family import Family

_WORD = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]%s[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]%s"
KIMI_CUT = "|".join([
    r"[\p{Han}]+",
    *(_WORD % counts + "(?i:'s|'t|'re|'ve|'m|'ll|'d)?" for counts in (("*", "+"), ("+", "*"))),
    r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
])  # fmt: skip
_CASED_WORD = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]%s[\p{Ll}\p{Lm}\p{Lo}\p{M}]%s"
TEKKEN_CUT = "|".join([
    *(_CASED_WORD % counts for counts in (("*", "+"), ("+", "*"))),
    r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
])  # fmt: skip
_TEKKEN_TOKENS = ("[INST]", "<SPECIAL_999>")


def load_tokenizer(
    files: Mapping[str, Path], config: Any, trust_remote_code: bool, family: Family
) -> Any:
    """The files may come from two folders, as an adapter brings some of its own."""
    from transformers import AutoTokenizer

    folder = files.get("tokenizer_config.json", next(iter(files.values()))).parent
    if (tokenizer := family.tokenizer(files)) is None:
        options = {
            "config": config,
            "trust_remote_code": trust_remote_code,
            "mistral_format": False,
        }
        tokenizer = AutoTokenizer.from_pretrained(folder, **options)
    if hasattr(tokenizer, "backend_tokenizer"):
        mend_tekken(tokenizer.backend_tokenizer, files)
    if (template := files.get("chat_template.jinja")) and (
        template.parent != folder or not tokenizer.chat_template
    ):
        tokenizer.chat_template = template.read_text("utf-8")
    elif "chat_template.json" in files and not tokenizer.chat_template:  # a processor's
        tokenizer.chat_template = read_json(files["chat_template.json"])["chat_template"]
    if not tokenizer(
        "a", add_special_tokens=False
    ).input_ids:  # transformers makes an empty one from nothing
        raise ValueError("it has no vocabulary")
    return tokenizer


def mend_tekken(backend: Any, files: Mapping[str, Path]) -> None:
    """Some of Mistral's models were published with a tokenizer.json that cuts text otherwise than they were trained on.

    Their tekken.json has the true pattern. Without that file, Tekken is known by its reserved tokens.
    """
    from tokenizers import Regex, pre_tokenizers

    if "tekken.json" in files:
        pattern = read_json(files["tekken.json"])["config"]["pattern"]
    elif all(backend.token_to_id(token) is not None for token in _TEKKEN_TOKENS) and _joins_digits(
        backend
    ):
        pattern = TEKKEN_CUT
    else:
        return
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(Regex(pattern), "isolated"), as_bytes]
    )


def _joins_digits(backend: Any) -> bool:
    """As the wrong pattern does, which is Llama 3's."""
    return bool(backend.pre_tokenizer) and len(backend.pre_tokenizer.pre_tokenize_str("1234")) == 2


def kimi_tokenizer(files: Mapping[str, Path]) -> Any:
    """Its files have only each token's rank. How it cuts text is in its own code, which is not run."""
    from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    lines, letters = files["tiktoken.model"].read_bytes().split(), bytes_to_unicode()
    tokens = ("".join(letters[byte] for byte in base64.b64decode(line)) for line in lines[::2])
    ranks = dict(zip(tokens, map(int, lines[1::2]), strict=True))
    cuts = (
        (token[:at], token[at:])
        for token in sorted(ranks, key=ranks.__getitem__)
        for at in range(1, len(token))
    )
    merges = [pair for pair in cuts if pair[0] in ranks and pair[1] in ranks]
    own = read_json(files["tokenizer_config.json"])
    added = {int(number): each for number, each in own.get("added_tokens_decoder", {}).items()}
    tokenizer = Tokenizer(
        models.BPE(ranks | {each["content"]: number for number, each in added.items()}, merges)
    )
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(KIMI_CUT), "isolated"),
            pre_tokenizers.ByteLevel(False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_tokens([AddedToken(**each) for each in added.values()])
    kept = {
        key: own.get(key)
        for key in ("bos_token", "eos_token", "unk_token", "pad_token", "chat_template")
    }
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, **kept)
