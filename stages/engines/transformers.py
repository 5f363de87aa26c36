"""What is known of transformers, with the compressed-tensors package and no other.

Sources are under transformers/.
"""

from __future__ import annotations

from stages.engines.checkpoint_view import CheckpointView
from stages.engines.engine import Engine, Known, Limit, gpt_oss_as_published, of_outcome
from stages.engines.names import CT, FOLDERS, FP8_BLOCKS, W8A8

_KNOWN = (
    # The module table is made from its own classes.
    Known("run", FOLDERS, "model bidirectional"),
    Known("run", CT, "linear head kv"),
    Known("run", CT, "expert", forms="int?/*/float float8/channel/* float8/tensor/* mxfp4/*"),
    Known("run", CT, "unstacked", forms="int?/*/float float8/channel/*", families="llama4_text"),
    Known("run", "fp8", "linear expert", forms=FP8_BLOCKS),
    *gpt_oss_as_published("run"),
)


def _unstacks(written: CheckpointView) -> bool:
    """Whether it expects experts one by one, even float ones, though the family stacks them."""
    return written.format == CT and written.model.text_type == "llama4_text"


def _mixes_expert_encodings(written: CheckpointView) -> bool:
    encodings = {call.encoding for call in written.calls if call.kind == "expert"}
    return len(encodings) > 1


def _has_separate_float_experts(written: CheckpointView) -> bool:
    """Whether float experts are stored one by one, beside quantized layers."""
    if not written.has_float_experts:
        return False
    return not any(stored.experts for stored in written.model.table.stored)


_LIMITS = (
    Limit(
        "refuses",
        "a packed embedding",
        "Use quant.embedding=null.",
        source="modeling_utils.py",
        kinds="embedding",
    ),
    Limit(
        "misreads",
        "ModelOpt files, whose scales it skips",
        source="quantizers/auto.py",
        formats="modelopt",
    ),
    Limit(
        "refuses",
        "this format without further packages (gptqmodel and optimum)",
        "Install them.",
        source="quantizers/",
        formats="gptq awq",
    ),
    Limit(
        "misreads",
        "this family's quantized experts or transposed layers, which it skips",
        source="conversion_mapping.py",
        formats=f"{CT} fp8",
        kinds="transposed unstacked joined",
        whole=lambda written: not _unstacks(written),
    ),
    Limit(
        "misreads",
        "this family's float experts beside quantized layers",
        "Quantize the experts too.",
        source="quantizers/base.py",
        whole=lambda written: _unstacks(written) and written.has_float_experts,
    ),
    Limit(
        "misreads",
        "per-tensor FP8 in this format, whose scales it skips",
        "Use quant=fp8_block.",
        source="quantizers/quantizer_finegrained_fp8.py",
        formats="fp8",
        forms="*/tensor/*",
    ),
    Limit(
        "misreads",
        "experts whose layers differ in their encoding",
        "Give all experts one rule.",
        source="integrations/compressed_tensors.py",
        formats=CT,
        whole=_mixes_expert_encodings,
    ),
    Limit(
        "misreads",
        "experts as W8A8 or NVFP4, where it does not fail",
        "Use quant=fp8_dynamic or quant=gptq.",
        source="integrations/compressed_tensors.py",
        formats=CT,
        kinds="expert",
        forms=f"{W8A8} nvfp4/*",
    ),
    Limit(
        "refuses",
        "experts with zero points or in FP8 blocks",
        "Use quant.symmetric=true, or quant=fp8_dynamic.",
        source="integrations/compressed_tensors.py",
        formats=CT,
        kinds="expert",
        forms=f"int?z/* {FP8_BLOCKS}",
    ),
    Limit(
        "refuses",
        "float experts that are stored one by one, beside quantized layers",
        "Quantize the experts too.",
        source="quantizers/quantizer_compressed_tensors.py",
        formats=CT,
        whole=_has_separate_float_experts,
    ),
)

TRANSFORMERS = Engine(
    name="transformers",
    title="transformers",
    versions="5.27",
    known=_KNOWN,
    limits=_LIMITS,
    command=lambda _: "transformers serve DIR",
)


def guard(written: CheckpointView) -> dict[str, str]:
    """A key for config.json that stops transformers, where it would load the files and be wrong.

    transformers takes the key `transformers_weights` for the name of a weight file. Given a message
    in its place, it fails and shows that message. Other engines do not read the key.
    """
    misread = of_outcome(TRANSFORMERS.limits_on(written), "misreads")
    if not misread:
        return {}
    message = f"Do not load this in transformers 5.27, which misreads {misread[0].what}."
    return {"transformers_weights": message}
