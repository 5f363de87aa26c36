"""A LoRA adapter as PEFT saves it.

This reads it, and `models/merging.py` merges it. A linear layer's weight W becomes
W + scale * B @ A, with A [rank, inputs] and B [outputs, rank]. DoRA then rescales each row so that
its norm is that row's `magnitude`.
"""

from __future__ import annotations

import re
import shlex
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.entry import Entry
from pipeline.errors import UserError, listed, reading
from pipeline.files import read_json
from pipeline.lazy import torch
from stages.sources.weights import finite, open_weights

CONFIG = "adapter_config.json"
WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
# The name of a tensor that is one part of a module's update.
_PART = re.compile(
    r"(?P<module>.+)\.lora_(?:"
    r"(?:embedding_)?(?P<factor>[AB])(?:\.weight)?"
    r"|B\.(?P<bias>bias)"
    r"|(?P<magnitude>magnitude)_vector(?:\.weight)?"
    r")"
)
_TRAINED_ROWS = ".token_adapter.trainable_tokens_delta"  # after the name of their module
# What PEFT puts into the name of a tensor whose module it has wrapped.
_WRAPPER = re.compile(r"\.(token_adapter\.)?(base_layer|modules_to_save)\.")
_UNMERGEABLE = ("layer_replication", "alora_invocation_tokens", "use_qalora", "arrow_config")
# The values of init_lora_weights that leave the base model's weights as they are.
_KEEPS_THE_BASE = ("true", "false", "none", "gaussian", "eva", "orthogonal")
_MLX_KEYS = ("lora_parameters", "fine_tune_type")


@dataclass(frozen=True)
class Adapter:
    """An adapter's config, and its tensors by what they do to the base model."""

    folder: Path
    files: tuple[Path, ...]
    config: Mapping[str, Any]
    # By module: A and B, and perhaps bias and magnitude, in float32.
    updates: Mapping[str, Mapping[str, Entry]]
    # By name: the tensors that were trained whole, as PEFT's `modules_to_save` are.
    replacements: Mapping[str, Entry]
    # By module, for PEFT's `trainable_token_indices`: the token ids, and the rows that replace
    # theirs. Despite "delta" in their name in the file, the rows are not added.
    tokens: Mapping[str, tuple[list[int], Entry]]

    def targets(self, module: str) -> bool:
        """Whether its config gives the module a LoRA, by PEFT's rules."""
        if _is_named(module, self.config.get("exclude_modules")) or self.saves(module):
            return False
        wanted = self.config.get("target_modules")
        layers = self.config.get("layers_to_transform")
        # The choice of layers holds neither for a regular expression nor for a module's full name.
        if isinstance(wanted, str) or layers in (None, []) or module in (wanted or ()):
            return _is_named(module, wanted)
        layer = self._layer_of(module)
        if not _is_named(module, wanted) or layer is None:
            return False
        return layer in layers if type(layers) is list else layer == layers

    def _layer_of(self, module: str) -> int | None:
        """Returns the number in a module's name that follows the name of a list of layers."""
        list_names = self.config.get("layers_pattern") or r"[^.]*"
        if not isinstance(list_names, str):
            list_names = "|".join(list_names)
        match = re.search(rf"(?:^|\.)(?:{list_names})\.(\d+)\.", module)
        return int(match[1]) if match else None

    def saves(self, module: str) -> bool:
        """Whether its config has the module trained whole, alone or as a part of another."""
        saved_names = self.config.get("modules_to_save") or ()
        return any(f".{name}." in f".{module}." for name in saved_names)

    def scale(self, module: str, rank: int) -> float:
        """Returns the factor of a module's B @ A: alpha / rank, or rsLoRA's alpha / sqrt(rank)."""
        with reading(self.folder / CONFIG, "Restore the adapter's own file."):
            alphas = (self.config.get("alpha_pattern") or {}).items()
            alpha = self.config["lora_alpha"]
            for pattern, module_alpha in alphas:
                if re.fullmatch(rf"(.*\.)?({pattern})", module):
                    alpha = module_alpha
                    break
            divisor = rank**0.5 if self.config.get("use_rslora") else rank
            return float(alpha / divisor)


def _is_named(module: str, patterns: str | list[str] | None) -> bool:
    """Whether a module's name matches a regular expression, or ends in one of a list of names."""
    if isinstance(patterns, str):
        return bool(re.fullmatch(patterns, module))
    return any(f".{module}".endswith(f".{ending}") for ending in patterns or ())


def refuse_mlx_adapter(folder: Path) -> None:
    """Refuses an adapter of mlx-lm, whose config file has the same name as PEFT's."""
    if not (folder / CONFIG).is_file():
        return
    config = read_json(folder / CONFIG)
    if any(key in config for key in _MLX_KEYS):
        raise UserError(
            f"{folder} is an adapter of mlx-lm, and model.adapter merges PEFT's. Merge it with "
            f"`mlx_lm.fuse --model BASE --adapter-path {shlex.quote(str(folder))} --dequantize`, "
            "and name the result in model.path."
        )


def read_adapter(folder: Path) -> Adapter:
    """Opens an adapter lazily, and refuses one that is incomplete or cannot be merged."""
    refuse_mlx_adapter(folder)
    weights = _weights_file(folder)
    if weights is None or not (folder / CONFIG).is_file():
        raise UserError(f"model.adapter={folder} must hold {CONFIG}, and {listed(WEIGHTS)}.")
    config = read_json(folder / CONFIG)
    _refuse_unmergeable(folder, config)

    updates: dict[str, dict[str, Entry]] = defaultdict(dict)
    replacements = {}
    tokens = {}
    token_ids = config.get("trainable_token_indices")
    for key, entry in open_weights(weights).items():
        name = key.removeprefix("base_model.model.")
        if match := _PART.fullmatch(name):
            part = match["factor"] or match["bias"] or match["magnitude"]
            updates[match["module"]][part] = finite(entry, key, torch.float32)
        elif name.endswith(_TRAINED_ROWS):
            module = name.removesuffix(_TRAINED_ROWS)
            id_lists = _token_ids_of(module, token_ids)
            if id_lists:  # or else it is the copy that a tied head has
                tokens[module] = (id_lists[0], entry)
        elif ".original_module." in name:
            continue  # the untrained copy of a module that was trained whole
        else:
            replacements[_WRAPPER.sub(".", name)] = entry

    adapter = Adapter(
        folder=folder,
        files=(folder / CONFIG, weights),
        config=config,
        updates=dict(updates),
        replacements=replacements,
        tokens=tokens,
    )
    _refuse_incomplete(adapter, weights)
    return adapter


def _weights_file(folder: Path) -> Path | None:
    for name in WEIGHTS:
        if (folder / name).is_file():
            return folder / name
    return None


def _refuse_unmergeable(folder: Path, config: Mapping[str, Any]) -> None:
    features = [key for key in _UNMERGEABLE if config.get(key)]
    if config.get("peft_type") != "LORA":
        features.append(f"peft_type {config.get('peft_type')}")
    initialization = config.get("init_lora_weights")
    if str(initialization).lower() not in _KEEPS_THE_BASE:
        features.append(f"init_lora_weights {initialization}")
    if features:
        raise UserError(
            f"{folder} uses {listed(features, 'and')}, "
            "and model.adapter merges plain LoRA and DoRA only. "
            "Merge it with PEFT, and name the result in model.path."
        )


def _token_ids_of(module: str, token_ids: Any) -> list[list[int]]:
    """Returns the lists of trained token ids that hold for a module.

    A config has either one list for all modules, or lists by the endings of modules' names.
    """
    if not isinstance(token_ids, dict):
        return [token_ids]
    return [ids for ending, ids in token_ids.items() if module.endswith(ending)]


def _refuse_incomplete(adapter: Adapter, weights: Path) -> None:
    for module, parts in adapter.updates.items():
        if "A" not in parts or "B" not in parts:
            raise UserError(
                f"{weights} lacks lora_A or lora_B for {module}. Save the adapter again."
            )
    if adapter.config.get("trainable_token_indices") and not adapter.tokens:
        raise UserError(
            f"{weights} lacks the trainable tokens that its config names. Save the adapter again."
        )
    if not adapter.updates and not adapter.replacements:
        raise UserError(
            f"{weights} holds no tensor. Save the adapter again, with all its shards gathered."
        )
