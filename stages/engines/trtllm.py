"""TensorRT-LLM: trtllm-build, up to 1.2, for rank files, and its PyTorch backend for folders.

Sources are under tensorrt_llm/. Those of the PyTorch backend were read on its main branch.
"""

from __future__ import annotations

from stages.engines.checkpoint_view import CheckpointView
from stages.engines.engine import Engine, Known, Limit
from stages.engines.names import CT, FP8_BLOCKS, FP8_DYNAMIC, FP8_STATIC, W8A8

_FOLDERS = f"modelopt fp8 {CT} hf"
_FAMILIES = """afmoe cohere2 deepseek_v3 deepseek_v32 exaone4 gemma3 gemma3_text gemma4 gemma4_text glm4_moe glm_moe_dsa
    gpt_oss hunyuan_v1_* kimi_linear llama llama4 llava_next minimax_m2 mistral mistral3 mixtral nemotron nemotron_h
    phi3 qwen2 qwen2_5_vl qwen2_moe qwen2_vl qwen3 qwen3_5* qwen3_moe qwen3_next qwen3_vl qwen3_vl_moe seed_oss
    starcoder2"""
_KNOWN = (
    Known(
        "source", "trtllm", "model kv linear transposed expert joined"
    ),  # the format holds only what it builds
    Known("source", "trtllm", "unstacked", families="granitemoe"),
    Known("source", _FOLDERS, "model", families=_FAMILIES),
    Known("source", _FOLDERS, "linear", f"{FP8_STATIC} {FP8_DYNAMIC} {FP8_BLOCKS} nvfp4/*/static"),
    Known("source", _FOLDERS, "expert", f"{FP8_STATIC} {FP8_BLOCKS} nvfp4/*/static"),
)


def _command(written: CheckpointView) -> str:
    if written.format == "trtllm":
        drafts = (
            " --speculative_decoding_mode explicit_draft_tokens"
            if "redrafter_num_beams" in written.config
            else ""
        )
        return f"trtllm-build --checkpoint_dir DIR --output_dir engine --gemm_plugin auto{drafts}"
    sizes = {"pp": written.layout.pp, "ep": written.layout.moe_ep}
    more = "".join(f" --{name}_size {size}" for name, size in sizes.items() if size > 1)
    return f"trtllm-serve DIR --tp_size {written.layout.tp}{more}"


def _has_yarn(written: CheckpointView) -> bool:
    scaling = written.config.get("rotary_scaling") or {}
    return (scaling.get("type") or scaling.get("rope_type")) == "yarn"


# fmt: off
_LIMITS = (
    Limit("refuses", "this family in its PyTorch backend", "Use recipe=trtllm.",
          "_torch/models/_arch_index.py", _FOLDERS, "granite granitemoe gpt2 dbrx"),
    Limit("refuses", "per-tensor FP8 in this format", "Use quant=fp8_block.",
          "_torch/model_config.py", "fp8", forms="*/tensor/*"),
    Limit("refuses", "this scheme as compressed-tensors", "Use quant=fp8_dynamic or quant=nvfp4.",
          "models/quant_config_utils.py", CT, forms="int*/float nvfp4/*/float */tensor/* float8/channel/static"),
    Limit("misreads", "W8A8, which it takes for FP8", "Use recipe=fp8.",
          "models/quant_config_utils.py", CT, forms=W8A8),
    Limit("may not load", "yarn scaling in rank files", "", "models/", "trtllm", whole=_has_yarn),
    Limit("departs", "appears to run an FP8 KV cache at scale 1 in its PyTorch backend, whatever the file says", "",
          "_torch/", "modelopt", whole=lambda written: written.has_kv_scales),
    Limit("departs", "cannot be told this model's sliding window by rank files",
          "Serve with max_attention_window_size set to it, or longer inputs will differ.", "models/llama/", "trtllm",
          whole=lambda written: (written.model.spec.sliding_window or 1 << 30) < written.model.positions),
    Limit("departs", "runs the q and k norms with an epsilon of 1e-5, and this model has another", "", "models/qwen/",
          "trtllm", whole=lambda written: written.model.spec.qk_norm and written.model.spec.norm_eps != 1e-5),
)
# fmt: on

TRTLLM = Engine(
    "trtllm", "TensorRT-LLM", "1.2, and the PyTorch backend of 1.3", _KNOWN, _LIMITS, _command
)
