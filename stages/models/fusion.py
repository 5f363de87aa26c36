"""What engines make of a linear layer, by its name in transformers. Read from vLLM 0.35."""

from __future__ import annotations

import re

_PARTS = {
    "q": ("q_proj", "query"),
    "k": ("k_proj", "key"),
    "v": ("v_proj", "value"),
    "out": ("o_proj", "out_proj"),
    "gate": ("gate_proj", "w1"),
    "up": ("up_proj", "w3"),
    "down": ("down_proj", "w2"),
}
PART_OF = {leaf: part for part, leaves in _PARTS.items() for leaf in leaves}

# Siblings that run as one layer, by part or by name. Only the complete set is fused.
FUSED = {
    "qkv_proj": ("q", "k", "v"),
    "gate_up_proj": ("gate", "up"),
    "fused_qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa"),
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
    "in_proj_ba": ("in_proj_b", "in_proj_a"),
}

# The axis of [outputs, inputs] that tensor parallelism splits.
SPLIT_AXIS = {
    "q": 0,
    "k": 0,
    "v": 0,
    "gate": 0,
    "up": 0,
    "qkv_proj": 0,
    "gate_up_proj": 0,
    "out": 1,
    "down": 1,
}

ROUTER = re.compile(r"(^|\.)(router|gate)(\.|$)")

# These have an output for each head or state, and steer a recurrence or a mixture. They are tiny and delicate.
GATE = re.compile(r"shared_expert_gate|in_proj_(a|b|ba)|(a|b|x|dt|weights)_proj|[if]gate_preact")
FEWEST_OUTPUTS = 16  # a layer with fewer is a gate, whatever its name
