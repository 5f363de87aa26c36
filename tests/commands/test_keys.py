"""Every key is used, refused or warned of, and what the command line says wins."""

import json
import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support import (
    ROOT,
    command,
    copied,
    edit_tensors,
    manifest,
    refusal,
    run,
    succeeds,
    write_drafter,
    write_ids,
)

from pipeline.options import parameters
from pipeline.settings import Settings
from quantkiln.compose.job import compose
from quantkiln.compose.keys import flattened
from quantkiln.compose.overrides import parse

RECIPES = sorted(path.stem for path in ROOT.glob("recipes/*.yaml"))
# These say how a run goes or where things are, or give a permission.
NO_PART_OF_THE_RESULT = (
    *parameters(Settings),
    "stages",
    "model.path",
    "model.trust_remote_code",
    "data.cache_dir",
    "drafter.path",
)
# Another value, for a key that is not a switch or a number.
OTHER = {
    "dtype": "bfloat16",
    "data.samples": 1,
    "parallel.moe_tp": 4,
    "evaluate.max_kl": -1,  # smoothing alone meets 0
    "engine": "sglang",
    "model.revision": "v2",
    "model.adapter": "nowhere/",
    "model.gpu_arch": "sm80",
    "model.architecture": "{_target_:stages.families.mistral.Mixtral}",
    "model.family": "{_target_:stages.families.qwen2.Qwen2Family}",
    "export.like": "nowhere.gguf",
    "data.pictures": 1,
    "evaluate.pictures": 1,
    "parallel.embedding": "vocab",
    "data.path": "other.jsonl",
    "data.column": "other",
    "data.separator": "x",
    "data.name": "x",
    "data.split": "x",
    "data.files": "x",
    "evaluate.path": "other.jsonl",
    "evaluate.column": "x",
    "evaluate.separator": "x",
    "evaluate.reference": "x",
    "quant.effort": "fast",
    "quant.mode": "mxfp4",
    "quant.without": "[search]",
    "quant.exclude": "[*down_proj]",
    "quant.rules": "[{match:*down_proj,group_size:32}]",
    "quant.scale_precision": "float16",
    "quant.zero_range": "full",
    "quant.weights": "tensor",
    "quant.activations": "static",
    "quant.group_size": 64,
    "kv.dtype": "fp8",
    "export.gpu_arch": "sm90",
    "export.logits_dtype": "float16",
    "export.moe_renorm_mode": 0,
    "export.zero_points": "v2",
    "export.rotary_scaling": "{type:linear,factor:2.0}",
    "export.dense_context_fmha": "true",
    "export.weight_only_plugin": "false",
    "export.max_shard_gb": 0.0001,
    "scales.load_format": "npz",
    "scales.name": "other.json",
    "scales.model_type": "other",
    "smooth.alpha": 0.9,
    "quant.rotate": "values",
    "quant.negative_scales": "true",
    "quant.embedding": 8,
    "quant.type": "Q8_0",
    "rotate.what": "values",
    "budget.gb": 1,
    "budget.bits": 10,
    "budget.kl": 1,
}


def outcome(*words):
    result = command("run", *words, "output=out", "overwrite=true", "cache.dir=../cache")
    assert "HYDRA_FULL_ERROR" not in result.err, result.err
    if result.code:
        return result.err
    return [
        manifest("out")[part]
        for part in ("files", "commands", "metrics", "warnings", "checkpoints")
    ]


@pytest.mark.parametrize(
    "recipe",
    [pytest.param(each, marks=() if each == "fp8" else pytest.mark.slow) for each in RECIPES],
)
@pytest.mark.further
def test_no_key_is_ignored_in_silence(tiny, recipe):
    model = tiny(
        num_hidden_layers=1, num_key_value_heads=4, intermediate_size=256, dtype=torch.float32
    )
    ids = torch.randint(256, (2, 8, 64), generator=torch.Generator().manual_seed(0))
    write_ids(Path("ids.jsonl"), ids[0]), write_ids(Path("other.jsonl"), ids[1]), write_drafter()
    data = ["data.path=ids.jsonl", "data.samples=4", "data.seq_len=32"]
    if recipe in ("extract_kv_scales", "reshard"):
        model = run("recipe=trtllm", "kv=fp8", f"model.path={model}", *data, output="ranks")
    extra = {
        "convert": ["export=hf"],
        "ladder": ["sweep=null"],  # one point, in the output itself
        "fit": ["budget.bits=8.5"],
        "dbrx_int8kv": ["parallel.tp=2"],
        "kv_scales": ["parallel.tp=2"],
        "redrafter": ["drafter.path=drafter"],
        "evaluate": [
            "quant=w8a16",
            "evaluate.path=ids.jsonl",
            "evaluate.seq_len=32",
            "evaluate.samples=4",
        ],
    }
    job = [f"recipe={recipe}", f"model.path={model}", *extra.get(recipe, [])]
    without_samples = {"evaluate", "reference", "rotate"}
    if set(json.loads(succeeds("plan", *job, "--json"))["work"]) - without_samples:
        job += data
    usual, ignored = outcome(*job), []
    assert isinstance(usual, list), usual
    others = OTHER | {"evaluate.enabled": not manifest("out")["metrics"]}
    for key, value in flattened(compose(parse(job)).job.config).items():
        if (
            not f"{key}.".startswith(tuple(f"{each}." for each in NO_PART_OF_THE_RESULT))
            and "_target_" not in key
        ):
            other = (
                others[key]
                if key in others or isinstance(value, str | list)
                else not value
                if isinstance(value, bool)
                else 2 * (value or 1)
            )
            if other != value and outcome(*job, f"{key}={other}") == usual:
                ignored.append(key)
    assert not ignored


def test_a_recipes_own_keys_do_not_overrule_a_preset_of_the_command_line(tiny):
    Path("own.yaml").write_text("defaults: [gptq, _self_]\nquant: {bits: 4, group_size: 64}")
    job = "plan", "recipe=own.yaml", f"model.path={tiny()}"
    assert (
        "quant=w8a16 sets quant.bits=8, and the recipe sets 4" in command(*job, "quant=w8a16").err
    )
    succeeds(*job, "quant=w8a16", "quant.bits=8"), succeeds(*job, "quant=gptq")


def test_converting_to_rank_files_keeps_small_kv_scales(tiny, data):
    folder = run(
        "recipe=fp8", "quant=fp8_static", "kv=fp8", f"model.path={tiny(num_hidden_layers=1)}", *data
    )
    ranks = run("recipe=convert", "export=trtllm", f"model.path={folder}", output="ranks")
    before = max(
        load_file(folder / "model.safetensors")[f"model.layers.0.self_attn.{each}_scale"]
        for each in "kv"
    )
    assert (
        load_file(ranks / "rank0.safetensors")[
            "transformer.layers.0.attention.kv_cache_scaling_factor"
        ]
        == before
        < 1
    )


def test_what_each_pattern_matched_is_shown(tiny):
    model = tiny(num_hidden_layers=12, hidden_size=32, intermediate_size=32, num_attention_heads=2)
    job = (
        "recipe=fp8",
        "quant=w8a16",
        f"model.path={model}",
        "quant.exclude=[*layers.1*]",
        "quant.rules=[{match:*.2.mlp.down*,bits:4}]",
    )
    for text in (succeeds("plan", *job), succeeds("run", *job)):
        assert "(quant.exclude *layers.1*): model.layers.{1,10-11}.self_attn.q_proj" in text
        assert "*.2.mlp.down* matched model.layers.2.mlp.down_proj; 1 in all" in text


def test_a_tied_head_that_is_quantized_is_said_to_grow_the_output(tiny):
    job = "plan", "recipe=gptq", "export=compressed_tensors", "quant.head=true"
    assert "the output grows" in succeeds(*job, f"model.path={tiny('qwen2')}")
    assert "the output grows" not in succeeds(*job, f"model.path={tiny()}")


def test_a_recipe_that_hides_a_built_in_one_is_named(tiny):
    succeeds("copy", "fp8")
    assert f"recipes{os.sep}fp8.yaml is used in place of the built-in fp8" in succeeds(
        "plan", "recipe=fp8", f"model.path={tiny()}"
    )


def test_options_of_the_solver_are_refused_without_it(tiny):
    assert "need the solver" in refusal("recipe=fp8", f"model.path={tiny()}", "quant.damping=0.1")


def test_a_layer_that_saw_only_zeros_is_listed_and_gets_a_scale_that_float16_holds(tiny, data):
    def silence(tensors):
        tensors["model.layers.0.input_layernorm.weight"].zero_()

    edit_tensors(copied(tiny(num_hidden_layers=1)) / "model.safetensors", silence)
    out = run("recipe=fp8", "quant=fp8_static", "kv=fp8", "model.path=model", *data)
    assert manifest(out)["notes"]["unseen"] == [
        f"model.layers.0.self_attn.{each}_proj" for each in "qo"
    ]
    scales = [
        t
        for name, t in load_file(out / "model.safetensors").items()
        if name.endswith(("input_scale", "k_scale"))
    ]
    assert all(scale.half() > 1e-4 for scale in scales)
