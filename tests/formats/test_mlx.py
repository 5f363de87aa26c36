"""MLX folders, without mlx-lm. tests/engines has it confirm the fingerprints."""

import json
from pathlib import Path

import pytest
import torch
from gguf_models import published_gpt_oss
from mlx_models import (
    FINGERPRINTS,
    NAMES,
    PUBLISHED_KEYS,
    ROUNDED,
    as_published,
    fingerprint,
    mlx_model,
)
from safetensors.torch import load_file, save_file
from support import (
    IDS,
    command,
    edit_json,
    edit_tensors,
    pretrained,
    read_json,
    refusal,
    relative,
    run,
    succeeds,
    tensors_of,
)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.quick("qwen3_5_moe", "deepseek_v3", "gpt_oss", "gemma3", "nemotron_h")
def test_each_family_is_what_mlx_lm_has_confirmed(name):
    output = run(*ROUNDED, "quant.bits=8", f"model.path={mlx_model(name)}")
    assert fingerprint(output) == pytest.approx(read_json(FINGERPRINTS)[name], abs=0.05)


def test_a_row_is_one_stream_of_bits_and_rules_are_in_the_config():
    model = mlx_model("llama3")
    output = run(
        *ROUNDED, "quant.rules=[{match:*down_proj,bits:6,group_size:32}]", f"model.path={model}"
    )
    tensors, name = tensors_of(output / "model.safetensors"), "model.layers.1.mlp.down_proj"
    assert read_json(output / "config.json")["quantization"][name] == {
        "group_size": 32,
        "bits": 6,
        "mode": "affine",
    }
    bits = (tensors[f"{name}.weight"].view(torch.uint8)[..., None] >> torch.arange(8) & 1).flatten(
        1
    )
    codes = bits.unflatten(1, (-1, 32, 6)).float() @ torch.arange(6.0).exp2()
    values = codes * tensors[f"{name}.scales"][..., None] + tensors[f"{name}.biases"][..., None]
    assert (
        relative(values.flatten(1), load_file(model / "model.safetensors")[f"{name}.weight"]) < 0.03
    )
    assert (
        "mlx_lm"
        in succeeds("package", output, "upload") + (output.parent / "upload/README.md").read_text()
    )
    succeeds("verify", output, "--against", model)
    (output / "quantkiln.json").unlink()
    edit_tensors(output / "model.safetensors", lambda each: each[f"{name}.scales"].mul_(2))
    assert command("verify", output, "--against", model).code == 1


def test_a_budget_carries_published_experts_over(data):
    folder, _ = published_gpt_oss()
    output = run(
        "recipe=fit",
        "export=mlx",
        "budget.bits=8",
        "evaluate.enabled=false",
        f"model.path={folder}",
        *data,
    )
    before, after = (load_file(each / "model.safetensors") for each in (folder, output))
    name = "model.layers.0.mlp.experts.down_proj"
    assert after[f"{name}.weight"].view(torch.uint8).equal(before[f"{name}_blocks"].flatten(2))


def test_what_mlx_lm_would_compute_otherwise_is_refused():
    edit_json(mlx_model("qwen2") / "config.json", hidden_act="gelu")
    assert "hidden_act=silu" in refusal(*ROUNDED, "model.path=model")


@pytest.mark.parametrize("name", PUBLISHED_KEYS)
def test_the_sources_keys_are_kept_as_it_spells_them(name):
    written = (run(*ROUNDED, f"model.path={as_published(name)}") / "config.json").read_text()
    assert (
        PUBLISHED_KEYS[name][0].items() <= json.loads(written).items() and "Infinity" not in written
    )


def test_a_float_folder_that_mlx_lm_has_saved_is_read():
    model = mlx_model("qwen3_5_moe")
    output = run(*ROUNDED, "quant.exclude=[*.layers.*]", f"model.path={model}")
    tensors, source = (
        load_file(output / "model.safetensors"),
        load_file(model / "model.safetensors"),
    )
    tensors = {
        name: tensor
        for name, tensor in tensors.items()
        if not name.endswith((".scales", ".biases"))
    }
    tensors |= {
        f"language_model.{name}": source[name]
        for name in ("model.embed_tokens.weight", "lm_head.weight")
    }
    config = {
        key: value
        for key, value in read_json(output / "config.json").items()
        if "quantization" not in key
    }
    Path("fused").mkdir()
    save_file(tensors, "fused/model.safetensors", {"format": "mlx"})
    Path("fused/config.json").write_text(json.dumps(config))
    back = run("recipe=convert", "export=hf", "model.path=fused", output="back")
    assert relative(pretrained(back)(IDS).logits, pretrained(model)(IDS).logits) < 1e-5


@pytest.mark.parametrize("key", ["adapter", "path"])
def test_an_adapter_of_mlx_lm_is_refused_with_the_command_that_merges_it(tiny, key):
    Path("adapters").mkdir()
    Path("adapters/adapters.safetensors").touch()
    Path("adapters/adapter_config.json").write_text(
        json.dumps({"fine_tune_type": "lora", "lora_parameters": {}})
    )
    places = {"path": tiny()} | {key: "adapters"}
    assert "mlx_lm.fuse" in refusal(
        *ROUNDED, *(f"model.{key}={place}" for key, place in places.items())
    )
