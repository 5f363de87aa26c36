"""The flags of the scripts that recipes replace, and the key for each.

docs/migrating.md is checked against this.
"""

_SHAPES = (
    "n_layer", "n_head", "n_kv_head", "n_embd", "n_positions", "inter_size", "vocab_size",
    "rotary_base", "clip_qkv", "hidden_act", "moe_num_experts", "moe_top_k",
)  # fmt: skip
FLAGS = {
    "model_dir": "model.path={}",
    "output_dir": "output={}",
    "tp_size": "parallel.tp={}",
    "pp_size": "parallel.pp={}",
    "moe_tp_size": "parallel.moe_tp={}",
    "moe_ep_size": "parallel.moe_ep={}",
    "dtype": "dtype={}",
    "logits_dtype": "export.logits_dtype={}",
    "calib_dataset": "data.path={}",
    "dataset_cache_dir": "data.cache_dir={}",
    "int8_kv_cache": "kv=int8",
    "use_weight_only": "quant=w8a16",
    "weight_only_precision": "quant=w8a16 or quant=w4a16",
    "disable_weight_only_quant_plugin": "export.weight_only_plugin=false",
    "workers": "workers={}",
    "rotary_scaling": "export.rotary_scaling='{{type: TYPE, factor: FACTOR}}'",
    "moe_renorm_mode": "export.moe_renorm_mode={}",
    "dense_context_fmha": "export.dense_context_fmha=true",
    "use_parallel_embedding": "parallel.embedding=vocab",
    "embedding_sharding_dim": "parallel.embedding=vocab or parallel.embedding=hidden",
    "model": "model.path={}",
    "calib_samples": "data.samples={}",
    "calib_seqlen": "data.seq_len={}",
    "work_dir": "output={}",
    "device": "device={}",
    "kv_params_dir": "output={}",
    "kv_sym": "kv_params.symmetric={}",
    "num_tp": "parallel.tp={}",
    "quantized_model": "model.path={}",
    "load_format": "scales.load_format={}",
    "output_name": "scales.name={}",
    "revision": "model.revision={}",
    "base_model_checkpoint_dir": "model.path={}",
    "drafter_model_dir": "drafter.path={}",
    "redrafter_num_beams": "drafter.num_beams={}",
    "redrafter_draft_len_per_beam": "drafter.draft_len={}",
    "redrafter_no_greedy_search": "drafter.greedy=false",
}
WITHOUT_KEY = {
    **dict.fromkeys(("per_channel", "use_prompt_tuning"), "it did nothing in the old script"),
    **dict.fromkeys(_SHAPES, "it is read from the model's config.json"),
    "cache_dir": "the variable HF_HOME says where downloads go",
}


def replacement(flag: str, following: str) -> str:
    """Tells the user what to write in place of a flag. `following` is the word after it."""
    flag, _, value = flag.partition("=")
    name = flag.lstrip("-").replace("-", "_")
    if not value:
        value_follows = following and not following.startswith("-") and "=" not in following
        value = following if value_follows else "VALUE"
    if name in FLAGS:
        return f"{flag} is a flag of an older script. Write {FLAGS[name].format(value)}"
    if name in WITHOUT_KEY:
        return f"{flag} has no key, as {WITHOUT_KEY[name]}. Leave it out."
    return f"{flag} is no flag. Settings are written KEY=VALUE, and `run --help` lists them."
