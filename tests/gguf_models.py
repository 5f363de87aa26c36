"""A small model of each family and kind of RoPE that GGUF holds, and small tokenizers of each kind."""

import json
from pathlib import Path

import torch
from support import build_model
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

from stages.data.shipped import some_prose
from stages.engines.llama_cpp_programs import AWKWARD_TEXT

_SMALL = {
    "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 2, "max_position_embeddings": 512, "pad_token_id": None,
}  # fmt: skip
_ORIGINAL = {"rope_theta": 1000.0, "factor": 8.0, "original_max_position_embeddings": 64}
_LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **_ORIGINAL}
_FACTORS = [1.0, 1.5, 2.0, 2.5, 3.0, 4.0]
_LONG = {"rope_type": "longrope", "short_factor": _FACTORS, "long_factor": _FACTORS, "partial_rotary_factor": 0.75}
_GEMMA = {
    "head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 16, "num_hidden_layers": 6,
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
    },
}  # fmt: skip
MODELS = {
    "llama3": ("llama", {"rope_parameters": _LLAMA3}),
    "mistral": ("mistral", {"head_dim": 32}),
    "mixtral": ("mixtral", {}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {"rope_parameters": {"rope_type": "yarn", **_ORIGINAL}}),
    "qwen3_moe": (
        "qwen3_moe",
        {"num_local_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": True},
    ),
    "granite": ("granite", {}),
    "granitemoe": ("granitemoe", {}),
    "gemma3": ("gemma3_text", _GEMMA),
    "phi3": ("phi3", {"rope_parameters": _LONG | {"rope_theta": 1e3}, "original_max_position_embeddings": 128}),
    "gpt2": ("gpt2", {"n_embd": 64, "n_inner": None}),
}


def gguf_model(name, folder="model", **changes):
    family, own = MODELS[name]
    return build_model(Path(folder), family, torch.float32, **({} if family == "gpt2" else _SMALL) | own | changes)


_LETTERS = r"[^\r\n\p{L}\p{N}]?"
_END = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LLAMA3_CUT = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|" + _LETTERS + r"\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _END
CUTS = {"llama-bpe": _LLAMA3_CUT, "dbrx": _LLAMA3_CUT, "qwen2": _LLAMA3_CUT.replace("{1,3}", ""), "words": r"\w+"}
TOKENIZERS = ("gpt-2", "smollm", "llama-bpe", "dbrx", "qwen2", "sentencepiece", "gemma")
TOKENIZER_VOCAB = 700


def write_tokenizer(folder, kind):
    """Trained on the text that it is tested on, so that a wrong cut meets a merge."""
    specials, is_piece = ["<unk>", "<s>", "</s>", "<|end|>"], kind in ("sentencepiece", "gemma")
    tokenizer = Tokenizer(models.BPE())
    if is_piece:
        marks = [normalizers.Prepend("\u2581")] * (kind != "gemma") + [normalizers.Replace(" ", "\u2581")]
        tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.Sequence(marks), pre_tokenizers.Metaspace()
        specials += [f"<0x{byte:02X}>" for byte in range(256)]
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = [] if is_piece else pre_tokenizers.ByteLevel.alphabet()
    options = {"special_tokens": specials, "initial_alphabet": alphabet, "max_token_length": 4, "show_progress": False}
    trainer = trainers.BpeTrainer(vocab_size=TOKENIZER_VOCAB - 8, **options)
    tokenizer.train_from_iterator([some_prose(), *[AWKWARD_TEXT[: 90 if is_piece else None]] * 5], trainer)
    if is_piece:
        tokenizer.pre_tokenizer = None
    else:
        first = [pre_tokenizers.Split(Regex(CUTS[kind]), "isolated")] if kind in CUTS else []
        first += [pre_tokenizers.Digits(individual_digits=True)] * (kind == "smollm")
        last = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=kind not in CUTS)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*first, last])
    if is_piece or kind == "llama-bpe":
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in ["<think>", *["\u2581zq\u2581"] * is_piece]])
    description = json.loads(tokenizer.to_str())
    description["added_tokens"] = [each for each in description["added_tokens"] if "0x" not in each["content"]]
    description["model"] |= {"byte_fallback": is_piece, "unk_token": "<unk>", "ignore_merges": kind == "llama-bpe"}
    (folder / "tokenizer.json").write_text(json.dumps(description))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": "{{ messages }}"}))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, 3]}))
    return folder
