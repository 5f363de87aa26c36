"""transformers, with the compressed-tensors package and no other. Sources are under transformers/."""

from __future__ import annotations

from stages.engines.engine import Engine, Limit, any_layer

_LIMITS = (
    Limit(
        "refuses",
        "a packed embedding",
        "Use quant.embedding=null.",
        "modeling_utils.py",
        lambda written: written.has_packed_embedding,
    ),
    Limit(
        "misreads",
        "ModelOpt files, whose scales it skips",
        "Do not load it there.",
        "quantizers/auto.py",
        lambda _: True,
        "modelopt",
    ),
    Limit(
        "refuses",
        "this format without further packages (gptqmodel and optimum)",
        "Install them.",
        "quantizers/",
        lambda _: True,
        "gptq awq",
    ),
    Limit(
        "misreads",
        "this family's quantized experts or transposed layers, which it skips",
        "Do not load it there.",
        "conversion_mapping.py",
        lambda written: written.rearranges_weights,
        "compressed_tensors fp8",
    ),
    Limit(
        "misreads",
        "per-tensor FP8 in this format, whose scales it skips",
        "Use quant=fp8_block.",
        "quantizers/quantizer_finegrained_fp8.py",
        any_layer(lambda call: call.encoding.block == (0, 0)),
        "fp8",
    ),
    Limit(
        "refuses",
        "float experts that are stored one by one, beside quantized layers",
        "Quantize the experts too.",
        "quantizers/quantizer_compressed_tensors.py",
        lambda written: written.has_float_experts and not any(place.experts for place in written.model.table.places),
        "compressed_tensors",
    ),
    Limit(
        "note",
        "misreads mixed schemes if it is given dequantize=True",
        "Load this without it.",
        "quantizers/quantizer_compressed_tensors.py",
        lambda written: len({call.encoding for call in written.calls}) > 1,
    ),
)

TRANSFORMERS = Engine(
    "transformers",
    "transformers",
    "5.27",
    ("compressed_tensors", "fp8", "gptq", "awq", "modelopt", "hf"),
    _LIMITS,
    lambda _: "transformers serve DIR",
)
