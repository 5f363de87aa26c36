"""The fact that a load stage leaves in the store: which model its tensors belong to."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from pipeline.errors import UserError, reading
from pipeline.lazy import torch
from pipeline.store import Store
from stages.models.architecture import Architecture
from stages.models.spec import Module, Spec


@dataclass(frozen=True, eq=False)
class Model:
    architecture: Architecture
    spec: Spec
    dtype: torch.dtype
    folder: Path
    source_config: dict[str, Any] | None  # Hugging Face's; rank files of other tools come without one
    companions: tuple[Path, ...] = ()  # the tokenizer's files and the like, which go with every output
    trust_remote_code: bool = False
    is_demo: bool = False

    @property
    def config(self) -> dict[str, Any]:
        if self.source_config is None:
            raise UserError(
                f"{self.folder} does not say which Hugging Face model it was made from, and this job needs to know. "
                "Copy that model's config.json into it as source_config.json."
            )
        return self.source_config

    @cached_property
    def family_names(self) -> dict[Module, str]:
        """What the family's own files call each module, with experts apart where they can be."""
        places = self.architecture.places(self.spec, unstacked=range(self.spec.layers))
        return {module: place.name for place in places for module in place.modules}

    def tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        remedy = "Put the model's tokenizer files into that folder, or give rows of token ids."
        with reading(f"the tokenizer in {self.folder}", remedy):
            if not any(path.name.startswith(("tokenizer.", "vocab", "tokenizer_config")) for path in self.companions):
                raise ValueError("there is none")
            return AutoTokenizer.from_pretrained(
                self.folder, config=self.live_config(), trust_remote_code=self.trust_remote_code
            )

    def live_config(self) -> Any:
        from transformers import CONFIG_MAPPING, AutoConfig

        settings = self.architecture.runnable(self.config)
        settings.pop("quantization_config", None)
        with reading(
            f"the config in {self.folder}", "If the model brings its own code, set model.trust_remote_code=true."
        ):
            if settings["model_type"] in CONFIG_MAPPING:
                return CONFIG_MAPPING[settings["model_type"]].from_dict(settings)
            return AutoConfig.from_pretrained(self.folder, trust_remote_code=self.trust_remote_code)


def model_of(store: Store) -> Model:
    model: Model = store.fact("model", "load")
    return model


def whole_model_of(store: Store) -> Model:
    if "sharding" in store.facts:
        raise UserError("A stage that works on the whole model comes after shard. Name an earlier stage in its needs.")
    return model_of(store)
