"""A model's tokenizer, from its files."""

from __future__ import annotations

import base64
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pipeline.files import read_json
from stages.models.family import Family

# The pre-tokenizer patterns of Kimi and of Mistral's Tekken, which split text before BPE merges.
_BEFORE_WORD = r"[^\r\n\p{L}\p{N}]?"
_KIMI_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_KIMI_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
KIMI_CUT = "|".join([
    r"[\p{Han}]+",
    f"{_BEFORE_WORD}{_KIMI_UPPER}*{_KIMI_LOWER}+{_CONTRACTION}",
    f"{_BEFORE_WORD}{_KIMI_UPPER}+{_KIMI_LOWER}*{_CONTRACTION}",
    r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
])  # fmt: skip
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
TEKKEN_CUT = "|".join([
    f"{_BEFORE_WORD}{_UPPER}*{_LOWER}+",
    f"{_BEFORE_WORD}{_UPPER}+{_LOWER}*",
    r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
])  # fmt: skip
_TEKKEN_TOKENS = ("[INST]", "<SPECIAL_999>")


def load_tokenizer(
    files: Mapping[str, Path], config: Any, trust_remote_code: bool, family: Family
) -> Any:
    """Loads a tokenizer with its chat template.

    The files may come from two folders, as an adapter brings some of its own.
    """
    from transformers import AutoTokenizer

    any_file = next(iter(files.values()))
    folder = files.get("tokenizer_config.json", any_file).parent
    tokenizer = family.tokenizer(files)
    if tokenizer is None:
        tokenizer = AutoTokenizer.from_pretrained(
            folder, config=config, trust_remote_code=trust_remote_code, mistral_format=False
        )
    if hasattr(tokenizer, "backend_tokenizer"):
        mend_tekken(tokenizer.backend_tokenizer, files)
    template = files.get("chat_template.jinja")
    if template and (template.parent != folder or not tokenizer.chat_template):
        tokenizer.chat_template = template.read_text("utf-8")
    elif "chat_template.json" in files and not tokenizer.chat_template:  # a processor's
        tokenizer.chat_template = read_json(files["chat_template.json"])["chat_template"]
    # transformers makes an empty tokenizer from nothing.
    if not tokenizer("a", add_special_tokens=False).input_ids:
        raise ValueError("it has no vocabulary")
    return tokenizer


def mend_tekken(backend: Any, files: Mapping[str, Path]) -> None:
    """Gives a Tekken tokenizer the pattern that its model was trained with.

    Some of Mistral's models were published with the wrong pre-tokenizer pattern in tokenizer.json.
    Their tekken.json has the true one. Without that file, Tekken is known by its reserved tokens.
    """
    from tokenizers import Regex, pre_tokenizers

    if "tekken.json" in files:
        pattern = read_json(files["tekken.json"])["config"]["pattern"]
    elif _has_tekken_tokens(backend) and _joins_digits(backend):
        pattern = TEKKEN_CUT
    else:
        return
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(Regex(pattern), "isolated"), as_bytes]
    )


def _has_tekken_tokens(backend: Any) -> bool:
    return all(backend.token_to_id(token) is not None for token in _TEKKEN_TOKENS)


def _joins_digits(backend: Any) -> bool:
    """Whether the pre-tokenizer has the wrong pattern, which is Llama 3's.

    That cuts 1234 into 123 and 4, where Tekken's takes each digit alone.
    """
    return bool(backend.pre_tokenizer) and len(backend.pre_tokenizer.pre_tokenize_str("1234")) == 2


def kimi_tokenizer(files: Mapping[str, Path]) -> Any:
    """Builds Kimi's tokenizer.

    Its tiktoken.model has only each token's rank, from which the BPE merges are derived. Its
    pre-tokenizer pattern is in its own code, which is not run, so `KIMI_CUT` restates it.
    """
    from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    ranks = _tiktoken_ranks(files["tiktoken.model"])
    merges = _merges(ranks)
    settings = read_json(files["tokenizer_config.json"])
    added_tokens = settings.get("added_tokens_decoder", {})
    added = {int(number): token for number, token in added_tokens.items()}
    added_ranks = {token["content"]: number for number, token in added.items()}
    tokenizer = Tokenizer(models.BPE(ranks | added_ranks, merges))
    cut = pre_tokenizers.Split(Regex(KIMI_CUT), "isolated")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([cut, as_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_tokens([AddedToken(**token) for token in added.values()])
    kept_keys = ("bos_token", "eos_token", "unk_token", "pad_token", "chat_template")
    kept = {key: settings.get(key) for key in kept_keys}
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, **kept)


def _tiktoken_ranks(file: Path) -> dict[str, int]:
    """Reads each token's rank. A line of the file has a token's bytes in base64, and its rank."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    words = file.read_bytes().split()
    letters = bytes_to_unicode()

    def spelled(encoded: bytes) -> str:
        return "".join(letters[byte] for byte in base64.b64decode(encoded))

    tokens = map(spelled, words[::2])
    ranks = map(int, words[1::2])
    return dict(zip(tokens, ranks, strict=True))


def _merges(ranks: Mapping[str, int]) -> list[tuple[str, str]]:
    """Each pair of tokens that makes another one, in the order of that one's rank."""
    merges = []
    for token in sorted(ranks, key=lambda token: ranks[token]):
        for cut in range(1, len(token)):
            if token[:cut] in ranks and token[cut:] in ranks:
                merges.append((token[:cut], token[cut:]))
    return merges
