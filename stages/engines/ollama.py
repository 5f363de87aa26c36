"""Ollama 0.24. It runs some families with llama.cpp's code, and others with its own, under model/models/."""

from __future__ import annotations

from typing import Any

from stages.engines.checkpoint_view import CheckpointView
from stages.engines.engine import Engine, Known, Limit

_RUN = """llama mistral mixtral granite granitemoe granitemoehybrid smollm3 olmo[23] phi3 qwen[23] qwen[23]_moe gpt2
    qwen3_next qwen3_5_text qwen3_5_moe_text gemma2 gemma[34]_text glm4_moe deepseek_v3 gpt_oss lfm2 lfm2_moe
    nemotron_h"""
_WRAPPERS = "idefics3 smolvlm gemma3 mistral3 qwen3_5 qwen3_5_moe"
_KNOWN = (Known("run", "gguf", "*", families=f"{_RUN} {_WRAPPERS}"),)


def _has(written: CheckpointView, part: str) -> bool:
    return any(part in name for name in (*written.tensors, *written.files))


def _config(written: CheckpointView) -> Any:
    return written.model.live_config().get_text_config()


# fmt: off
_LIMITS = (
    Limit("refuses", "a split file", "Use export.max_shard_gb=null.", "server/create.go",
          whole=lambda written: _has(written, "-of-")),
    Limit("refuses", "this family's layer that drafts tokens", "Use export.drafter=false.", "qwen3next/",
          families="qwen3_5*", whole=lambda written: _has(written, "nextn")),
    Limit("refuses", "this family's tower in a file of its own", "Use export.vision=false.", "llm/server.go",
          families="qwen3_5*", whole=lambda written: _has(written, "mmproj")),
    Limit("refuses", "Qwen3-VL as llama.cpp lays it out", "", "qwen3vl/", families="qwen3_vl*"),
    Limit("refuses", "latent attention without a rank for its queries", "", "llama/llama.cpp/",
          families="deepseek_v3", whole=lambda written: not _has(written, "attn_q_a")),
    Limit("refuses", "this family without biases on its attention", "", "llama/llama.cpp/",
          families="glm4_moe", whole=lambda written: not _has(written, "attn_q.bias")),
    Limit("refuses", "experts behind a latent projection", "", "nemotronh/",
          whole=lambda written: _has(written, "latent")),
    Limit("misreads", "YaRN in this family, whose attention factor it leaves out", "", "qwen3/model.go",
          families="qwen3 qwen3_moe qwen3_next qwen3_5* gemma3_text",
          whole=lambda written: "yarn" in str(_config(written).rope_parameters)),
)
# fmt: on

OLLAMA = Engine("ollama", "Ollama", _KNOWN, _LIMITS, lambda _: "ollama create NAME --file DIR/Modelfile")
