"""A small model of each family and kind of RoPE that GGUF holds, and small tokenizers."""

import copy
import io
import json
import re
import zlib
from base64 import b64encode
from itertools import pairwise
from pathlib import Path

import gguf
import regex
import sentencepiece
import torch
import transformers
from safetensors.torch import save_file
from support import FAMILIES, VOCAB, build_model, edit_json, pretrained, read_json, tensors_of
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)
from transformers.convert_slow_tokenizer import bytes_to_unicode, import_protobuf

from stages.data.shipped import some_prose
from stages.engines.llama_cpp_programs import AWKWARD_TEXT
from stages.families.demo import write_byte_tokenizer
from stages.models.tokenizers import KIMI_CUT

_SMALL = {
    "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 2, "max_position_embeddings": 512, "pad_token_id": None,
}  # fmt: skip
_ORIGINAL = {"rope_theta": 1000.0, "factor": 8.0, "original_max_position_embeddings": 64}
_LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **_ORIGINAL}
_FACTORS = [1.0, 1.5, 2.0, 2.5, 3.0, 4.0]
_LONG = {
    "rope_type": "longrope",
    "short_factor": _FACTORS,
    "long_factor": _FACTORS,
    "partial_rotary_factor": 0.75,
}
_GEMMA = {
    "head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 16, "num_hidden_layers": 6,
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
    },
}  # fmt: skip
_YARN, _MSCALE = {"rope_type": "yarn", **_ORIGINAL}, {"mscale": 1.0, "mscale_all_dim": 1.0}
KIMI_ROPE = (
    _YARN | _MSCALE | {"beta_fast": 1.0, "original_max_position_embeddings": 128, "factor": 4.0}
)
UNTRUNCATED_ROPE = _YARN | {"truncate": False}
LONG_ROPE = _LONG | {"rope_theta": 1e3, "long_factor": [4 * factor for factor in _FACTORS]}
_CAPS = {"final_logit_softcapping": 3.0, "attn_logit_softcapping": 2.0}
_OLMO = {
    "num_hidden_layers": 4, "sliding_window": 16,
    "rope_parameters": {
        "full_attention": _YARN,
        "sliding_attention": {"rope_type": "default", "rope_theta": 1000.0},
    },
}  # fmt: skip
_GEMMA4 = {
    "num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 16,
    "head_dim": 16, "global_head_dim": 32, "hidden_size_per_layer_input": 32,
    "vocab_size_per_layer_input": VOCAB,
}  # fmt: skip
_GEMMA4_EXPERTS = {
    "enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32,
    "attention_k_eq_v": True, "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 3.0,
}  # fmt: skip
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
_QWEN_EXPERTS = _EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 64}
_DELTA = {
    "layer_types": ["linear_attention", "full_attention"], "head_dim": 32,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16, "linear_num_key_heads": 2, "linear_num_value_heads": 4,
}  # fmt: skip
_ROUTED = _EXPERTS | {
    "n_routed_experts": 8, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1,
    "routed_scaling_factor": 2.5,
}  # fmt: skip
_LATENT = _ROUTED | {
    "num_key_value_heads": 4, "q_lora_rank": 32, "kv_lora_rank": 64, "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 32,
    "v_head_dim": 24,
}  # fmt: skip
_OSS = {
    "head_dim": 32,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "sliding_window": 16,
    "rope_parameters": _YARN,
}
_MINIMAX = {
    "head_dim": 32, "num_local_experts": 4, "num_experts_per_tok": 2,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1000.0, "partial_rotary_factor": 0.5},
}  # fmt: skip
_UNIFIED = {key: value for key, value in _GEMMA4.items() if "per_layer" not in key} | {
    "attention_k_eq_v": True
}
_LFM_EXPERTS = _EXPERTS | {
    "layer_types": ["conv", "full_attention"],
    "num_experts": 4,
    "num_dense_layers": 1,
}
_MAMBA = {
    "layer_types": ["linear_attention", "full_attention"], "mamba_n_heads": 4, "mamba_d_head": 32,
    "mamba_d_state": 16,
    "mamba_chunk_size": 16, "shared_intermediate_size": 64, "embedding_multiplier": 3.0,
    "logits_scaling": 2.0,
    "residual_multiplier": 0.5, "attention_multiplier": 0.2,
}  # fmt: skip
_NEMOTRON = {
    "num_hidden_layers": 3, "head_dim": 32, "mamba_num_heads": 4, "mamba_head_dim": 32,
    "n_groups": 2,
    "ssm_state_size": 16, "chunk_size": 16,
}  # fmt: skip
_NEMOTRON_EXPERTS = _EXPERTS | {
    "layers_block_type": ["linear_attention", "moe", "full_attention"],
    "moe_shared_expert_intermediate_size": 64,
    "routed_scaling_factor": 2.5,
}  # fmt: skip
MODELS = {
    "llama3": ("llama", {"rope_parameters": _LLAMA3}),
    "mistral": ("mistral", {"head_dim": 32}),
    "mixtral": ("mixtral", {}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {"rope_parameters": {"rope_type": "yarn", **_ORIGINAL}}),
    "qwen3_moe": (
        "qwen3_moe",
        {
            "num_local_experts": 4,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 32,
            "norm_topk_prob": True,
        },
    ),
    "granite": ("granite", {}),
    "granitemoe": ("granitemoe", {}),
    "gemma3": ("gemma3_text", _GEMMA),
    "phi3": (
        "phi3",
        {"rope_parameters": _LONG | {"rope_theta": 1e3}, "original_max_position_embeddings": 128},
    ),
    "gpt2": ("gpt2", {"n_embd": 64, "n_inner": None}),
    "ministral3": (
        "ministral3",
        {"head_dim": 32, "rope_parameters": _YARN | _MSCALE | {"llama_4_scaling_beta": 0.5}},
    ),
    "smollm3": ("smollm3", {"num_hidden_layers": 4}),
    "smollm3, untied": (
        "smollm3",
        {"num_hidden_layers": 4, "tie_word_embeddings": False, "num_key_value_heads": 4},
    ),
    "olmo2": ("olmo2", {}),
    "olmo3": ("olmo3", _OLMO),
    "olmo3, tied": ("olmo3", _OLMO | {"tie_word_embeddings": True, "num_key_value_heads": 4}),
    "gemma2": (
        "gemma2",
        {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 16, **_CAPS},
    ),
    "gemma4": ("gemma4_text", _GEMMA4 | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}),
    "gemma4, experts": ("gemma4_text", _GEMMA4 | _GEMMA4_EXPERTS),
    "qwen2_moe": ("qwen2_moe", _QWEN_EXPERTS),
    "qwen3_next": ("qwen3_next", _DELTA | _QWEN_EXPERTS),
    "qwen3_5": ("qwen3_5_text", _DELTA | {"linear_num_value_heads": 6}),
    "qwen3_5, tied": (
        "qwen3_5_text",
        _DELTA | {"linear_num_value_heads": 2, "tie_word_embeddings": True},
    ),
    "qwen3_5_moe": ("qwen3_5_moe_text", _DELTA | _QWEN_EXPERTS),
    "deepseek_v3": ("deepseek_v3", _LATENT | {"n_group": 2, "rope_parameters": _YARN | _MSCALE}),
    "deepseek_v3, plain q": (
        "deepseek_v3",
        _LATENT | {"q_lora_rank": None, "norm_topk_prob": False},
    ),
    "glm4_moe": (
        "glm4_moe",
        _ROUTED | {"head_dim": 32, "attention_bias": True, "use_qk_norm": True},
    ),
    "glm4_moe, air": ("glm4_moe", _ROUTED | {"head_dim": 32, "routed_scaling_factor": 1.0}),
    "glm4_moe_lite": ("glm4_moe_lite", _LATENT | {"rms_norm_eps": 1e-6}),
    "glm_moe_dsa": (
        "glm_moe_dsa",
        _LATENT | {"index_n_heads": 32, "index_head_dim": 128, "rms_norm_eps": 1e-6},
    ),
    "minimax_m2": ("minimax_m2", _MINIMAX),
    "gemma4_unified": ("gemma4_unified_text", _UNIFIED),
    "gpt_oss": ("gpt_oss", _OSS),
    "lfm2": ("lfm2", {"layer_types": ["conv", "full_attention"], "block_multiple_of": 32}),
    "lfm2_moe": ("lfm2_moe", _LFM_EXPERTS),
    "granite4": (
        "granitemoehybrid",
        _MAMBA | {"num_local_experts": 4, "position_embedding_type": "nope"},
    ),
    "granite4, dense": (
        "granitemoehybrid",
        _MAMBA | {"num_local_experts": 0, "position_embedding_type": "rope"},
    ),
    "nemotron_h": (
        "nemotron_h",
        _NEMOTRON | {"layers_block_type": ["linear_attention", "mlp", "full_attention"]},
    ),
    "nemotron_h, experts": ("nemotron_h", _NEMOTRON | _NEMOTRON_EXPERTS),
    "nemotron_h, latent": ("nemotron_h", _NEMOTRON | _NEMOTRON_EXPERTS | {"moe_latent_size": 32}),
}


def settings_of(name):
    family, own = MODELS[name]
    settings = {
        "vocab_size": VOCAB,
        "bos_token_id": 0,
        "eos_token_id": 0,
        **FAMILIES.get(family, {}),
    }
    return settings | ({} if family == "gpt2" else _SMALL) | own


def gguf_model(name, folder="model", **changes):
    """Each tensor's values follow from its name, so that the stored fingerprints hold for any order
    of them.
    """
    config = transformers.AutoConfig.for_model(
        MODELS[name][0], **copy.deepcopy(settings_of(name) | changes)
    )
    randomized(transformers.AutoModelForCausalLM.from_config(config)).save_pretrained(folder)
    write_byte_tokenizer(Path(folder))
    return Path(folder)


OWN_FAMILY = "model.family={_target_:ernie.Ernie}"  # of docs/families.md


def own_family_model():
    return build_model(Path("model"), "ernie4_5", torch.float32, **_SMALL, head_dim=16)


_TOWER = {"hidden_size": 32, "intermediate_size": 48, "patch_size": 8}
_SIGLIP = _TOWER | {"num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 64}
_QWEN_TOWER = _TOWER | {
    "depth": 3,
    "num_heads": 2,
    "num_position_embeddings": 64,
    "out_hidden_size": 64,
}
_SECTIONS = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [6, 5, 5]}
_QWEN_VL = {"head_dim": 32, "rope_parameters": _SECTIONS}
TOWERS = {  # the language model's settings, the tower's, and those of the whole
    "idefics3": ({"model_type": "llama"}, _SIGLIP, {}),
    "smolvlm": ({"model_type": "llama"}, _SIGLIP | {"intermediate_size": 32}, {}),
    "gemma3": (
        _GEMMA | {"rope_parameters": None},
        _SIGLIP | {"vision_use_head": False},
        {"mm_tokens_per_image": 16},
    ),
    "mistral3": (
        {"head_dim": 32, "sliding_window": None},
        _SIGLIP | {"head_dim": 16, "hidden_act": "silu"},
        {},
    ),
    "qwen3_vl": (_QWEN_VL, _QWEN_TOWER | {"deepstack_visual_indexes": [1]}, {}),
    "qwen3_vl_moe": (
        _QWEN_VL | _EXPERTS | {"num_experts": 4},
        _QWEN_TOWER | {"deepstack_visual_indexes": [0]},
        {},
    ),
    "qwen3_5": (_DELTA, _QWEN_TOWER, {}),
    "qwen3_5_moe": (_DELTA | _QWEN_EXPERTS, _QWEN_TOWER, {}),
}


def vision_model(name, folder=Path("model")):
    text, vision, whole = copy.deepcopy(TOWERS[name])
    text = _SMALL | {"vocab_size": TOKENIZER_VOCAB, "bos_token_id": 1, "eos_token_id": 2} | text
    config = transformers.AutoConfig.for_model(
        name, text_config=text, vision_config=vision, **whole
    )
    (
        model := randomized(transformers.AutoModelForImageTextToText.from_config(config))
    ).save_pretrained(folder)
    processor = {
        "image_mean": [0.4, 0.5, 0.6],
        "image_std": [0.2, 0.3, 0.25],
        "size": {"longest_edge": 64},
    }
    (write_tokenizer(folder, "qwen2") / "preprocessor_config.json").write_text(
        json.dumps(processor)
    )
    return model.eval().requires_grad_(False)


def seeing(folder):
    return transformers.AutoModelForImageTextToText.from_pretrained(
        folder, dtype=torch.float32
    ).requires_grad_(False)


def picture(side):
    return (
        (torch.rand(side // 4, side // 4, 3, generator=torch.Generator().manual_seed(0)) * 255)
        .byte()
        .repeat_interleave(4, 0)
        .repeat_interleave(4, 1)
    )


def seen_by(model, pixels):
    """The embeddings that transformers gives the language model for a picture."""
    kind, table = model.config.model_type, model.get_input_embeddings().weight
    values = (
        (pixels / 255 - torch.tensor([0.4, 0.5, 0.6])) / torch.tensor([0.2, 0.3, 0.25])
    ).permute(2, 0, 1)[None]
    if kind.startswith("qwen"):
        grid = values.shape[-1] // 8
        patches = values.expand(2, -1, -1, -1).reshape(2, 3, grid // 2, 2, 8, grid // 2, 2, 8)
        patches = patches.permute(2, 5, 3, 6, 1, 0, 4, 7).reshape(grid * grid, -1)
        found = model.model.visual(patches, grid_thw=torch.tensor([[1, grid, grid]]))
        return torch.cat([found.pooler_output, *found.get("deepstack_features", ())], 1)
    if kind == "mistral3":
        (found,) = model.model.get_image_features(
            values, image_sizes=torch.tensor([values.shape[2:]])
        ).pooler_output
        rows = found.unflatten(0, (values.shape[-1] // 16, -1))
        ending = table[Tokenizer.from_file("model/tokenizer.json").token_to_id("[IMG_BREAK]")]
        return torch.cat([rows, ending.expand(len(rows), 1, -1)], 1).flatten(0, 1)[:-1]
    return model.model.get_image_features(
        values if kind == "gemma3" else values[None]
    ).pooler_output[0]


def with_drafter(folder):
    """Adds a layer that drafts further tokens, under Qwen3.5's or GLM-4.5's names for it."""
    tensors, is_qwen = (
        tensors_of(folder / "model.safetensors"),
        "qwen" in (folder / "config.json").read_text(),
    )
    layer, norm = "mtp.layers.0." if is_qwen else "model.layers.2.", tensors["model.norm.weight"]
    tensors |= {
        layer + name[15:]: each.clone()
        for name, each in tensors.items()
        if name.startswith("model.layers.1.")
    }
    own = (
        ("fc", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
        if is_qwen
        else ("eh_proj", "enorm", "hnorm")
    )
    for name in own:
        joins = (
            tensors["model.embed_tokens.weight"]
            .repeat(2, 1)[: 2 * len(norm)]
            .reshape(len(norm), -1)
        )
        tensors[f"{'mtp.' if is_qwen else layer}{name}.weight"] = (
            norm if "norm" in name else joins
        ).clone()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def published_gpt_oss(folder=Path("published")):
    """With MXFP4 experts. Also gives transformers' model of their values."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    model = pretrained(gguf_model("gpt_oss", folder))
    tensors, generator = tensors_of(folder / "model.safetensors"), torch.Generator().manual_seed(0)
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(name).shape
        blocks = torch.randint(
            256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8, generator=generator
        )
        scales = torch.randint(119, 122, blocks.shape[:3], dtype=torch.uint8, generator=generator)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        model.get_parameter(name).copy_(convert_moe_packed_tensors(blocks, scales))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    return folder, model


def randomized(model):
    for name, tensor in model.state_dict().items():
        noise = torch.randn(
            tensor.shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode()))
        )
        is_gain = (
            tensor.ndim == 1 and not name.endswith("bias") and tensor.any()
        )  # some norms add one themselves
        spread = (
            0.2
            if tensor.ndim == 1 or re.search(r"(conv|conv1d|fc1_latent_proj)\.weight", name)
            else 0.05
        )
        tensor.copy_((0.4 * noise).exp() if is_gain else spread * noise)
    return model


def fingerprint(file):
    """A digest of the keys and the tensors' shapes, and a sum that any moved value moves."""
    reader = gguf.GGUFReader(file)
    keys = {
        name: field.contents()
        for name, field in reader.fields.items()
        if not name.startswith(_NOT_COMPUTED)
    }
    text = re.sub(
        r"\d+\.\d+(e-\d+)?",
        lambda found: f"{float(found[0]):.5g}",
        json.dumps(keys, sort_keys=True),
    )
    text += str(sorted((tensor.name, tensor.shape.tolist()) for tensor in reader.tensors))
    total = 0.0
    for tensor in reader.tensors:
        values = (
            torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
            .double()
            .flatten()
            .clamp(max=100)
        )
        total += float(
            values
            @ (torch.arange(len(values)).double() ** 1.5 + zlib.crc32(tensor.name.encode())).cos()
        )
    return [f"{zlib.crc32(text.encode()):08x}", round(total, 3)]


_NOT_COMPUTED = ("tokenizer", "general", "GGUF")
FINGERPRINTS = Path(__file__).with_name(
    "gguf_fingerprints.json"
)  # of the float files that llama.cpp has confirmed

_LETTERS = r"[^\r\n\p{L}\p{N}]?"
_END = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LLAMA3_CUT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|"
    + _LETTERS
    + r"\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|"
    + _END
)
_QWEN35_CUT = (
    _LLAMA3_CUT.replace("{1,3}", "")
    .replace(r"\p{L}+", r"[\p{L}\p{M}]+")
    .replace(r"\s\p{L}", r"\s\p{L}\p{M}")
)
_SIGNS = r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~]"""
_DEEPSEEK_CUT = (
    _SIGNS + "[A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+| ?[\\p{P}\\p{S}]+[\r\n]*|" + _END
)
CUTS = {
    "llama-bpe": [_LLAMA3_CUT],
    "dbrx": [_LLAMA3_CUT],
    "qwen2": [_LLAMA3_CUT.replace("{1,3}", "")],
    "qwen35": [_QWEN35_CUT],
    "deepseek-v3": [r"\p{N}{1,3}", "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+", _DEEPSEEK_CUT],
    "words": [r"\w+"],
}
TOKENIZERS = ("gpt-2", "smollm", *list(CUTS)[:-1], "falcon", "sentencepiece", "gemma")
TOKENIZER_VOCAB = 700


def write_tokenizer(folder, kind):
    """Trained on the text that it is tested on, so that a wrong cut meets a merge."""
    specials, is_piece = ["<unk>", "<s>", "</s>", "<|end|>"], kind in ("sentencepiece", "gemma")
    tokenizer = Tokenizer(models.BPE())
    if is_piece:
        marks = [normalizers.Prepend("\u2581")] * (kind != "gemma") + [
            normalizers.Replace(" ", "\u2581")
        ]
        tokenizer.normalizer, tokenizer.pre_tokenizer = (
            normalizers.Sequence(marks),
            pre_tokenizers.Metaspace(),
        )
        specials += [f"<0x{byte:02X}>" for byte in range(256)]
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    if kind == "falcon":  # llama.cpp counts on it that no token joins a digit to anything else
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
            [tokenizer.pre_tokenizer, pre_tokenizers.Digits()]
        )
    if kind == "gemma":  # and here that none spans lines
        lines = pre_tokenizers.Split(Regex("\n+"), "isolated")
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([tokenizer.pre_tokenizer, lines])
    alphabet = [] if is_piece else pre_tokenizers.ByteLevel.alphabet()
    options = {
        "special_tokens": specials,
        "initial_alphabet": alphabet,
        "max_token_length": 4,
        "show_progress": False,
    }
    trainer = trainers.BpeTrainer(vocab_size=TOKENIZER_VOCAB - 8, **options)
    tokenizer.train_from_iterator(
        [some_prose(), *[AWKWARD_TEXT[: 90 if is_piece else None]] * 5], trainer
    )
    if is_piece:
        tokenizer.pre_tokenizer = None
    else:
        first = [pre_tokenizers.Split(Regex(cut), "isolated") for cut in CUTS.get(kind, ())]
        first += [pre_tokenizers.Punctuation("contiguous")] * (kind == "falcon")
        first += [pre_tokenizers.Digits(individual_digits=True)] * (kind == "smollm")
        threes = [
            pre_tokenizers.Digits(),
            pre_tokenizers.Split(Regex("[0-9][0-9][0-9]"), "isolated"),
        ]
        last = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=kind not in CUTS)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
            [*first, last, *threes * (kind == "falcon")]
        )
    if is_piece or kind == "llama-bpe":
        tokenizer.post_processor = processors.TemplateProcessing(
            "<s> $A", special_tokens=[("<s>", 1)]
        )
    tokenizer.add_tokens(
        [
            AddedToken(text, normalized=False)
            for text in ["<think>", "[IMG_BREAK]", *["\u2581zq\u2581"] * is_piece]
        ]
    )
    description = json.loads(tokenizer.to_str())
    description["added_tokens"] = [
        each for each in description["added_tokens"] if "0x" not in each["content"]
    ]
    description["model"] |= {
        "byte_fallback": is_piece,
        "unk_token": "<unk>",
        "ignore_merges": kind == "llama-bpe",
    }
    (folder / "tokenizer.json").write_text(json.dumps(description))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(
        json.dumps(config | {"chat_template": "{{ messages }}"})
    )
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, 3]}))
    return folder


def write_tekken(folder, with_its_file=True):
    """As Mistral Small 3.1 has it, with Llama 3's pattern in tokenizer.json.

    Gives the tokenizer as it should be.
    """
    upper, lower = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
    words = f"{_LETTERS}{upper}*{lower}+|{_LETTERS}{upper}+{lower}*"
    pattern = words + r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + _END
    tokenizer = Tokenizer.from_file(str(write_tokenizer(folder, "llama-bpe") / "tokenizer.json"))
    if with_its_file:
        (folder / "tekken.json").write_text(json.dumps({"config": {"pattern": pattern}}))
    else:
        tokenizer.add_special_tokens(["[INST]", "<SPECIAL_999>"])
        tokenizer.save(str(folder / "tokenizer.json"))
    tokenizer.pre_tokenizer[0] = pre_tokenizers.Split(Regex(pattern), "isolated")
    return tokenizer


def write_kimi_tokenizer(folder):
    """As Kimi K2 has it: the ranks alone.

    Gives a function that cuts a text by them, as tiktoken does.
    """
    vocab = read_json(write_tokenizer(folder, "gpt-2") / "tokenizer.json")["model"]["vocab"]
    (folder / "tokenizer.json").unlink()
    letters = {letter: byte for byte, letter in bytes_to_unicode().items()}
    ranks = {
        bytes(letters[each] for each in token): rank - 4
        for token, rank in vocab.items()
        if rank >= 4
    }
    (folder / "tiktoken.model").write_text(
        "".join(f"{b64encode(each).decode()} {ranks[each]}\n" for each in ranks)
    )
    added = {
        len(ranks) + at: {"content": text, "special": True}
        for at, text in enumerate(("[BOS]", "[EOS]"))
    }
    edit_json(
        folder / "tokenizer_config.json",
        added_tokens_decoder=added,
        bos_token="[BOS]",
        eos_token="[EOS]",
    )

    def encoded(word):
        parts = [bytes([byte]) for byte in word.encode()]
        while pairs := [
            (ranks[a + b], at) for at, (a, b) in enumerate(pairwise(parts)) if a + b in ranks
        ]:
            at = min(pairs)[1]
            parts[at : at + 2] = [parts[at] + parts[at + 1]]
        return [ranks[part] for part in parts]

    return lambda text: [
        each for word in regex.findall(KIMI_CUT, text, regex.V1) for each in encoded(word)
    ]


def write_sentencepiece(folder, **config):
    """tokenizer.model alone. As in Llama 2's, runs of spaces have early ids and the worst score."""
    for path in folder.glob("tokenizer*"):
        path.unlink()
    lines = [*some_prose().splitlines(), *["a  b    c        The"] * 300]
    options = {
        "model_type": "bpe",
        "byte_fallback": True,
        "vocab_size": TOKENIZER_VOCAB,
        "minloglevel": 2,
    }
    options |= {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines),
        model_writer=(saved := io.BytesIO()),
        allow_whitespace_only_pieces=True,
        **options,
    )
    (proto := import_protobuf().ModelProto()).ParseFromString(saved.getvalue())
    for piece in proto.pieces:
        piece.score = -1e9 if set(piece.piece) == {"\u2581"} else piece.score
    (folder / "tokenizer.model").write_bytes(proto.SerializeToString())
    config |= {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))


def ending_its_texts(folder):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing(
        "$A </s>", special_tokens=[("</s>", 2)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def embedding_model():
    folder = ending_its_texts(
        write_tokenizer(gguf_model("qwen3", vocab_size=TOKENIZER_VOCAB), "qwen2")
    )
    (folder / "1_Pooling").mkdir()
    modes = {
        "pooling_mode_lasttoken": True,
        "pooling_mode_mean_tokens": False,
        "include_prompt": True,
    }
    (folder / "1_Pooling/config.json").write_text(json.dumps(modes))
    kinds = {"": "Transformer", "1_Pooling": "Pooling", "2_Normalize": "Normalize"}
    modules = [
        {"path": path, "type": f"sentence_transformers.models.{kind}"}
        for path, kind in kinds.items()
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    return folder
