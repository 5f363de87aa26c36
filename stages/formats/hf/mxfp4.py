"""The folder with quant_method "mxfp4": stacked experts as MXFP4, and all else float.

OpenAI publishes its open models in it. Each stack has `_blocks`, the FP4 codes two to a byte,
and `_scales`, an E8M0 exponent for each group of 32:

    gate_up_proj_blocks  uint8 [experts, outputs, inputs / 32, 16]
    gate_up_proj_scales  uint8 [experts, outputs, inputs / 32]

`pack` and `unpack` handle one expert at a time. The base class stacks what `pack` returns, and puts
the stack's name in place of "weight", so "weight_blocks" becomes "gate_up_proj_blocks".
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pipeline.entry import Entry
from pipeline.errors import UserError
from pipeline.store import Store
from stages.formats.format import Destination, Source
from stages.formats.hf.codes import paired, unpaired
from stages.formats.hf.folder import HuggingFace
from stages.formats.hf.module_names import ListedLinear
from stages.formats.hf.stored_linear import StoredLinear
from stages.formats.scales import exponents_of, powers_of_two
from stages.models.model import Model, model_of, published_experts
from stages.models.sharding import Sharding
from stages.models.table import StoredTensor, WeightInfo
from stages.numerics.grids import MXFP4, Encoding
from stages.numerics.quantized import Quantized

GROUP = MXFP4.group


@dataclass(frozen=True)
class Mxfp4Folder(HuggingFace):
    name = method = "mxfp4"

    def holds(self, encoding: Encoding) -> bool:
        return encoding == MXFP4

    def check(self, store: Store) -> None:
        super().check(store)
        model = model_of(store)
        if not model.family.keeps_experts_stacked:
            raise UserError(
                "Engines read export=mxfp4 only for models that are published so, "
                f"and no {model.text_type}."
            )
        experts = {info for info in model.table.weights if info.kind == "expert"}
        if published_experts(store).keys() != experts:
            raise UserError(
                "export=mxfp4 quantizes all experts, and nothing else. "
                "Use 'quant.exclude=[*self_attn*]'."
            )

    def misfit(self, store: Store, sharding: Sharding) -> str | None:
        """Refuses no layout: engines give each rank whole groups, and pad the last one's share."""
        return None

    def unstacked(
        self, stored: StoredTensor, encoding: Encoding, model: Model
    ) -> Sequence[StoredTensor]:
        """Keeps the experts in one stack, which the base class would split or refuse."""
        return [stored]

    def pack(self, weight: Quantized, name: str, model: Model) -> dict[str, Entry]:
        blocks = paired(weight.parts["codes"]).reshape(*MXFP4.scale_shape(weight.shape), GROUP // 2)
        return {"weight_blocks": blocks, "weight_scales": exponents_of(weight.parts["scales"])}

    def describe(
        self, linears: Sequence[ListedLinear], store: Store, to: Destination
    ) -> dict[str, Any]:
        # These are of OpenAI's models. `check` has refused other families and other choices.
        floats = [
            "model.layers.*.self_attn",
            "model.layers.*.mlp.router",
            "model.embed_tokens",
            "lm_head",
        ]
        return {"quant_method": self.method, "modules_to_not_convert": floats}

    @classmethod
    def published(cls, source: Source, model: Model) -> Mapping[WeightInfo, Encoding]:
        """The encodings that a plan assumes when it has the config and no weight files."""
        return {info: MXFP4 for info in model.table.weights if info.kind == "expert"}

    @classmethod
    def unpack(cls, linear: StoredLinear, source: Source) -> Quantized | None:
        if not linear.has("weight_blocks"):
            return None
        stored = linear.stored
        rows, columns = linear.shape
        groups = columns // GROUP

        def take_expert(suffix: str, shape: tuple[int, ...]) -> Entry:
            # The float stack is [experts, inputs, outputs], and `linear.take` would expect that
            # order. These have outputs before inputs. `stored.groups` has an item for each expert.
            stacked_shape = (len(stored.groups), *shape)
            stacked = linear.tensors.take(f"{stored.tensor}_{suffix}", stacked_shape, ("uint8",))
            return stacked.narrow(0, linear.expert, 1)

        pairs = take_expert("blocks", (rows, groups, GROUP // 2)).reshape(rows, columns // 2)
        exponents = take_expert("scales", (rows, groups)).reshape(rows, groups)
        return Quantized(MXFP4, {"codes": unpaired(pairs), "scales": powers_of_two(exponents)})
