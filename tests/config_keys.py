"""A tiny model of each family with one key of its config changed."""

import copy
import shutil
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch
import transformers
from gguf_models import MODELS, gguf_model, settings_of
from support import IDS, command, pretrained

TOKENS = IDS[:1, :40]
FAMILIES = list({model_type: name for name, (model_type, _) in reversed(MODELS.items())}.values())[
    ::-1
]
# Keys that transformers' shared code reads, whether or not a family declares them.
_SHARED = {"is_causal": False, "sliding_window": 8, "attention_chunk_size": 8, "head_dim": 8}
_OF_ROPE = {
    "partial_rotary_factor": 0.5,
    "attention_factor": 1.5,
    "beta_fast": 4.0,
    "truncate": False,
}
_OTHER_WORDS = {"silu": "relu", "rope": "nope", "nope": "rope"}
_NOT_OF_THE_MODEL = (
    "model_type",
    "transformers_version",
    "return_dict",
    "is_encoder_decoder",
    "tie_word_embeddings",
)


def _other(key, value):
    if isinstance(value, bool):
        return not value
    if isinstance(value, int | float):
        return 0.01 if "eps" in key else 2 * value or type(value)(1)
    if isinstance(value, str):
        return _OTHER_WORDS.get(value, "relu")
    return (value[::-1] or [0]) if isinstance(value, list) else 4


def _changed_ropes(rope, prefix):
    for key, value in (_OF_ROPE | rope).items():
        if isinstance(value, dict):
            yield from (
                (name, rope | {key: inner})
                for name, inner in _changed_ropes(value, f"{prefix}{key}.")
            )
        elif "rope_theta" in rope and key != "rope_type":
            yield prefix + key, rope | {key: _other(key, value) if key in rope else value}


@cache
def changes_of(name):
    """By the key that differs: what to give the config."""
    model_type, settings = MODELS[name][0], settings_of(name)
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(settings)).to_dict()
    keys = (
        key for key, value in config.items() if not (isinstance(value, dict) or key.startswith("_"))
    )
    changes = {key: {key: _other(key, config[key])} for key in keys if key not in _NOT_OF_THE_MODEL}
    changes |= {key: {key: value} for key, value in _SHARED.items() if not config.get(key)}
    ropes = _changed_ropes(config.get("rope_parameters") or {}, "rope_parameters.")
    return changes | {key: {"rope_parameters": rope} for key, rope in ropes}


def _log_probabilities(name, folder, **changes):
    shutil.rmtree(folder, ignore_errors=True)
    with torch.no_grad():
        model = pretrained(gguf_model(name, folder, **changes))
        return model(TOKENS, use_cache=False).logits[0].log_softmax(-1)


@cache
def _usual(name, **settings):
    return _log_probabilities(name, "usual", **settings)


def changed_model(name, key, **settings):
    """Writes ./model, and gives transformers' log-probabilities.

    None if it cannot run it, or gives what it gave.
    """
    usual = _usual(name, **settings)
    with suppress(Exception):
        found = _log_probabilities(name, "model", **settings | changes_of(name)[key])
        is_same = found.shape == usual.shape and torch.allclose(found, usual, atol=1e-5)
        return None if is_same or not found.isfinite().all() else found
    return None


def written(*words):
    """The output of ./model, or None if the job is refused with a message of ours."""
    result = command(
        "run", *words, "model.path=model", "output=out", "overwrite=true", "cache.enabled=false"
    )
    assert "HYDRA_FULL_ERROR" not in result.err, result.err
    return None if result.code else Path("out")
