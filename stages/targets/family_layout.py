"""What a format with a layout of its own asks of a family: where each of its weights goes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, ClassVar, Literal

from pipeline.errors import UserError
from stages.models.model import Model
from stages.models.table import WeightInfo
from stages.targets.layout import Places, Spot, TargetTensor, To, places_of, spot_of, target_tensors

Config = dict[str, Any]


class FamilyLayout:
    """Says where a family's weights go in one engine's files.

    In its methods, `config` is transformers' config of the language model. A weight's *place* is
    a `To`: its tensor's name in the files, and the transforms on the way there.
    """

    engine: ClassVar[str]  # whose layout it is
    model_type: ClassVar[str]  # that the files are read back as
    # Whether the files have a tensor for the head. A tied one is written only if it is "required".
    # With "never", a model whose head is not tied is refused.
    head: ClassVar[Literal["optional", "required", "never"]] = "optional"
    ropes: ClassVar[tuple[str, ...]]  # the values of `rope_type` that the engine has for the family
    drafts: ClassVar[bool] = False  # the layers that draft further tokens go in too

    def fits(self, config: Any) -> bool:
        """Whether this is the one for that config, where a family has several GGUF layouts."""
        return True

    def outside(self, config: Any) -> Places:
        """Returns the places of the weights outside the layers."""
        raise NotImplementedError

    def inside(self, config: Any) -> Places:
        """Returns the places of a layer's weights."""
        raise NotImplementedError

    def unlisted(self, info: WeightInfo, spot: Spot) -> To:
        """Returns the place of a weight that neither `outside` nor `inside` lists."""
        raise NotImplementedError

    def full_name(self, name: str, layer: int | None) -> str:
        """Returns a place's name in the file. `layer` is None outside the layers."""
        raise NotImplementedError

    def tensors(self, model: Model, config: Any, is_tied: bool) -> tuple[TargetTensor, ...]:
        """Returns the tensors that the files hold of the language model."""
        if model.table.head is None:
            raise UserError(
                f"{model.folder} has no head that predicts tokens, which {self.engine} needs. "
                "Use another export."
            )
        if self.head == "never" and not is_tied:
            raise UserError(
                f"{self.engine} has no place for a {config.model_type}'s own head. "
                "Use another export."
            )
        return tuple(target_tensors(self._placed(model, config, is_tied)))

    def _placed(
        self, model: Model, config: Any, is_tied: bool
    ) -> Iterator[tuple[WeightInfo, Spot, To]]:
        """Yields each weight that is written, once for each place that it goes to."""
        table = model.table
        outside = self.outside(config)
        inside = self.inside(config)
        leaves_head_out = is_tied and self.head != "required"
        for info in table.weights:
            spot = spot_of(model, info)
            if spot is None or (info is table.head and leaves_head_out):
                continue
            is_of_drafter = (spot.layer or 0) >= table.sizes.layers
            if is_of_drafter and not self.drafts:
                continue
            places = outside if spot.layer is None else inside
            destinations = places_of(spot, places) or [self.unlisted(info, spot)]
            for to in destinations:
                yield info, spot, To(self.full_name(to.name, spot.layer), *to.transforms)
