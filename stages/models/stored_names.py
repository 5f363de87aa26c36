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

    key: str  # in the model's state dict
    converter: Any = None  # transformers' WeightConverter, if loading does more than rename it
    pattern: str | None = None  # the one of the converter's `source_patterns` that it matches

    @property
    def operations(self) -> list[str]:
        """The class names of the converter's operations."""
        if not self.converter:
            return []
        return [type(operation).__name__ for operation in self.converter.operations]


class StoredNames:
    """Maps names between a checkpoint and one model's `state`, by transformers' own rules."""

    def __init__(self, model: Any) -> None:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightConverter, WeightRenaming

        self.model = model
        self.state = model.state_dict()
        rules = get_model_conversion_mapping(model)
        self._renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        self._converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        self._by_pattern: dict[str, Any] = {}
        for converter in self._converters:
            for pattern in converter.source_patterns:
                self._by_pattern[pattern] = converter

    def target(self, name: str) -> Target:
        """Says where a stored tensor goes. Its key is not in `state` if no module takes it."""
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
        """Runs the targets' one converter on their stored values, and gives its results by key."""
        converter = deepcopy(targets[0].converter)
        key = targets[0].key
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
        """Whether transformers loads a checkpoint that lacks the key without complaint."""
        return _matches_any(key, self.model._keys_to_ignore_on_load_missing)

    def may_be_unused(self, key: str) -> bool:
        """Whether transformers expects that no module takes the key."""
        return _matches_any(key, self.model._keys_to_ignore_on_load_unexpected)

    def stays_float32(self, key: str) -> bool:
        return _matches_any(key, self.model._keep_in_fp32_modules_strict)


def _matches_any(key: str, patterns: Iterable[str] | None) -> bool:
    return any(re.search(pattern, key) for pattern in patterns or ())
