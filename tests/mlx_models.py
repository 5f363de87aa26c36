"""What the tests of MLX folders share, with mlx-lm and without."""

import json
import zlib
from pathlib import Path

from gguf_models import MODELS, gguf_model
from safetensors.torch import load_file
from support import read_json

ROUNDED = "recipe=mlx", "quant.effort=round", "evaluate.enabled=false"
FINGERPRINTS = Path(__file__).with_name(
    "mlx_fingerprints.json"
)  # of the folders that mlx-lm has confirmed
NAMES = list(MODELS)


def mlx_model(name, folder="model", **changes):
    """mlx-lm has no sliding window in Gemma 2."""
    return gguf_model(
        name, folder, **({"sliding_window": 512} if name == "gemma2" else {}) | changes
    )


# As the makers spell their configs: the keys that they have, and those of transformers 5 that they
# lack.
PUBLISHED_KEYS = {
    "granite4": (
        {"layer_types": ["mamba", "attention"], "rope_theta": 10000},
        "time_step_limit rope_parameters",
    ),
    "nemotron_h": (
        {"hybrid_override_pattern": "M-*", "num_hidden_layers": 3},
        "layers_block_type time_step_limit",
    ),
    "lfm2": (
        {"block_ff_dim": 96, "full_attn_idxs": [1], "rope_theta": 1e6},
        "layer_types intermediate_size rope_parameters",
    ),
}


def as_published(name):
    keys, lacking = PUBLISHED_KEYS[name]
    config = read_json(mlx_model(name) / "config.json")
    Path("model/config.json").write_text(
        json.dumps({k: config[k] for k in config if k not in lacking.split()} | keys)
    )
    return Path("model")


def fingerprint(folder):
    """A digest of the tensors' names and shapes and of the keys that we add, and a sum that any
    moved float moves.
    """
    tensors, config = (
        load_file(Path(folder) / "model.safetensors"),
        read_json(Path(folder) / "config.json"),
    )
    words = (
        "rope",
        "rotary",
        "model_type",
        "tie_word",
        "layer_types",
        "interval",
        "pattern",
        "global",
        "num_experts",
    )
    keys = {
        key: value
        for key, value in config.get("text_config", config).items()
        if any(map(key.count, words))
    }
    text = json.dumps(
        [keys, config["quantization"], {name: each.shape for name, each in tensors.items()}],
        sort_keys=True,
    )
    total = 0.0
    for name, tensor in tensors.items():
        if tensor.is_floating_point():
            values = tensor.double().flatten()
            total += float(
                values
                @ (values.new_ones(len(values)).cumsum(0) ** 1.5 + zlib.crc32(name.encode())).cos()
            )
    return [f"{zlib.crc32(text.encode()):08x}", round(total, 3)]
