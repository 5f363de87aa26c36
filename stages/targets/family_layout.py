"""What the formats with a layout of their own ask of a family: where each of its weights goes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, ClassVar, Literal

from pipeline.errors import UserError
from stages.models.model import Model
from stages.models.table import WeightInfo
from stages.targets.layout import Places, Spot, TargetTensor, To, places_of, spot_of, target_tensors

Config = dict[str, Any]


class FamilyLayout:
    """In its methods, `config` is transformers' config of the language model."""

    engine: ClassVar[str]  # whose layout it is
    model_type: ClassVar[str]  # that the files are read back as
    head: ClassVar[Literal["optional", "required", "never"]] = (
        "optional"  # a tensor of its own, if it is tied
    )
    ropes: ClassVar[tuple[str, ...]]  # the kinds of RoPE that the engine has for the family
    drafts: ClassVar[bool] = False  # the layers that draft further tokens go in too

    def fits(self, config: Any) -> bool:
        return True

    def outside(self, config: Any) -> Places:
        """For the weights outside the layers."""
        raise NotImplementedError

    def inside(self, config: Any) -> Places:
        """For those of a layer."""
        raise NotImplementedError

    def unlisted(self, info: WeightInfo, spot: Spot) -> To:
        """The place of a weight that neither lists."""
        raise NotImplementedError

    def full_name(self, name: str, layer: int | None) -> str:
        raise NotImplementedError

    def tensors(self, model: Model, config: Any, is_tied: bool) -> tuple[TargetTensor, ...]:
        """Of the language model."""
        if model.table.head is None:
            raise UserError(
                f"{model.folder} has no head that predicts tokens, which {self.engine} needs. Use another export."
            )
        if self.head == "never" and not is_tied:
            raise UserError(
                f"{self.engine} has no place for a {config.model_type}'s own head. Use another export."
            )
        return tuple(target_tensors(self._placed(model, config, is_tied)))

    def _placed(
        self, model: Model, config: Any, is_tied: bool
    ) -> Iterator[tuple[WeightInfo, Spot, To]]:
        table, outside, inside = model.table, self.outside(config), self.inside(config)
        leaves_head_out = is_tied and self.head != "required"
        for info in table.weights:
            spot = spot_of(model, info)
            if not spot or (info is table.head and leaves_head_out):
                continue
            if (spot.layer or 0) >= table.sizes.layers and not self.drafts:
                continue
            for to in places_of(spot, outside if spot.layer is None else inside) or [
                self.unlisted(info, spot)
            ]:
                yield info, spot, To(self.full_name(to.name, spot.layer), *to.transforms)
