"""What is known of Ollama.

Version 0.24 runs some families with llama.cpp's code and others with its own, under model/models/.
Since 0.30 it runs llama-server, and can use a file's own chat template. What is said of those
versions follows their source.
"""

from __future__ import annotations

from dataclasses import replace

from stages.engines import llama_cpp
from stages.engines.checkpoint_view import CheckpointView
from stages.engines.engine import Engine, Known, Limit, among

_RUN = """llama mistral mixtral granite granitemoe granitemoehybrid smollm3 olmo[23] phi3 qwen[23]
    qwen[23]_moe gpt2 qwen3_next qwen3_5_text qwen3_5_moe_text gemma2 gemma[34]_text glm4_moe
    deepseek_v3 gpt_oss lfm2 lfm2_moe nemotron_h gemma4_unified_text glm4_moe_lite minimax_m2
    idefics3 smolvlm gemma3 mistral3 qwen3_5 qwen3_5_moe"""
_KNOWN = (
    Known("run", "gguf", "*", families=_RUN),
    Known("source", "gguf", "*", families=llama_cpp.FAMILIES),
)
WITH_LLAMA_SERVER = "0.30"  # the first version that runs it
OWN_CHATS = "gemma4* nemotron_h"  # the families whose chats it lays out with code of its own


def _has(written: CheckpointView, part: str) -> bool:
    """Whether the name of some tensor or file contains `part`."""
    return any(part in name for name in (*written.tensors, *written.files))


def _has_own_ramp(written: CheckpointView) -> bool:
    """Whether either end of the model's YaRN ramp is not the usual one."""
    start = llama_cpp.own_yarn_beta(written, "beta_fast", 32)
    return bool(start or llama_cpp.own_yarn_beta(written, "beta_slow", 1))


def _cannot_lay_out_chats(written: CheckpointView) -> bool:
    """Whether the chats need Jinja, in a family for which Ollama has no code of its own."""
    return written.habits.needs_jinja and not among(written.model.text_type, OWN_CHATS)


def _command(written: CheckpointView) -> str:
    return "ollama create NAME --file DIR/Modelfile"


# These hold only before WITH_LLAMA_SERVER.
_OF_ITS_OWN_CODE = (
    Limit(
        "misreads",
        "chats, since a Modelfile cannot say this model's chat template",
        source="server/images.go",
        whole=_cannot_lay_out_chats,
    ),
    Limit(
        "refuses",
        "a split file",
        source="server/create.go",
        whole=lambda written: _has(written, "-of-"),
    ),
    Limit(
        "refuses",
        "this family's layer that drafts tokens",
        "For that, use export.drafter=false.",
        source="qwen3next/",
        families="qwen3_5*",
        whole=lambda written: _has(written, "nextn"),
    ),
    Limit(
        "refuses",
        "this family's tower in a file of its own",
        "For that, use export.vision=false.",
        source="llm/server.go",
        families="qwen3_5*",
        whole=lambda written: _has(written, "mmproj"),
    ),
    Limit(
        "refuses",
        "Qwen3-VL as llama.cpp lays it out",
        source="qwen3vl/",
        families="qwen3_vl*",
    ),
    Limit(
        "refuses",
        "GLM-5",
        source="llama/llama.cpp/",
        families="glm_moe_dsa",
    ),
    Limit(
        "may not load",
        "Ministral 3",
        source="mistral3/",
        families="ministral3",
    ),
    Limit(
        "refuses",
        "latent attention without a rank for its queries",
        source="llama/llama.cpp/",
        families="deepseek_v3",
        whole=lambda written: not _has(written, "attn_q_a"),
    ),
    Limit(
        "refuses",
        "this family without biases on its attention",
        source="llama/llama.cpp/",
        families="glm4_moe",
        whole=lambda written: not _has(written, "attn_q.bias"),
    ),
    Limit(
        "refuses",
        "experts behind a latent projection",
        source="nemotronh/",
        whole=lambda written: _has(written, "latent"),
    ),
    Limit(
        "misreads",
        "YaRN in this family, whose attention factor it leaves out",
        source="qwen3/model.go",
        families="qwen3 qwen3_moe qwen3_next qwen3_5* gemma3_text",
        whole=lambda written: written.rope.get("rope_type") == "yarn",
    ),
)
_LIMITS = (
    *(replace(limit, fixed_in=WITH_LLAMA_SERVER) for limit in _OF_ITS_OWN_CODE),
    Limit(
        "departs",
        "puts a chat template of its own in place of the file's, in this family",
        "If the model's is not its maker's, serve it with llama.cpp.",
        source="server/create.go",
        families=OWN_CHATS,
        whole=lambda written: written.habits.has_chat_template,
    ),
    Limit(
        "departs",
        "cannot be told this model's YaRN ramp",
        "Serve it with llama.cpp.",
        source="llm/llama_server.go",
        families="deepseek_v3",
        whole=_has_own_ramp,
    ),
    Limit(
        "departs",
        "takes LongRoPE's factors for long texts on short ones too, if its context is above {}",
        "With a num_ctx of {} it is exact.",
        source="llm/llama_server.go",
        whole=llama_cpp.short_context,
    ),
    *llama_cpp.WHATEVER_THE_FLAGS,
)

OLLAMA = Engine(
    name="ollama",
    title="Ollama",
    versions="0.24, and the source of 0.30 to 0.32",
    known=_KNOWN,
    limits=_LIMITS,
    command=_command,
)
