"""model.dequantize, on sources that are packed here from their formats' descriptions."""

from pathlib import Path

import pytest
import torch
from reference import unpacked
from safetensors.torch import load_file
from support import (
    copied,
    edit_json,
    edit_tensors,
    manifest,
    read_json,
    refusal,
    relative,
    run,
    succeeds,
)
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

BLOCK = 64  # some layers have 48 or 96 rows, so their last blocks are short


def as_floats(folder="model"):
    out = run(
        "recipe=convert",
        "export=hf",
        "dtype=float32",
        f"model.path={folder}",
        "model.dequantize=true",
        output="floats",
    )
    assert "quantization_config" not in read_json(out / "config.json")
    return load_file(out / "model.safetensors")


def block_fp8(source, exponents=False):
    """Writes ./model, and returns the floats that its quantized tensors stand for."""
    floats, generator = {}, torch.Generator().manual_seed(0)

    def quantize(tensors):
        for name in [
            n
            for n, t in tensors.items()
            if t.ndim > 1 and "layers" in n and "_proj" in n and "vis" not in n
        ]:
            *_, rows, columns = shape = tensors[name].shape
            powers = torch.randint(
                -11, -8, (*shape[:-2], -(-rows // BLOCK), -(-columns // BLOCK)), generator=generator
            )
            scales = powers.float().exp2() * (1 if exponents else 1.3)
            steps = scales.repeat_interleave(BLOCK, -2).repeat_interleave(BLOCK, -1)[
                ..., :rows, :columns
            ]
            tensors[name] = (tensors[name] / steps).clamp(-448, 448).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale_inv"] = (powers + 127).byte() if exponents else scales
            floats[name] = tensors[name].float() * steps

    edit_tensors(copied(source) / "model.safetensors", quantize)
    config = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [BLOCK, BLOCK],
    }
    edit_json("model/config.json", quantization_config=config)
    return floats


@pytest.mark.parametrize(
    ("model_type", "exponents"),
    [("deepseek_v3", False), ("qwen3_moe", True), ("llama4_text", False)],
)
def test_block_fp8(shrunk, model_type, exponents):
    expected = block_fp8(shrunk(model_type), exponents)
    tensors = as_floats()
    assert tensors.keys() == load_file(shrunk(model_type) / "model.safetensors").keys()
    assert all(tensors[name].equal(value) for name, value in expected.items())


@pytest.mark.further
def test_block_fp8_becomes_gptq_only_when_asked(shrunk, data, scored):
    block_fp8(shrunk("deepseek_v3"))
    job = "recipe=gptq", "quant.group_size=32", "model.path=model", *data, *scored
    assert "model.dequantize=true" in refusal(*job)
    out = run(*job, "model.dequantize=true")
    assert read_json(out / "config.json")["quantization_config"]["bits"] == 4
    succeeds("verify", out, "--against", "model")
    again = run("recipe=evaluate", f"model.path={out}", *scored, output="again")
    assert manifest(again)["metrics"]["kl"] == pytest.approx(
        manifest(out)["metrics"]["kl"], rel=0.01
    )
    Path("model/model.safetensors").unlink()  # as a Hub model is before its download
    assert "model.dequantize=true" in refusal(*job)


def test_mxfp4_experts_are_what_transformers_unpacks(shrunk):
    expected, generator = {}, torch.Generator().manual_seed(0)

    def pack(tensors):
        for name in [name for name, tensor in tensors.items() if tensor.ndim == 3]:
            experts, inputs, outputs = tensors.pop(name).shape
            blocks = torch.randint(
                256, (experts, outputs, inputs // 32, 16), generator=generator
            ).byte()
            scales = torch.randint(118, 122, blocks.shape[:3], generator=generator).byte()
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            expected[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)

    edit_tensors(copied(shrunk("gpt_oss")) / "model.safetensors", pack)
    edit_json("model/config.json", quantization_config={"quant_method": "mxfp4"})
    assert "model.dequantize=true" in refusal("recipe=fp8", "model.path=model")
    tensors = as_floats()
    assert len(expected) == 8 and all(
        tensors[name].equal(value) for name, value in expected.items()
    )
    out = run("recipe=convert", "export=mxfp4", "model.path=model")
    before, after = (load_file(folder / "model.safetensors") for folder in (Path("model"), out))
    assert before.keys() == after.keys() and all(
        after[name].equal(value) for name, value in before.items()
    )


def test_gpt_osss_integer_experts_lie_as_vllm_takes_them(shrunk):
    job = "recipe=gptq", "quant.effort=round", "quant.bits=8", "export=compressed_tensors"
    out = run(*job, f"model.path={shrunk('gpt_oss')}")
    succeeds("verify", out, "--against", shrunk("gpt_oss"))
    before, after = (load_file(folder / "model.safetensors") for folder in (shrunk("gpt_oss"), out))
    assert not any("experts" in name and "shape" in name for name in after)
    for stacked, own in (("gate_up_proj", "w13"), ("down_proj", "w2")):
        words, scales = (
            after[f"model.layers.1.mlp.experts.2.{own}_weight_{part}"]
            for part in ("packed", "scale")
        )
        values = (words.view(torch.uint8) - 128.0).unflatten(1, (scales.shape[1], -1)) * scales[
            ..., None
        ]
        assert (
            relative(
                values.flatten(1), before[f"model.layers.1.mlp.experts.{stacked}"][2].T.float()
            )
            < 0.02
        )


def test_int4_is_what_compressed_tensors_unpacks(shrunk):
    scheme = "recipe=gptq", "quant.effort=round", "quant.group_size=32", "export=compressed_tensors"
    out = run(*scheme, f"model.path={shrunk('glm4_moe')}")
    tensors, (expected, _) = as_floats(out), unpacked(out)
    assert tensors.keys() == expected.keys() and all(
        tensors[n].equal(t.float()) for n, t in expected.items()
    )


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_floats_of_a_finer_dtype_pass_verify_against_their_quantized_source(tiny, dtype):
    source = run("recipe=fp8", f"model.path={tiny()}", output="source")
    job = "recipe=convert", "export=hf", "model.dequantize=true", f"dtype={dtype}"
    succeeds("verify", run(*job, f"model.path={source}"), "--against", source)
