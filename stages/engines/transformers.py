"""transformers, with the compressed-tensors package and no other. Sources are under transformers/."""

from __future__ import annotations

from stages.engines.checkpoint_view import CheckpointView
from stages.engines.engine import Engine, Known, Limit, gpt_oss_as_published, of_outcome
from stages.engines.names import CT, FOLDERS, FP8_BLOCKS, W8A8

_KNOWN = (
    Known("run", FOLDERS, "model bidirectional"),  # the module table is made from its own classes
    Known("run", CT, "linear head kv"),
    Known("run", CT, "expert", "int?/*/float float8/channel/* float8/tensor/* mxfp4/*"),
    Known("run", CT, "unstacked", "int?/*/float float8/channel/*", "llama4_text"),
    Known("run", "fp8", "linear expert", FP8_BLOCKS),
    *gpt_oss_as_published("run"),
)


def _unstacks(written: CheckpointView) -> bool:
    """Whether it expects experts one by one, even float ones, though the family has them stacked."""
    return (written.format, written.model.text_type) == (CT, "llama4_text")


# fmt: off
_LIMITS = (
    Limit("refuses", "a packed embedding", "Use quant.embedding=null.", "modeling_utils.py", kinds="embedding"),
    Limit("misreads", "ModelOpt files, whose scales it skips", "", "quantizers/auto.py", "modelopt"),
    Limit("refuses", "this format without further packages (gptqmodel and optimum)", "Install them.",
          "quantizers/", "gptq awq"),
    Limit("misreads", "this family's quantized experts or transposed layers, which it skips", "",
          "conversion_mapping.py", f"{CT} fp8", kinds="transposed unstacked joined",
          whole=lambda written: not _unstacks(written)),
    Limit("misreads", "this family's float experts beside quantized layers", "Quantize the experts too.",
          "quantizers/base.py", whole=lambda written: _unstacks(written) and written.has_float_experts),
    Limit("misreads", "per-tensor FP8 in this format, whose scales it skips", "Use quant=fp8_block.",
          "quantizers/quantizer_finegrained_fp8.py", "fp8", forms="*/tensor/*"),
    Limit("misreads", "experts whose layers differ in their encoding", "Give all experts one rule.",
          "integrations/compressed_tensors.py", CT,
          whole=lambda written: len({call.encoding for call in written.calls if call.kind == "expert"}) > 1),
    Limit("misreads", "experts as W8A8 or NVFP4, where it does not fail", "Use quant=fp8_dynamic or quant=gptq.",
          "integrations/compressed_tensors.py", CT, kinds="expert", forms=f"{W8A8} nvfp4/*"),
    Limit("refuses", "experts with zero points or in FP8 blocks", "Use quant.symmetric=true, or quant=fp8_dynamic.",
          "integrations/compressed_tensors.py", CT, kinds="expert", forms=f"int?z/* {FP8_BLOCKS}"),
    Limit("refuses", "float experts that are stored one by one, beside quantized layers", "Quantize the experts too.",
          "quantizers/quantizer_compressed_tensors.py", CT,
          whole=lambda written: written.has_float_experts and not any(p.experts for p in written.model.table.stored)),
)
# fmt: on

TRANSFORMERS = Engine(
    "transformers", "transformers", "5.27", _KNOWN, _LIMITS, lambda _: "transformers serve DIR"
)


def guard(written: CheckpointView) -> dict[str, str]:
    """A key for config.json, where transformers would load the files and be wrong. It stops at a name that is no
    weight file's, and shows it. Other engines do not read the key."""
    if not (limits := of_outcome(TRANSFORMERS.limits_on(written), "misreads")):
        return {}
    return {
        "transformers_weights": f"Do not load this in transformers 5.27, which misreads {limits[0].what}."
    }
