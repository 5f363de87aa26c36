"""A check passes every sound output, and fails every damaged one."""

import shutil
from pathlib import Path

import pytest
import torch
from families import CALIBRATION
from safetensors.torch import load_file
from support import (
    command,
    copied,
    edit_json,
    edit_tensors,
    manifest,
    opened,
    read_json,
    run,
    succeeds,
    write_ids,
)

from stages.passes.weight_check import weight_problems

CT, RANKS = "export=compressed_tensors", "export=trtllm export.gpu_arch=sm80"
OUTPUTS = [
    "quant=gptq export=gptq",
    "quant=gptq quant.bits=8 quant.symmetric=false quant.desc_act=true quant.effort=fast "
    "export=gptq",
    f"quant=gptq quant.bits=3 quant.group_size=32 quant.effort=fast {CT}",
    "quant=gptq quant.symmetric=false quant.effort=round export=awq",
    f"quant=gptq quant.effort=round {RANKS}",
    f"quant=w4a16 {RANKS}",
    "quant=w8a16 export=modelopt",
    f"quant=w8a8 {CT} recipe=w8a8",
    f"quant=fp8_dynamic {CT}",
    "quant=fp8_static export=fp8",
    "quant=fp8_static export=trtllm",
    "quant=fp8_block export=fp8",
    "quant=nvfp4 quant.effort=round export=modelopt",
    f"quant=nvfp4 quant.effort=fast {CT}",
    f"quant=mxfp4 quant.effort=round {CT}",
]
SCALES = (
    "weight_scale",
    "weight_scale_inv",
    "weight_scale_2",
    "weight_global_scale",
    "scales",
    "per_channel_scale",
    "weights_scaling_factor",
)


@pytest.fixture
def small(tiny):
    return tiny(num_hidden_layers=1, hidden_size=128, intermediate_size=128, num_attention_heads=2)


def hostile(tensors, generator):
    for name, tensor in tensors.items():
        first, second = torch.randperm(len(tensor), generator=generator)[:2]
        tensor[first] = 0
        if tensor.ndim == 1:
            tensor[second] *= 1e-4
        elif "_proj" in name:
            tensor[second, first] = 30 * tensor.abs().max()


@pytest.mark.parametrize(("seed", "words"), list(enumerate(OUTPUTS)))
@pytest.mark.quick(
    "0-quant=gptq export=gptq",
    "9-quant=fp8_static export=fp8",
    "5-quant=w4a16 export=trtllm export.gpu_arch=sm80",
)
def test_a_sound_output_of_hostile_weights_passes(small, data, seed, words):
    edit_tensors(
        copied(small) / "model.safetensors",
        lambda t: hostile(t, torch.Generator().manual_seed(seed)),
    )
    succeeds(
        "verify",
        run("recipe=base", *words.split(), "model.path=model", *data),
        "--against",
        "model",
    )


@pytest.mark.parametrize(("seed", "words"), list(enumerate(OUTPUTS)))
@pytest.mark.quick(
    "0-quant=gptq export=gptq",
    "9-quant=fp8_static export=fp8",
    "5-quant=w4a16 export=trtllm export.gpu_arch=sm80",
)
def test_every_damage_to_the_weights_fails(small, data, seed, words):
    out = run(
        "recipe=base", *words.replace("recipe=w8a8", "").split(), f"model.path={small}", *data
    )
    (file,), source = out.glob("*.safetensors"), opened(small)
    sound, names = file.read_bytes(), sorted(load_file(file))

    def problems(change):
        file.write_bytes(sound)
        edit_tensors(file, change)
        return list(weight_problems(opened(out), source, {}, solved=True))

    def scaled(name, factor):
        def change(tensors):
            value = tensors[name]  # an exponent can be off only by a half or a double
            tensors[name] = (
                value + round(4 * factor - 4)
                if value.dtype == torch.uint8
                else (value.float() * factor).to(value.dtype)
            )

        return change

    def swapped(tensors):
        pair = ("mlp.fc", "mlp.gate") if "trtllm" in words else ("mlp.gate_proj", "mlp.up_proj")
        for name in (name for name in names if pair[0] in name):
            other = name.replace(*pair)
            tensors[name], tensors[other] = tensors[other], tensors[name]

    assert not problems(lambda _: None) and problems(swapped)
    kinds = [[name for name in names if name.endswith(f".{kind}")] for kind in SCALES]
    assert any(kinds)
    for name in (each[seed % len(each)] for each in kinds if each):
        assert problems(scaled(name, 1.25)) and problems(scaled(name, 0.75)), name


@pytest.mark.parametrize("bits", [2, 4])
@pytest.mark.quick("2")
def test_a_weight_that_the_solver_shrank_passes(shrunk, bits):
    source, ids = shrunk("gemma4_unified_text"), write_ids(Path("ids.jsonl"), CALIBRATION)
    job = (
        "recipe=gptq",
        f"quant.bits={bits}",
        "quant.group_size=32",
        f"data.path={ids}",
        "data.seq_len=48",
    )
    job += ("quant.without=[guard]",)  # which would hold the shrinking back
    out, name = run(*job, f"model.path={source}"), "model.layers.2.self_attn.o_proj.weight"
    stored, exact = (opened(each)[name].read().float() for each in (out, source))
    assert (stored * exact).sum() < 0.85 * exact.square().sum()
    succeeds("verify", out, "--against", source)


def test_verify_needs_no_manifest_to_find_wrong_scales(small):
    out = run("recipe=fp8", f"model.path={small}")
    (out / "quantkiln.json").unlink()
    edit_tensors(
        out / "model.safetensors",
        lambda t: [t[n].mul_(1.6) for n in t if n.endswith("weight_scale")],
    )
    assert "is not the source's tensor" in command("verify", out, "--against", small).out


def test_another_fine_tune_is_not_the_source(small, data):
    out, generator = (
        run("recipe=gptq", "quant.bits=8", f"model.path={small}", *data),
        torch.Generator().manual_seed(0),
    )

    def tuned(tensors):
        for tensor in (tensor for name, tensor in tensors.items() if "_proj" in name):
            tensor += 0.004 * torch.randn(tensor.shape, generator=generator)

    edit_tensors(copied(small) / "model.safetensors", tuned)
    assert command("verify", out, "--against", "model").code == 1 and succeeds(
        "verify", out, "--against", small
    )


@pytest.mark.parametrize(
    ("export", "changes"),
    [
        ("hf", {"rope_parameters": {"rope_type": "default", "rope_theta": 50000.0}}),
        ("hf", {"hidden_act": "gelu"}),
        ("hf", {"partial_rotary_factor": 0.5}),
        ("trtllm", {"rotary_scaling": None}),
        ("trtllm", {"rotary_base": 49000.0}),
    ],
)
def test_a_config_that_means_something_else_fails(tiny, export, changes):
    rope = {"rope_type": "yarn", "rope_theta": 50000.0, "factor": 2.0}
    edit_json(copied(tiny(num_hidden_layers=1)) / "config.json", rope_parameters=rope)
    out = run("recipe=base", f"export={export}", "model.path=model")
    (out / "quantkiln.json").unlink()
    succeeds("verify", out, "--against", "model")
    edit_json(out / "config.json", **changes)
    assert command("verify", out, "--against", "model").code == 1


def test_swapped_rank_files_miss_the_bound(small, scored):
    out = run("recipe=trtllm", f"model.path={small}", "parallel.tp=2")
    job = (
        "run",
        "recipe=evaluate",
        f"model.path={out}",
        *scored,
        "evaluate.max_kl=0.01",
        "overwrite=true",
    )
    succeeds(*job)
    for old, new in (("rank0", "spare"), ("rank1", "rank0"), ("spare", "rank1")):
        shutil.move(out / f"{old}.safetensors", out / f"{new}.safetensors")
    assert "above evaluate.max_kl" in command(*job).err
    (out / "quantkiln.json").unlink()
    assert "scored against itself" in command(*job).err


def test_a_bound_does_not_vouch_for_an_option_that_is_not_scored(small, scored):
    job = "run", "recipe=trtllm", f"model.path={small}", *scored, "evaluate.max_kl=0.01"
    result = command(*job, "export.rotary_scaling={type:linear,factor:8.0}")
    assert result.code == 1 and "leaves out the rotary_scaling" in result.err


def test_activations_that_float16_cannot_hold(small, data, scored):
    edit_tensors(
        copied(small) / "model.safetensors",
        lambda t: t["model.layers.0.post_attention_layernorm.weight"].mul_(2000),
    )
    job = "recipe=gptq", "model.path=model", *data, "dtype=float16"
    assert "overflows the model's dtype" in str(manifest(run(*job))["warnings"])
    result = command("run", *job, *scored, "evaluate.max_kl=100")
    assert result.code == 1 and "cannot vouch" in result.err


def test_a_narrower_dtype_is_scored(tiny, scored):
    out = run(
        "recipe=convert",
        "export=hf",
        "dtype=bfloat16",
        f"model.path={tiny(dtype=torch.float32)}",
        *scored,
    )
    assert (
        manifest(out)["metrics"]["kl"] > 0 and read_json(out / "config.json")["dtype"] == "bfloat16"
    )


def test_replay_gives_one_verdict(small):
    assert succeeds("replay", run("recipe=fp8", f"model.path={small}")).splitlines() == [
        "Identical: all 5 files."
    ]


def test_scoring_the_calibration_text_is_warned_of_once(small, data, scored):
    result = command("run", "recipe=fp8", "quant=fp8_static", f"model.path={small}", *data, *scored)
    assert (result.out + result.err).count("100% of the scored windows overlap") == 1
    Path("other.jsonl").write_text(str(list(range(64))))
    other = run(
        "recipe=fp8",
        "quant=fp8_static",
        f"model.path={small}",
        *data,
        "evaluate.path=other.jsonl",
        "evaluate.samples=1",
    )
    assert not manifest(other)["warnings"]
