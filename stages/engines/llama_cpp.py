"""What is known of llama.cpp. Sources are under its src/.

A setting that a GGUF file cannot say is refused by the format.
"""

from __future__ import annotations

import math

from stages.engines.checkpoint_view import CheckpointView
from stages.engines.engine import Engine, Known, Limit, among, flags
from stages.engines.names import TESTED_MODELS, TESTED_TOWERS
from stages.models.kv_size import in_steps
from stages.models.provenance import provenance_of

FAMILIES = f"{TESTED_MODELS} {TESTED_TOWERS}"
# The kinds of tokenizer whose texts it starts with the BOS token, whatever a file says.
ALWAYS_STARTED = ("gemma4",)
# The architectures whose v projection gets a finer type in a mix, if they have 80 layers.
FINER_AT_70B = ("llama", "qwen2")
_SLIDING = "gemma[234]* gpt_oss olmo3"  # the families whose windows it is known to save room on
# llama-server's defaults.
_SLOTS = 4
_BATCH = 512


def _command(written: CheckpointView) -> str:
    command = f"llama-server --model DIR/{next(iter(written.files))}"
    for name in written.files:
        if name.startswith("mmproj"):
            command += f" --mmproj DIR/{name}"
    return command + flags(ctx_size=provenance_of(written.store).context)


def _held_for_window(family: str, window: int) -> int | None:
    """The tokens that llama-server holds: a window for each slot, and one batch of a prompt."""
    return in_steps(_SLOTS * window + _BATCH) if among(family, _SLIDING) else None


def own_yarn_beta(written: CheckpointView, key: str, usual: float) -> str | None:
    """The model's beta for one end of YaRN's ramp, as text, if it is not the usual one."""
    value = written.rope.get(key)
    return None if value in (None, usual) else f"{value:g}"


def short_context(written: CheckpointView) -> int | None:
    """The length up to which a LongRoPE has other factors than for long texts."""
    rope = written.rope
    if rope.get("long_factor") == rope.get("short_factor"):
        return None
    length: int = rope["original_max_position_embeddings"]
    return length


def _unusual_epsilon(written: CheckpointView) -> float | None:
    epsilon = written.language_config.rms_norm_eps
    return None if math.isclose(epsilon, 1e-6, rel_tol=1e-3) else epsilon


ROUNDED_RAMP = Limit(
    "departs",
    "rounds the ends of YaRN's ramp, which moves a few long wavelengths",
    source="ggml_rope_yarn_corr_dims",
    whole=lambda written: written.rope.get("truncate") is False,
)
ATTENTION_EPSILON = Limit(
    "departs",
    "gives the norms within attention the model's epsilon of {:g}, and transformers 1e-06",
    source="models/",
    families="deepseek_v3 glm4_moe_lite glm_moe_dsa qwen3_next qwen3_5*",
    whole=_unusual_epsilon,
)
# The limits that no flag lifts. Ollama has them too.
WHATEVER_THE_FLAGS = (
    ROUNDED_RAMP,
    ATTENTION_EPSILON,
    Limit(
        "departs",
        "does not compose accents (NFC) as this tokenizer does, so decomposed text gets other ids",
        "Give it composed text, which is what keyboards type.",
        source="llama-vocab.cpp",
        whole=lambda written: written.habits.composes_accents,
    ),
    Limit(
        "departs",
        "cuts words by the case of ASCII letters only, so other scripts may get other ids",
        source="llama-vocab.cpp",
        whole=lambda written: written.habits.cuts_words_by_case,
    ),
    Limit(
        "departs",
        "differs from this tokenizer on words that merges do not reach, such as {!r}",
        source="llama-vocab.cpp",
        whole=lambda written: written.habits.unmerged_word,
    ),
    Limit(
        "departs",
        "puts a space before text that follows a special token, and this tokenizer does not",
        source="llama-vocab.cpp",
        whole=lambda written: written.habits.omits_space_after_special,
    ),
    Limit(
        "departs",
        "keeps the spaces beside {}, which this tokenizer drops",
        source="llama-vocab.cpp",
        whole=lambda written: written.habits.space_eating_tokens,
    ),
    Limit(
        "departs",
        "takes three stop tokens from a file, and not {}",
        "Name that as a stop in each request.",
        source="llama-vocab.cpp",
        whole=lambda written: written.habits.further_stops,
    ),
)
_LIMITS = (
    Limit(
        "note",
        "does not read where this model's YaRN ramp begins",
        "Serve it with --yarn-beta-fast {}.",
        source="models/deepseek2.cpp",
        families="deepseek_v3",
        flags="--yarn-beta-fast {}",
        whole=lambda written: own_yarn_beta(written, "beta_fast", 32),
    ),
    Limit(
        "note",
        "does not read where this model's YaRN ramp ends",
        "Serve it with --yarn-beta-slow {}.",
        source="models/deepseek2.cpp",
        families="deepseek_v3",
        flags="--yarn-beta-slow {}",
        whole=lambda written: own_yarn_beta(written, "beta_slow", 1),
    ),
    Limit(
        "departs",
        "takes LongRoPE's factors for long texts on short ones too, if its context is above {}",
        "With --ctx-size {} it is exact.",
        source="llama-model.cpp",
        flags="--ctx-size {}",
        whole=short_context,
    ),
    Limit(
        "note",
        "attends to all tokens in build 9222, and not to the {} that this model's indexer chooses",
        "For longer texts, use a build of August 2026 or later.",
        source="models/glm-dsa.cpp",
        families="glm_moe_dsa",
        whole=lambda written: written.language_config.index_topk,
    ),
    Limit(
        "note",
        "loads this file in any build that loads the float file of export.like",
        source="llama-model.cpp",
        whole=lambda written: written.is_converted and not among(written.model.text_type, FAMILIES),
    ),
    *WHATEVER_THE_FLAGS,
)

LLAMA_CPP = Engine(
    name="llama_cpp",
    title="llama.cpp",
    versions="build 9222, and that of llama-cpp-python 0.3.38",
    known=[Known("run", "gguf", "*", families=FAMILIES)],
    limits=_LIMITS,
    command=_command,
    has_converter=True,
    held_for_window=_held_for_window,
)
