"""What is known of TensorRT-LLM.

Rank files are for trtllm-build, up to 1.2, and folders for its PyTorch backend. Sources are under
tensorrt_llm/. Those of the PyTorch backend were read on its main branch.

In a `Known`, "source" is the evidence: the loader was read, and not run. The formats and the kinds
of layer follow. A form is grid/what shares a scale/activations. names.py explains kinds and forms.
A `Limit`'s `whole` is a test of the checkpoint as a whole.
"""

from __future__ import annotations

from stages.engines.checkpoint_view import CheckpointView
from stages.engines.engine import Engine, Known, Limit
from stages.engines.names import CT, FP8_BLOCKS, FP8_DYNAMIC, FP8_STATIC, W8A8

_FOLDERS = f"modelopt fp8 {CT} hf"
_FAMILIES = """afmoe cohere2 deepseek_v3 deepseek_v32 exaone4 gemma3 gemma3_text gemma4 gemma4_text
    glm4_moe glm_moe_dsa gpt_oss hunyuan_v1_* kimi_linear llama llama4 llava_next minimax_m2 mistral
    mistral3 mixtral nemotron nemotron_h phi3 qwen2 qwen2_5_vl qwen2_moe qwen2_vl qwen3 qwen3_5*
    qwen3_moe qwen3_next qwen3_vl qwen3_vl_moe seed_oss starcoder2"""
_NO_WINDOW = 1 << 30  # tokens, more than any context
_KNOWN = (
    # This format holds only what it builds.
    Known("source", "trtllm", "model kv linear transposed expert joined"),
    Known("source", "trtllm", "unstacked", families="granitemoe"),
    Known("source", _FOLDERS, "model", families=_FAMILIES),
    Known(
        "source",
        _FOLDERS,
        "linear",
        forms=f"{FP8_STATIC} {FP8_DYNAMIC} {FP8_BLOCKS} nvfp4/*/static",
    ),
    Known("source", _FOLDERS, "expert", forms=f"{FP8_STATIC} {FP8_BLOCKS} nvfp4/*/static"),
)


def _command(written: CheckpointView) -> str:
    if written.format == "trtllm":
        command = "trtllm-build --checkpoint_dir DIR --output_dir engine --gemm_plugin auto"
        if "redrafter_num_beams" in written.config:
            command += " --speculative_decoding_mode explicit_draft_tokens"
        return command
    layout = written.layout
    command = f"trtllm-serve DIR --tp_size {layout.tp}"
    if layout.pp > 1:
        command += f" --pp_size {layout.pp}"
    if layout.moe_ep > 1:
        command += f" --ep_size {layout.moe_ep}"
    return command


def _has_sliding_window(written: CheckpointView) -> bool:
    """Whether the model has a window that is shorter than its context."""
    window = written.model.spec.sliding_window or _NO_WINDOW
    return window < written.model.positions


def _has_yarn(written: CheckpointView) -> bool:
    scaling = written.config.get("rotary_scaling") or {}
    return (scaling.get("type") or scaling.get("rope_type")) == "yarn"


_LIMITS = (
    Limit(
        "refuses",
        "this family in its PyTorch backend",
        "Use recipe=trtllm.",
        source="_torch/models/_arch_index.py",
        formats=_FOLDERS,
        families="granite granitemoe gpt2 dbrx",
    ),
    Limit(
        "refuses",
        "per-tensor FP8 in this format",
        "Use quant=fp8_block.",
        source="_torch/model_config.py",
        formats="fp8",
        forms="*/tensor/*",
    ),
    Limit(
        "refuses",
        "this scheme as compressed-tensors",
        "Use quant=fp8_dynamic or quant=nvfp4.",
        source="models/quant_config_utils.py",
        formats=CT,
        forms="int*/float nvfp4/*/float */tensor/* float8/channel/static",
    ),
    Limit(
        "misreads",
        "W8A8, which it takes for FP8",
        "Use recipe=fp8.",
        source="models/quant_config_utils.py",
        formats=CT,
        forms=W8A8,
    ),
    Limit(
        "may not load",
        "yarn scaling in rank files",
        source="models/",
        formats="trtllm",
        whole=_has_yarn,
    ),
    Limit(
        "departs",
        "appears to run an FP8 KV cache at scale 1 in its PyTorch backend, whatever the file says",
        source="_torch/",
        formats="modelopt",
        whole=lambda written: written.has_kv_scales,
    ),
    Limit(
        "departs",
        "cannot be told this model's sliding window by rank files",
        "Serve with max_attention_window_size set to it, or longer inputs will differ.",
        source="models/llama/",
        formats="trtllm",
        whole=_has_sliding_window,
    ),
    Limit(
        "departs",
        "runs the q and k norms with an epsilon of 1e-5, and this model has another",
        source="models/qwen/",
        formats="trtllm",
        whole=lambda written: written.model.spec.qk_norm and written.model.spec.norm_eps != 1e-5,
    ),
)

TRTLLM = Engine(
    name="trtllm",
    title="TensorRT-LLM",
    versions="1.2, and the PyTorch backend of 1.3",
    known=_KNOWN,
    limits=_LIMITS,
    command=_command,
)
