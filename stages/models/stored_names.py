"""The way from a checkpoint's tensor names to transformers' own, and back.

transformers does not export these functions, so this is the one place that calls them.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

from pipeline.lazy import torch


@dataclass(frozen=True)
class Target:
    """Where a stored tensor goes."""

    key: str
    converter: Any = None  # if its values move too
    pattern: str | None = None  # the converter's source that it is

    @property
    def operations(self) -> list[str]:
        return [type(each).__name__ for each in self.converter.operations] if self.converter else []


class StoredNames:
    def __init__(self, model: Any) -> None:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightConverter, WeightRenaming

        self.model, self.state = model, model.state_dict()
        transforms = get_model_conversion_mapping(model)
        self._renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        self._converters = [each for each in transforms if isinstance(each, WeightConverter)]
        self._by_pattern = {
            pattern: each for each in self._converters for pattern in each.source_patterns
        }

    def target(self, name: str) -> Target:
        """Its key is not in `state` if no module takes the tensor."""
        from transformers.core_model_loading import rename_source_key

        prefix = self.model.base_model_prefix
        key, pattern = rename_source_key(
            name, self._renamings, self._converters, prefix, self.state
        )
        if key not in self.state and name in self.state:
            return Target(name)
        return Target(key, self._by_pattern.get(pattern), pattern)

    def saved(self, keys: Iterable[str]) -> dict[str, tuple[int, ...]]:
        """The names and shapes that `save_pretrained` gives those tensors."""
        from transformers.core_model_loading import revert_weight_conversion

        tensors = revert_weight_conversion(self.model, {key: self.state[key] for key in keys})
        return {name: tuple(tensor.shape) for name, tensor in tensors.items()}

    def converted(
        self, targets: Sequence[Target], values: Iterable[torch.Tensor]
    ) -> Mapping[str, torch.Tensor]:
        """What one converter makes of its sources."""
        converter, key = deepcopy(targets[0].converter), targets[0].key
        for target, value in zip(targets, values, strict=True):
            converter.add_tensor(key, key, target.pattern, value)
        results = converter.convert(key, model=self.model, config=self.model.config)
        return {
            name: value[0] if isinstance(value, list) else value for name, value in results.items()
        }

    def ties(self) -> dict[str, str]:
        """For each tied key, the one whose tensor it shares."""
        return dict(self.model.get_expanded_tied_weights_keys(all_submodels=True))

    def may_be_absent(self, key: str) -> bool:
        return any(
            re.search(each, key) for each in self.model._keys_to_ignore_on_load_missing or ()
        )

    def may_be_unused(self, key: str) -> bool:
        return any(
            re.search(each, key) for each in self.model._keys_to_ignore_on_load_unexpected or ()
        )

    def stays_float32(self, key: str) -> bool:
        return any(re.search(each, key) for each in self.model._keep_in_fp32_modules_strict or ())
