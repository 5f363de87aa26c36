"""The rows of the table in docs/engine-tables.md: a tiny model, and the keys that make a checkpoint
of it.
"""

from typing import Any

CT = "export=compressed_tensors"
INT4, STATIC, FLOAT = "quant=gptq quant.group_size=32", "quant=fp8_static", "quant=none export=hf"
ON_LLAMA = [
    f"{INT4} export=gptq",
    f"{INT4} {CT}",
    f"{INT4} export=awq",
    f"{INT4} export=gptq quant.head=true",
    f"{INT4} export=gptq quant.rules=[{{match:*self_attn*,bits:8}}]",
    f"{INT4} {CT} quant.rules=[{{match:*self_attn*,bits:8}}]",
    f"{INT4} export=gptq quant.symmetric=false",
    f"{INT4} export=awq quant.symmetric=false",
    f"{INT4} {CT} quant.symmetric=false",
    f"{INT4} export=gptq quant.desc_act=true",
    f"{INT4} export=gptq quant.bits=3",
    *(f"{INT4} {CT} quant.bits={bits}" for bits in (2, 3, 5, 6, 7)),
    *(f"{INT4} {CT} quant.head=true quant.embedding={bits}" for bits in (4, 6, 8)),
    f"{INT4} {CT} quant.rotate=stream",
    "recipe=fit budget.bits=7",
    f"{INT4} {CT} quant.negative_scales=true",
    "quant=gptq quant.group_size=16 export=gptq",
    f"quant=w8a16 {CT}",
    "quant=w8a16 export=modelopt",
    f"quant=fp8_dynamic {CT} kv=fp8",
    "quant=fp8_dynamic export=modelopt",
    "quant=fp8_dynamic quant.weights=tensor export=fp8",
    "quant=fp8_dynamic quant.weights=tensor export=modelopt",
    f"{STATIC} {CT}",
    f"{STATIC} export=fp8 kv=fp8",
    f"{STATIC} export=fp8 export.act_scale=true",
    f"{STATIC} export=modelopt",
    f"quant=fp8_block {CT}",
    "quant=fp8_block export=fp8",
    f"quant=nvfp4 {CT}",
    "quant=nvfp4 export=modelopt",
    f"quant=mxfp4 {CT}",
    f"quant=fp8_dynamic {CT} parallel.tp=2",
    FLOAT,
]
ON_GPT_OSS = [
    f"{INT4} {CT}",
    f"{INT4} {CT} quant.bits=8",
    "quant=mxfp4 export=mxfp4 quant.exclude=[*self_attn*]",
]
ALONE = {"llama": ON_LLAMA, "gpt_oss": ON_GPT_OSS}
ON_EVERY_FAMILY = {
    "4 bits and the head": f"{INT4} {CT} quant.head=true",
    "4 bits and both tables": f"{INT4} {CT} quant.head=true quant.embedding=4",
    "FP8": f"quant=fp8_dynamic {CT}",
    "W8A8, excluding": f"quant=w8a8 {CT} quant.exclude=[EXCLUDED]",
    "`gptq`, excluding": f"{INT4} export=gptq quant.exclude=[EXCLUDED]",
    "`awq`": f"{INT4} export=awq",
}
_LATENT = {
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
    "head_dim": 64,
    "qk_head_dim": 192,
}
# Whose tokenizer and processor the tiny vision-language model gets.
PROCESSOR = "HuggingFaceTB/SmolVLM-256M-Instruct"
SEES = {
    "image_token_id": 49190,
    "scale_factor": 4,
    "text_config": {"vocab_size": 49280, "num_key_value_heads": 4},
    "vision_config": {"image_size": 512, "patch_size": 16},
}
_EXPERTS = "*.experts.*"
# What each excludes, and the settings that vLLM and its CPU kernels need.
FAMILIES: dict[str, tuple[str, dict[str, Any]]] = {
    "llama": ("*.1.mlp.*", {"num_key_value_heads": 4}),
    "mistral": ("*.1.mlp.*", {}),
    "qwen2": ("*.1.self_attn.*", {"tie_word_embeddings": True}),
    "qwen3": ("*.1.mlp.*", {}),
    "granite": ("*.1.mlp.*", {}),
    "gpt2": ("*.1.mlp.*", {}),
    "mixtral": (_EXPERTS, {}),
    "granitemoe": (_EXPERTS, {}),
    "qwen3_moe": (_EXPERTS, {}),
    "qwen3_next": (_EXPERTS, {"linear_key_head_dim": 128, "linear_value_head_dim": 128}),
    "qwen3_5_text": ("*.linear_attn.*", {}),
    "glm4_moe": (_EXPERTS, {"head_dim": 32}),
    "deepseek_v3": (_EXPERTS, _LATENT | {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}),
    "gpt_oss": (_EXPERTS, {}),
    "llama4_text": (_EXPERTS, {"attention_chunk_size": 128, "num_experts_per_tok": 1}),
    "gemma3_text": ("*.1.mlp.*", {}),
    "gemma4_text": ("*.1.mlp.*", {"num_experts": None}),
    "phi3": ("*.1.mlp.*", {}),
    "olmo3": ("*.1.mlp.*", {}),
    "smollm3": ("*.1.mlp.*", {}),
    "idefics3": ("*text_model.layers.1.mlp.*", SEES),
}
ENGINES = ("vllm", "transformers")


def keys_for(family: str, column: str) -> str:
    unheld = " quant.exclude=[EXCLUDED]" * ((family, column) == ("gpt_oss", "`awq`"))
    return (ON_EVERY_FAMILY[column] + unheld).replace("EXCLUDED", FAMILIES[family][0])
