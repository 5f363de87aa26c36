"""A LoRA adapter as PEFT saves it."""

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

CONFIG, WEIGHTS = "adapter_config.json", ("adapter_model.safetensors", "adapter_model.bin")
_PART = re.compile(
    r"(.+)\.lora_(?:(?:embedding_)?([AB])(?:\.weight)?|B\.(bias)|(magnitude)_vector(?:\.weight)?)"
)
_UNMERGEABLE = ("layer_replication", "alora_invocation_tokens", "use_qalora", "arrow_config")
_KEEPS_THE_BASE = (
    "true",
    "false",
    "none",
    "gaussian",
    "eva",
    "orthogonal",
)  # values of init_lora_weights


@dataclass(frozen=True)
class Adapter:
    folder: Path
    files: tuple[Path, ...]
    config: Mapping[str, Any]
    updates: Mapping[
        str, Mapping[str, Entry]
    ]  # by module: A and B, and perhaps bias and magnitude, in float32
    replacements: Mapping[str, Entry]  # tensors that were trained whole
    tokens: Mapping[
        str, tuple[list[int], Entry]
    ]  # by module: the ids whose rows were trained, and those rows

    def targets(self, module: str) -> bool:
        """Whether its config gives the module a LoRA, by PEFT's rules."""
        config = self.config
        if _names(config.get("exclude_modules"), module) or self.saves(module):
            return False
        wanted, layers = config.get("target_modules"), config.get("layers_to_transform")
        if isinstance(wanted, str) or layers in (None, []) or module in (wanted or ()):
            return _names(wanted, module)
        lists = config.get("layers_pattern") or r"[^.]*"
        index = re.search(
            rf"(?:^|\.)(?:{lists if isinstance(lists, str) else '|'.join(lists)})\.(\d+)\.", module
        )
        return _names(wanted, module) and bool(
            index and int(index[1]) in (layers if type(layers) is list else [layers])
        )

    def saves(self, module: str) -> bool:
        """Whether its config has the module trained whole, alone or as a part of another."""
        return any(
            f".{each}." in f".{module}." for each in self.config.get("modules_to_save") or ()
        )

    def scale(self, module: str, rank: int) -> float:
        with reading(self.folder / CONFIG, "Restore the adapter's own file."):
            patterns = (self.config.get("alpha_pattern") or {}).items()
            matches = (alpha for key, alpha in patterns if re.fullmatch(rf"(.*\.)?({key})", module))
            return float(
                next(matches, self.config["lora_alpha"])
                / (rank**0.5 if self.config.get("use_rslora") else rank)
            )


def _names(patterns: str | list[str] | None, module: str) -> bool:
    if isinstance(patterns, str):
        return bool(re.fullmatch(patterns, module))
    return any(f".{module}".endswith(f".{each}") for each in patterns or ())


def refuse_mlx_adapter(folder: Path) -> None:
    if (folder / CONFIG).is_file() and read_json(folder / CONFIG).keys() & {
        "lora_parameters",
        "fine_tune_type",
    }:
        raise UserError(
            f"{folder} is an adapter of mlx-lm, and model.adapter merges PEFT's. Merge it with "
            f"`mlx_lm.fuse --model BASE --adapter-path {shlex.quote(str(folder))} --dequantize`, "
            "and name the result in model.path."
        )


def read_adapter(folder: Path) -> Adapter:
    refuse_mlx_adapter(folder)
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
    replacements, tokens, ids = {}, dict[str, Any](), config.get("trainable_token_indices")
    for key, entry in open_weights(weights).items():
        name = key.removeprefix("base_model.model.")
        if match := _PART.fullmatch(name):
            updates[match[1]][match[2] or match[3] or match[4]] = finite(entry, key, torch.float32)
        elif (module := name.removesuffix(".token_adapter.trainable_tokens_delta")) != name:
            own = (
                [each for end, each in ids.items() if module.endswith(end)]
                if isinstance(ids, dict)
                else [ids]
            )
            tokens |= (
                {module: (own[0], entry)} if own else {}
            )  # or else it is the copy that a tied head has
        elif (
            ".original_module." not in name
        ):  # the untrained copy of a module that was trained whole
            replacements[
                re.sub(r"\.(token_adapter\.)?(base_layer|modules_to_save)\.", ".", name)
            ] = entry
    if halves := [module for module, parts in updates.items() if not {"A", "B"} <= parts.keys()]:
        raise UserError(
            f"{weights} lacks lora_A or lora_B for {halves[0]}. Save the adapter again."
        )
    if ids and not tokens:
        raise UserError(
            f"{weights} lacks the trainable tokens that its config names. Save the adapter again."
        )
    if not updates and not replacements:
        raise UserError(
            f"{weights} holds no tensor. Save the adapter again, with all its shards gathered."
        )
    return Adapter(folder, (folder / CONFIG, weights), config, dict(updates), replacements, tokens)
