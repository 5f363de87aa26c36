"""A LoRA adapter as PEFT saves it."""

from __future__ import annotations

import re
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

CONFIG, WEIGHTS = "adapter_config.json", ("adapter_model.safetensors", "adapter_model.bin")
_PART = re.compile(r"(.+)\.lora_(?:(?:embedding_)?([AB])(?:\.weight)?|B\.(bias)|(magnitude)_vector(?:\.weight)?)")
_UNMERGEABLE = ("layer_replication", "alora_invocation_tokens", "trainable_token_indices", "use_qalora", "arrow_config")
_KEEPS_THE_BASE = ("true", "false", "none", "gaussian", "eva", "orthogonal")  # values of init_lora_weights


@dataclass(frozen=True)
class Adapter:
    folder: Path
    files: tuple[Path, ...]
    config: Mapping[str, Any]
    updates: Mapping[str, Mapping[str, Entry]]  # by module: A and B, and perhaps bias and magnitude, in float32
    replacements: Mapping[str, Entry]  # tensors that were trained whole

    def scale(self, module: str, rank: int) -> float:
        with reading(self.folder / CONFIG, "Restore the adapter's own file."):
            patterns = (self.config.get("alpha_pattern") or {}).items()
            matches = (alpha for key, alpha in patterns if re.fullmatch(rf"(.*\.)?({key})", module))
            return float(
                next(matches, self.config["lora_alpha"]) / (rank**0.5 if self.config.get("use_rslora") else rank)
            )


def read_adapter(folder: Path) -> Adapter:
    weights = next((folder / name for name in WEIGHTS if (folder / name).is_file()), None)
    if weights is None or not (folder / CONFIG).is_file():
        raise UserError(f"model.adapter={folder} must hold {CONFIG}, and {listed(WEIGHTS)}.")
    config = read_json(folder / CONFIG)
    features = [key for key in _UNMERGEABLE if config.get(key)]
    if config.get("peft_type") != "LORA":
        features.append(f"peft_type {config.get('peft_type')}")
    if str(start := config.get("init_lora_weights")).lower() not in _KEEPS_THE_BASE:
        features.append(f"init_lora_weights {start}")
    if features:
        raise UserError(
            f"{folder} uses {listed(features, 'and')}, and model.adapter merges plain LoRA and DoRA only. "
            "Merge it with PEFT, and name the result in model.path."
        )
    updates: dict[str, dict[str, Entry]] = defaultdict(dict)
    replacements = {}
    for key, entry in open_weights(weights).items():
        name = key.removeprefix("base_model.model.")
        if match := _PART.fullmatch(name):
            updates[match[1]][match[2] or match[3] or match[4]] = finite(entry, key, torch.float32)
        elif ".original_module." not in name:  # the untrained copy of a module that was trained whole
            replacements[re.sub(r"\.(base_layer|modules_to_save)\.", ".", name)] = entry
    if halves := [module for module, parts in updates.items() if not {"A", "B"} <= parts.keys()]:
        raise UserError(f"{weights} lacks lora_A or lora_B for {halves[0]}. Save the adapter again.")
    if not updates and not replacements:
        raise UserError(f"{weights} holds no tensor. Save the adapter again, with all its shards gathered.")
    return Adapter(folder, (folder / CONFIG, weights), config, dict(updates), replacements)
