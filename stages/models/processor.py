"""A vision model's own processor, which makes its inputs of a text and pictures."""

from __future__ import annotations

import importlib.util
import inspect
import sys
from collections.abc import Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from pipeline.context import Context
from pipeline.digest import digest_of, file_digest
from pipeline.errors import reading
from pipeline.files import read_json
from pipeline.lazy import torch
from stages.data.picture_plan import Sight
from stages.data.samples import PictureAmount
from stages.models.live import quietly
from stages.models.manifests import recorded
from stages.models.model import Model
from stages.sources.companions import PROCESSOR_CONFIGS

_COLOR_CHANNELS = 3


class ModelProcessor:
    """A model's processor, loaded for pictures alone and with Pillow.

    transformers' own loader wants torchvision, for videos.
    """

    def __init__(self, model: Model) -> None:
        self._model = model
        self._files = [
            model.companions[name] for name in PROCESSOR_CONFIGS if name in model.companions
        ]

    @cached_property
    def tokenizer(self) -> Any:
        return self._processor.tokenizer

    @cached_property
    def digest(self) -> str:
        return digest_of([file_digest(file) for file in self._files])

    def inputs(self, text: str, images: list[Any], may_tile: bool) -> dict[str, torch.Tensor]:
        """The model's inputs for one sample. Without `may_tile`, no picture is cut into tiles."""
        bos = self.tokenizer.bos_token
        has_bos = bos and text.startswith(bos)
        options = {"add_special_tokens": not has_bos, "return_tensors": "pt"}
        if not may_tile and hasattr(self._processor.image_processor, "do_image_splitting"):
            options["do_image_splitting"] = False
        with quietly():
            inputs = self._processor(text=[text], images=[images], **options)
        if not (inputs["input_ids"] == self._config.image_token_id).any():
            raise ValueError("its chat template leaves pictures out")
        tensors = {name: value for name, value in inputs.items() if torch.is_tensor(value)}
        tensors.pop("attention_mask", None)
        return tensors

    def amount_of(self, inputs: Mapping[str, torch.Tensor]) -> PictureAmount:
        """Counts the tokens, patches and bytes in one sample's inputs."""
        vision = self._config.vision_config
        pixels = inputs["pixel_values"]
        frames = getattr(vision, "temporal_patch_size", 1)
        patches = pixels.numel() // (_COLOR_CHANNELS * vision.patch_size**2 * frames)
        # A tower with a fixed image size takes tiles of that size, and attends within each.
        attended = patches
        if tile_side := getattr(vision, "image_size", None):
            attended = min(patches, (tile_side // vision.patch_size) ** 2)
        tokens = inputs["input_ids"].numel()
        return PictureAmount(
            count=1,
            all_tokens=tokens,
            longest=tokens,
            all_patches=patches,
            patches=patches,
            attended_patches=attended,
            pixel_bytes=pixels.nbytes,
        )

    @cached_property
    def _config(self) -> Any:
        return self._model.live_config()

    @cached_property
    def _processor(self) -> Any:
        from transformers.models.auto.image_processing_auto import AutoImageProcessor

        assert self._model.vision
        module, name = self._model.vision.processor
        tokenizer = self._model.tokenizer()
        with (
            reading(f"the processor in {self._model.folder}", "Restore the model's own files."),
            quietly(),
        ):
            usual = _processor_class(module, name)
            # transformers checks the class of each part. This subclass does not, so it takes None
            # for the parts that are left out, such as the video processor.
            unchecked = type(name, (usual,), {"check_argument_for_proper_class": lambda *_: None})
            parts = dict.fromkeys(usual.get_attributes())
            parts["tokenizer"] = tokenizer
            parts["image_processor"] = AutoImageProcessor.from_pretrained(
                self._files[-1].parent, backend="pil", trust_remote_code=False
            )
            saved = _settings_in(self._model.companions.get(PROCESSOR_CONFIGS[0]))
            accepted = inspect.signature(usual.__init__).parameters
            settings = {key: saved[key] for key in accepted if key in saved}
            return unchecked(**(settings | parts))


def _processor_class(family: str, name: str) -> Any:
    """Imports a family's processor class, even without torchvision.

    Its module may import a function from the family's torchvision image processor. The Pillow
    version has that function too, so it stands in for the other during the import.
    """
    package = f"transformers.models.{family}"
    for_torchvision = f"{package}.image_processing_{family}"
    for_pillow = f"{package}.image_processing_pil_{family}"
    has_pillow_version = importlib.util.find_spec(for_pillow)
    is_replaced = has_pillow_version and not importlib.util.find_spec("torchvision")
    if is_replaced:
        sys.modules[for_torchvision] = importlib.import_module(for_pillow)
    try:
        return getattr(importlib.import_module(f"{package}.processing_{family}"), name)
    finally:
        if is_replaced:
            del sys.modules[for_torchvision]


def _settings_in(file: Path | None) -> dict[str, Any]:
    return read_json(file) if file else {}


def sight_of(model: Model, ctx: Context) -> Sight:
    """Says what the model can do with pictures in this job."""
    if not model.table.stacks["tower"] or model.table.lacks_tower:
        return Sight()
    has_processor = model.vision and any(name in model.companions for name in PROCESSOR_CONFIGS)
    return Sight(
        has_tower=True,
        processor=ModelProcessor(model) if has_processor else None,
        is_written_blind=partial(_is_written_blind, ctx),
    )


def _is_written_blind(ctx: Context) -> bool:
    """Whether the job writes checkpoints, and leaves the tower out of each.

    The export stages fill `ctx.report.checkpoints` as they are planned, so the answer holds only
    once the plan is complete. That is why `Sight` gets a function.
    """
    written = [recorded(facts) for facts in ctx.report.checkpoints.values()]
    return bool(written) and all(provenance.is_blind for provenance in written)
