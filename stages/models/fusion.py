"""What engines make of a linear layer, by its name in transformers. Read from vLLM 0.35."""

from __future__ import annotations

import re

# A layer's part, by the last word of its name.
PART_OF = {
    "q_proj": "q",
    "query": "q",
    "k_proj": "k",
    "key": "k",
    "v_proj": "v",
    "value": "v",
    "o_proj": "out",
    "out_proj": "out",
    "gate_proj": "gate",
    "w1": "gate",
    "up_proj": "up",
    "w3": "up",
    "down_proj": "down",
    "w2": "down",
}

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

# A mixture of experts' router. Many models name it `gate`, which is not the MLP's `gate_proj`.
ROUTER = re.compile(r"(^|\.)(router|gate)(\.|$)")

# Gating layers, which stay float. They have an output for each head or state, and steer a
# recurrence or a mixture. They are tiny and delicate. The MLP's `gate_proj` is not one of them.
GATE = re.compile(r"shared_expert_gate|in_proj_(a|b|ba)|(a|b|x|dt|weights)_proj|[if]gate_preact")
FEWEST_OUTPUTS = 16  # a layer with fewer is a gate, whatever its name
