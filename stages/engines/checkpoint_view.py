"""A checkpoint that is about to be written, in the terms that engines are described in."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from pipeline.ranks import Layout
from pipeline.store import Store
from stages.engines.names import kind_of
from stages.models.kv_scales import KV
from stages.models.model import Model, model_of
from stages.models.obeyed import full_attention_rope
from stages.models.sharding import rank_shape
from stages.numerics.grids import Encoding
from stages.numerics.quantized import Quantized


class KernelCall(NamedTuple):
    """A quantized layer as one rank runs it, fused with its siblings."""

    encoding: Encoding
    kind: str  # as `kind_of` gives it
    outputs: int
    inputs: int
    shuffled: bool  # its groups follow a g_idx


@dataclass(frozen=True)
class TextHabits:
    """What a tokenizer and a chat template do in transformers, and may not do in an engine.

    Only the GGUF format fills it in. Its strings are for messages, and are empty if there is none.
    """

    composes_accents: bool = False  # the tokenizer normalizes text to NFC
    cuts_words_by_case: bool = False  # its pre-tokenizer starts a new word at a capital letter
    # Set if llama.cpp's pre-tokenizer differs from this one in BPE's `ignore_merges`. It is an
    # example of where that matters: a token that the merges do not build from its own letters.
    unmerged_word: str | None = None
    # A SentencePiece tokenizer puts a space before a text, but not after a special token.
    omits_space_after_special: bool = False
    space_eating_tokens: str = ""  # added tokens with `lstrip` or `rstrip`
    further_stops: str = ""  # the stop tokens that a GGUF file has no key left for
    has_chat_template: bool = False
    needs_jinja: bool = False  # the chat template has no exact equal among Ollama's Go templates


@dataclass(frozen=True)
class CheckpointView:
    """What the engines' lists may ask about a checkpoint."""

    format: str
    store: Store
    layout: Layout
    config: Mapping[str, Any] = field(default_factory=dict)  # its config.json
    tensors: Collection[str] = ()  # the names in its weight files
    gpu_arch: str | None = None  # the GPU that its tensors are laid out for
    files: Sequence[str] = ()  # its weight files, where an engine is given those and not the folder
    # The model_type that an engine must know, if it may not be the model's own. A vision model that
    # is written without its tower, or for MLX, counts as its language model, such as gemma3_text.
    family: str | None = None
    habits: TextHabits = TextHabits()
    is_converted: bool = False  # llama.cpp's own converter has laid it out
    expert_bytes: int = 0  # of a GGUF file's experts, which llama.cpp's --cpu-moe leaves in RAM

    @property
    def model(self) -> Model:
        return model_of(self.store)

    @cached_property
    def language_config(self) -> Any:
        """transformers' config of the language model."""
        return self.model.live_config().get_text_config()

    @property
    def rope(self) -> Mapping[str, Any]:
        return full_attention_rope(self.language_config)

    @property
    def has_kv_scales(self) -> bool:
        return KV.get(self.store) is not None

    @cached_property
    def calls(self) -> list[KernelCall]:
        """Each distinct call of a kernel for quantized layers. The first expert stands for all."""
        table = self.model.table
        kinds = {}
        for stored in table.stored:
            # A tensor of several experts has a group of weights for each. Any other has one group.
            for info in stored.groups[0]:
                kinds[info] = kind_of(stored)

        tables = [(info,) for info in (table.head, table.embedding) if info]
        calls = []
        for members in (*table.fused_sets, *tables):
            first = members[0]
            if first.expert not in (None, 0):
                continue
            weight = self.store[first.weight]
            if not isinstance(weight, Quantized):
                continue
            shapes = [rank_shape(info, table.sizes, self.layout) for info in members]
            call = KernelCall(
                encoding=weight.encoding,
                kind=kinds[first],
                outputs=sum(shape[0] for shape in shapes),
                inputs=shapes[0][1],
                shuffled="g_idx" in weight.parts,
            )
            calls.append(call)
        return list(dict.fromkeys(calls))

    @cached_property
    def has_float_experts(self) -> bool:
        """Whether it has float experts beside layers that are quantized."""
        if not self.calls:
            return False
        first_experts = (info for info in self.model.table.weights if info.expert == 0)
        return any(not isinstance(self.store[info.weight], Quantized) for info in first_experts)
