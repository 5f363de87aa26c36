"""TensorRT-LLM: trtllm-build, up to 1.2, for rank files, and its PyTorch backend for folders.

Sources are under tensorrt_llm/. Those of the PyTorch backend were read on its main branch.
"""

from __future__ import annotations

from stages.engines.engine import Engine, Limit, any_layer
from stages.engines.written import Written
from stages.numerics.grids import FP4, FP8

_FOLDERS = "modelopt fp8 compressed_tensors hf"


def _command(written: Written) -> str:
    if written.format == "trtllm":
        drafts = " --speculative_decoding_mode explicit_draft_tokens" if "redrafter_num_beams" in written.config else ""
        return f"trtllm-build --checkpoint_dir DIR --output_dir engine --gemm_plugin auto{drafts}"
    sizes = {"pp": written.layout.pp, "ep": written.layout.moe_ep}
    more = "".join(f" --{name}_size {size}" for name, size in sizes.items() if size > 1)
    return f"trtllm-serve DIR --tp_size {written.layout.tp}{more}"


def _is_read_from_compressed_tensors(written: Written) -> bool:
    forms = {(FP8, (1, 0), "dynamic"), (FP8, (128, 128), "dynamic"), (FP4, (1, 16), "static")}
    return all(
        (each.grid, each.block, each.inputs) in forms or each.precision == "e8m0" or call.is_w8a8
        for call in written.calls
        for each in [call.encoding]
    )


def _has_yarn(written: Written) -> bool:
    scaling = written.config.get("rotary_scaling") or {}
    return (scaling.get("type") or scaling.get("rope_type")) == "yarn"


_LIMITS = (
    Limit(
        "refuses",
        "this family in its PyTorch backend",
        "Use recipe=trtllm.",
        "_torch/models/_arch_index.py",
        lambda written: written.model_type in ("granite", "granitemoe", "gpt2", "dbrx"),
        _FOLDERS,
    ),
    Limit(
        "refuses",
        "per-tensor FP8 in this format",
        "Use quant=fp8_block.",
        "_torch/model_config.py",
        any_layer(lambda call: call.encoding.block == (0, 0)),
        "fp8",
    ),
    Limit(
        "refuses",
        "this scheme as compressed-tensors",
        "Use quant=fp8_dynamic or quant=nvfp4.",
        "models/quant_config_utils.py",
        lambda written: not _is_read_from_compressed_tensors(written),
        "compressed_tensors",
    ),
    Limit(
        "misreads",
        "W8A8, which it takes for FP8",
        "Use recipe=fp8.",
        "models/quant_config_utils.py",
        any_layer(lambda call: call.is_w8a8),
        "compressed_tensors",
    ),
    Limit(
        "note",
        "appears to run an FP8 KV cache at scale 1 in its PyTorch backend, whatever the file says",
        "",
        "_torch/",
        lambda written: written.has_kv_scales,
        "modelopt",
    ),
    Limit(
        "note",
        "cannot be told this model's sliding window by rank files",
        "Serve with max_attention_window_size set to it, or longer inputs will differ.",
        "models/llama/",
        lambda written: (written.model.spec.sliding_window or 1 << 30) < written.model.positions,
        "trtllm",
    ),
    Limit(
        "note",
        "runs the q and k norms with an epsilon of 1e-5, and this model has another",
        "",
        "models/qwen/",
        lambda written: written.model.spec.qk_norm and written.model.spec.norm_eps != 1e-5,
        "trtllm",
    ),
    Limit(
        "note",
        "may not apply yarn scaling in this family: that is unconfirmed",
        "",
        "models/",
        _has_yarn,
        "trtllm",
    ),
)

TRTLLM = Engine("trtllm", "TensorRT-LLM", "1.2 and main", ("trtllm", *_FOLDERS.split()), _LIMITS, _command)
