"""Sources that are published quantized, under their publishers' keys and tensor names."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from compressed_tensors.compressors import pack_to_int32
from safetensors.torch import load_file
from support import ROOT, copied, edit_json, edit_tensors, opened, read_json, refusal, run, succeeds
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

import quantkiln
from stages.models.model import encodings_of

KIMI = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "quantization_status": "compressed",
    "config_groups": {
        "group_0": {
            "targets": ["Linear"],
            "weights": {
                "num_bits": 4,
                "type": "int",
                "symmetric": True,
                "strategy": "group",
                "group_size": 32,
            },
        }
    },
    "ignore": [
        "lm_head",
        "re:.*self_attn.*",
        "re:.*shared_experts.*",
        r"re:.*mlp\.(gate|up|gate_up|down)_proj.*",
    ],
}
MISTRAL = {
    "quant_method": "fp8",
    "activation_scheme": "static",
    "weight_block_size": None,
    "modules_to_not_convert": ["model.vision_tower", "model.multi_modal_projector", "lm_head"],
}
DEEPSEEK = {
    "quant_method": "fp8",
    "activation_scheme": "dynamic",
    "scale_fmt": "ue8m0",
    "weight_block_size": [32, 32],
}
by_transformers = Fp8Dequantize(None)._dequantize_one


def published(source, pattern, pack):
    """Writes ./model.

    `pack` gives a weight's tensors by suffix, and the floats that they stand for.
    """
    floats = {}

    def change(tensors):
        torch.manual_seed(0)
        for name in [name for name in tensors if re.search(pattern, name)]:
            own, floats[name] = pack(name, tensors.pop(name).shape)
            tensors |= {
                name.removesuffix("weight") + suffix: value for suffix, value in own.items()
            }

    edit_tensors(copied(source) / "model.safetensors", change)
    return floats


def assert_reads_as(expected):
    out = run(
        "recipe=convert", "export=hf", "dtype=float32", "model.path=model", "model.dequantize=true"
    )
    assert not re.search("quantization_config|expert_dtype", (out / "config.json").read_text())
    tensors = load_file(out / "model.safetensors")
    assert len(expected) > 5
    for name, value in expected.items():
        torch.testing.assert_close(tensors[name], value, rtol=1e-6, atol=0)


def test_kimis_int4_experts_under_text_config(shrunk):
    def pack(_, shape):
        codes, scales = (
            torch.randint(-8, 8, shape, dtype=torch.int8),
            torch.rand(shape[0], shape[1] // 32).bfloat16(),
        )
        own = {
            "weight_packed": pack_to_int32(codes, 4),
            "weight_scale": scales,
            "weight_shape": torch.tensor(shape),
        }
        return own, codes * scales.float().repeat_interleave(32, 1)

    expected = published(shrunk("kimi_k25"), r"\.experts\.\d", pack)
    text = read_json("model/config.json")["text_config"] | {
        "model_type": "kimi_k2",
        "quantization_config": KIMI,
    }
    edit_json("model/config.json", text_config=text)
    assert_reads_as(expected)
    job = {
        "model.path": "model",
        "quant.effort": "round",
        "export": "compressed_tensors",
        "quant.group_size": 32,
    }
    size = quantkiln.plan("gptq", job).bytes
    Path("model/model.safetensors").unlink()  # as a Hub model is before its download
    assert quantkiln.plan("gptq", job).bytes == pytest.approx(size, rel=0.01)


def test_mistrals_fp8_without_blocks(shrunk):
    def pack(_, shape):
        codes, scale = torch.randn(shape).to(torch.float8_e4m3fn), (torch.rand(()) / 10).bfloat16()
        own = {
            "weight": codes,
            "weight_scale_inv": scale,
            "activation_scale": torch.ones((), dtype=torch.bfloat16),
        }
        return own, by_transformers(codes, scale, torch.float32)

    expected = published(shrunk("mistral3"), r"language_model.*_proj\.weight", pack)
    edit_json("model/config.json", quantization_config=MISTRAL)
    assert_reads_as(expected)


def test_deepseek_v4s_fp8_layers_and_fp4_experts(shrunk):
    def pack(name, shape):
        rows, columns = shape
        if ".experts." in name:
            codes, height = torch.randint(-128, 128, (rows, columns // 2), dtype=torch.int8), 1
        else:
            codes, height = torch.randn(shape).to(torch.float8_e4m3fn), 32
        scales = (
            torch.randint(120, 124, (rows // height, columns // 32))
            .byte()
            .view(torch.float8_e8m0fnu)
        )
        return {"weight": codes, "scale": scales}, by_transformers(codes, scales, torch.float32)

    source = shrunk("deepseek_v4", o_groups=2, o_lora_rank=32)
    expected = published(source, r"\.(w[123]|wq_[ab]|wo_[ab])\.weight", pack)
    edit_json("model/config.json", quantization_config=DEEPSEEK, expert_dtype="fp4")
    assert any("wo_a" in name for name in expected) and len(encodings_of(opened("model"))) == len(
        expected
    )
    assert_reads_as(expected)


def test_bitsandbytes_nf4_with_double_quantization(tiny):
    levels, inner = torch.linspace(-1, 1, 16) ** 3, torch.linspace(-1, 1, 256)

    def pack(_, shape):
        codes, count = torch.randint(16, (shape.numel(),)), shape.numel() // 64
        peaks, outer = torch.randint(256, (count,)), torch.rand(-(-count // 256)) / 10
        state = {"blocksize": 64, "shape": shape, "nested_blocksize": 256, "nested_offset": 0.25}
        own = {
            "weight": (16 * codes[::2] + codes[1::2]).byte()[:, None],
            "weight.absmax": peaks.byte(),
            "weight.quant_map": levels.clone(),
            "weight.nested_absmax": outer,
            "weight.nested_quant_map": inner.clone(),
            "weight.quant_state.bitsandbytes__nf4": torch.tensor(
                list(json.dumps(state).encode())
            ).byte(),
        }
        scales = inner[peaks] * outer[torch.arange(count) // 256] + 0.25
        return own, (levels[codes].view(-1, 64) * scales[:, None]).view(shape)

    expected = published(tiny(), r"_proj\.weight", pack)
    edit_json(
        "model/config.json",
        quantization_config={"quant_method": "bitsandbytes", "load_in_4bit": True},
    )
    assert "model.dequantize=true" in refusal("recipe=convert", "export=hf", "model.path=model")
    assert_reads_as(expected)


BY_BITSANDBYTES = """
import json, sys, torch, transformers
from bitsandbytes import functional
from safetensors.torch import save_file

config = transformers.BitsAndBytesConfig(**json.loads(sys.argv[2]))
model = transformers.AutoModelForCausalLM.from_pretrained(
    sys.argv[1], quantization_config=config, dtype=torch.float32
)
model.save_pretrained("model")
floats = {}
for name, weight in model.named_parameters():
    if weight.dtype == torch.int8:
        floats[name] = functional.int8_vectorwise_dequant(weight.data, weight.SCB)
    elif hasattr(weight, "quant_state"):
        floats[name] = functional.dequantize_4bit(weight.data, weight.quant_state)
floats = {name: (each.T if ".c_" in name else each).contiguous() for name, each in floats.items()}
save_file(floats, "floats")
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"load_in_8bit": True}),
        (
            "gpt2",
            {
                "load_in_4bit": True,
                "bnb_4bit_quant_type": "fp4",
                "bnb_4bit_quant_storage": "float32",
            },
        ),
        (
            "phi3",
            {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
        ),
    ],
)
def test_what_bitsandbytes_itself_saves(shrunk, family, settings):
    subprocess.run(
        ["make", ".engines/bitsandbytes/installed"], cwd=ROOT, check=True, capture_output=True
    )
    source = shrunk(
        family, **{"intermediate_size": 96} if family == "phi3" else {}
    )  # blocks then cross rows
    variables = os.environ | {"PYTHONPATH": str(ROOT / ".engines/bitsandbytes")}
    subprocess.run(
        [sys.executable, "-c", BY_BITSANDBYTES, source, json.dumps(settings)],
        env=variables,
        check=True,
    )
    assert_reads_as(load_file("floats"))
    succeeds("verify", "out", "--against", "model")
