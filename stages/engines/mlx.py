"""What is known of mlx-lm, and of mlx-vlm, through which LM Studio loads language models too.

Sources are under their models/. A setting that they would ignore is refused by the format.
"""

from __future__ import annotations

from dataclasses import replace

from stages.engines.checkpoint_view import CheckpointView
from stages.engines.engine import Engine, Known, Limit
from stages.engines.llama_cpp import ATTENTION_EPSILON, ROUNDED_RAMP, short_context
from stages.engines.names import TESTED_MODELS
from stages.engines.vllm import has_own_head
from stages.models.obeyed import sliding_window

# The families in which mlx-lm has a sliding window. Mistral is none of them: its window is in every
# layer, and mlx-lm needs one layer that sees the whole text.
_SLIDING = (
    "gemma3_text",
    "gemma4_text",
    "gemma4_unified_text",
    "gpt_oss",
    "llama",
    "olmo3",
    "smollm3",
)


def ignored_window(config: object) -> int | None:
    """A language model's sliding window, if mlx-lm has none in its family."""
    return None if getattr(config, "model_type", None) in _SLIDING else sliding_window(config)


def _sees_pictures_both_ways(written: CheckpointView) -> bool:
    return (
        "vision_config" in written.config
        and written.language_config.use_bidirectional_attention == "vision"
    )


_OF_BOTH = (
    Limit(
        "departs",
        "has no sliding window in this family",
        "It is exact up to a context of {} tokens.",
        source="base.py",
        whole=lambda written: ignored_window(written.language_config),
    ),
    Limit(
        "departs",
        "takes LongRoPE's factors for long texts on those under {} tokens too",
        source="rope_utils.py",
        whole=short_context,
    ),
    replace(ROUNDED_RAMP, source="rope_utils.py"),
    replace(ATTENTION_EPSILON, source="glm4_moe_lite.py", families="glm4_moe_lite"),
)
_OF_MLX_LM = (
    Limit(
        "refuses",
        "a SmolVLM with its tower",
        "Run it with mlx-vlm, or use export.vision=false.",
        source="utils.py",
        whole=lambda written: written.config.get("model_type") in ("idefics3", "smolvlm"),
    ),
)
_OF_MLX_VLM = (
    Limit(
        "misreads",
        "a head of its own in Gemma 3, as it uses the embedding",
        "Use quant.rotate=none.",
        source="gemma3/language.py",
        families="gemma3_text",
        whole=has_own_head,
    ),
    Limit(
        "refuses",
        "a quantized embedding in Gemma 3",
        "Use 'quant.exclude=[*embed_tokens]'.",
        source="gemma3/language.py",
        families="gemma3_text",
        kinds="embedding",
        whole=lambda written: "vision_config" not in written.config,
    ),
    Limit(
        "departs",
        "lets a picture's tokens see the later ones in the layers without a sliding window too",
        source="gemma4/language.py",
        families="gemma4_text",
        whole=_sees_pictures_both_ways,
    ),
    Limit(
        "misreads",
        "this family's routers, which it gives a softmax",
        source="lfm2/language.py",
        families="lfm2_moe",
    ),
)

_KNOWN = [Known("run", "mlx", "*", families=TESTED_MODELS)]
MLX = Engine(
    name="mlx",
    title="mlx-lm",
    versions="0.32",
    known=_KNOWN,
    limits=_OF_BOTH + _OF_MLX_LM,
    command=lambda _: "mlx_lm.chat --model DIR",
    held_for_window=lambda family, window: window if family in _SLIDING else None,
)
MLX_VLM = Engine(
    name="mlx_vlm",
    title="mlx-vlm",
    versions="0.8.6",
    known=_KNOWN,
    limits=_OF_BOTH + _OF_MLX_VLM,
    command=lambda _: "mlx_vlm.chat --model DIR",
)
