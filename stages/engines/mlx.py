"""mlx-lm, and mlx-vlm, through which LM Studio loads language models too. Sources are under their models/.

A setting that they would ignore is refused by the format.
"""

from __future__ import annotations

from dataclasses import replace

from stages.engines.checkpoint_view import CheckpointView
from stages.engines.engine import Engine, Known, Limit
from stages.engines.llama_cpp import ATTENTION_EPSILON, ROUNDED_RAMP, short_context
from stages.engines.names import TESTED_MODELS
from stages.engines.vllm import has_own_head
from stages.models.obeyed import sliding_window

# Mistral's window is in every layer, and mlx-lm needs one that sees the whole text.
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


# fmt: off
_OF_BOTH = (
    Limit("departs", "has no sliding window in this family", "It is exact up to a context of {} tokens.", "base.py",
          whole=lambda written: ignored_window(written.language_config)),
    Limit("departs", "takes LongRoPE's factors for long texts on those under {} tokens too", "", "rope_utils.py",
          whole=short_context),
    replace(ROUNDED_RAMP, source="rope_utils.py"),
    replace(ATTENTION_EPSILON, source="glm4_moe_lite.py", families="glm4_moe_lite"),
)
_OF_MLX_LM = (
    Limit("refuses", "a SmolVLM with its tower", "Run it with mlx-vlm, or use export.vision=false.", "utils.py",
          whole=lambda written: written.config.get("model_type") in ("idefics3", "smolvlm")),
)
_OF_MLX_VLM = (
    Limit("misreads", "a head of its own in Gemma 3, as it uses the embedding", "Use quant.rotate=none.",
          "gemma3/language.py", families="gemma3_text", whole=has_own_head),
    Limit("refuses", "a quantized embedding in Gemma 3", "Use 'quant.exclude=[*embed_tokens]'.",
          "gemma3/language.py", families="gemma3_text", kinds="embedding",
          whole=lambda written: "vision_config" not in written.config),
    Limit("departs", "lets a picture's tokens see the later ones in the layers without a sliding window too", "",
          "gemma4/language.py", families="gemma4_text", whole=_sees_pictures_both_ways),
    Limit("misreads", "this family's routers, which it gives a softmax", "", "lfm2/language.py", families="lfm2_moe"),
)
# fmt: on

_KNOWN = [Known("run", "mlx", "*", "*", TESTED_MODELS)]
MLX = Engine(
    "mlx",
    "mlx-lm",
    "0.32",
    _KNOWN,
    _OF_BOTH + _OF_MLX_LM,
    lambda _: "mlx_lm.chat --model DIR",
    held_for_window=lambda family, window: window if family in _SLIDING else None,
)
MLX_VLM = Engine(
    "mlx_vlm",
    "mlx-vlm",
    "0.8.6",
    _KNOWN,
    _OF_BOTH + _OF_MLX_VLM,
    lambda _: "mlx_vlm.chat --model DIR",
)
