"""Models that have no declaration, against transformers."""

import json
from pathlib import Path

import pytest
import torch
from families import CALIBRATION, TEST
from PIL import Image
from reference import divergence
from safetensors.torch import load_file
from support import (
    ROOT,
    SHARED,
    command,
    copied,
    edit_json,
    edit_tensors,
    manifest,
    needs_shared,
    provenance,
    read_json,
    refusal,
    run,
    succeeds,
    write_ids,
)
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor

GPTQ = "recipe=gptq", "quant.group_size=32", "export=compressed_tensors"
TYPES = [
    "llama", "mixtral", "qwen3_moe", "qwen3_next", "qwen3_5_text", "glm4_moe", "deepseek_v3",
    "gemma3_text",
    "gemma4_text", "phi3", "olmo3", "smollm3", "gpt_oss",
]  # fmt: skip


@pytest.fixture
def texts():
    write_ids(Path("data.jsonl"), CALIBRATION), write_ids(Path("test.jsonl"), TEST)
    return (
        "data.path=data.jsonl",
        "data.seq_len=48",
        "evaluate.path=test.jsonl",
        "evaluate.seq_len=48",
    )


@pytest.mark.parametrize("model_type", TYPES)
@pytest.mark.quick("llama", "deepseek_v3")
def test_the_reported_kl_is_transformers_and_below_plain_rounding(shrunk, texts, model_type):
    source, scores = shrunk(model_type), {}
    for name, recipe in {"fp8": ["recipe=fp8"], "gptq": GPTQ}.items():
        out = run(*recipe, f"model.path={source}", *texts, output=name)
        scores[name] = manifest(out)["metrics"]["kl"]
        assert scores[name] == pytest.approx(divergence(out, source, TEST), rel=0.05)
        succeeds("verify", out, "--against", source)
    rounded = run(*GPTQ, "quant.effort=round", f"model.path={source}")
    assert scores["fp8"] < scores["gptq"] < divergence(rounded, source, TEST)


@pytest.mark.parametrize(
    ("model_type", "words"),
    [
        ("qwen3_next", "recipe=w8a8"),
        ("olmo3", "recipe=fp8 quant=fp8_static kv=fp8 export=fp8"),
        ("deepseek_v3", "recipe=gptq quant.group_size=32 quant.effort=fast"),
    ],
)
@pytest.mark.further
def test_other_schemes_and_formats_read_back_to_the_same_score(shrunk, texts, model_type, words):
    out = run(*words.split(), f"model.path={shrunk(model_type)}", *texts)
    again = run("recipe=evaluate", f"model.path={out}", *texts, output="again")
    assert manifest(again)["metrics"]["kl"] == pytest.approx(
        manifest(out)["metrics"]["kl"], rel=0.01
    )
    succeeds("verify", out, "--against", shrunk(model_type))


def test_routers_gates_and_convolutions_stay_float_and_are_listed(shrunk):
    summary = succeeds("run", "recipe=fp8", f"model.path={shrunk('qwen3_next')}", "output=out")
    tensors, ignored = (
        load_file("out/model.safetensors"),
        read_json("out/config.json")["quantization_config"]["ignore"],
    )
    for inner in (
        "mlp.gate",
        "mlp.shared_expert_gate",
        "linear_attn.in_proj_ba",
        "linear_attn.conv1d",
    ):
        assert tensors[f"model.layers.0.{inner}.weight"].dtype == torch.bfloat16
        assert inner in summary and (f"model.layers.0.{inner}" in ignored or "conv1d" in inner)
    assert tensors["model.layers.0.linear_attn.in_proj_qkvz.weight"].dtype == torch.float8_e4m3fn


def test_a_layer_that_groups_do_not_divide_stays_float(shrunk):
    out = run(
        *GPTQ, "quant.group_size=64", "quant.effort=round", f"model.path={shrunk('deepseek_v3')}"
    )
    name = "model.layers.0.self_attn.kv_b_proj"  # 32 inputs
    assert name in provenance(out)["floats"]["its inputs do not fill whole groups"]
    assert name in read_json(out / "config.json")["quantization_config"]["ignore"]
    assert "quant.group_size=32 fits" in manifest(out)["warnings"][0]


def test_what_engines_fuse_gets_one_scheme(shrunk):
    message = refusal(
        "recipe=fp8", f"model.path={shrunk('deepseek_v3')}", "quant.exclude=[*q_a_proj]"
    )
    assert "leaves out model.layers.0.self_attn.kv_a_proj_with_mqa" in message


def with_drafting_layer(folder):
    """It is a copy of the last layer."""

    def add(tensors):
        tensors |= {
            name.replace(".3.", ".4.", 1): t.clone()
            for name, t in tensors.items()
            if "layers.3." in name
        }
        tensors["model.layers.4.eh_proj.weight"] = torch.ones(128, 256, dtype=torch.bfloat16)
        tensors["model.layers.2.mlp.gate.e_score_correction_bias"] = torch.rand(4)

    edit_tensors(copied(folder) / "model.safetensors", add)


@pytest.mark.parametrize("job", ["recipe=fp8", "recipe=gptq quant.effort=round"])
def test_a_drafting_layer_is_quantized_as_the_last_layer_is(shrunk, job):
    with_drafting_layer(shrunk("deepseek_v3"))
    out = run(*job.split(), "model.path=model")
    after = load_file(out / "model.safetensors")
    last, drafting = (
        {n[15:]: t for n, t in after.items() if n.startswith(f"model.layers.{i}.")} for i in (3, 4)
    )
    assert drafting.pop("eh_proj.weight").dtype == torch.bfloat16 and drafting.keys() == last.keys()
    assert all(drafting[name].float().equal(value.float()) for name, value in last.items())
    succeeds("verify", out, "--against", "model")


def test_an_excluded_drafting_layer_and_finer_dtypes_are_copied(shrunk):
    with_drafting_layer(shrunk("deepseek_v3"))
    out = run("recipe=fp8", "model.path=model", "quant.exclude=[model.layers.4.*]")
    before, after = load_file("model/model.safetensors"), load_file(out / "model.safetensors")
    kept = [name for name in before if "layers.4." in name or "correction_bias" in name]
    assert len(kept) > 20 and all(
        after[n].dtype == before[n].dtype and after[n].equal(before[n]) for n in kept
    )
    assert (
        "model.layers.4.self_attn.o_proj"
        in read_json(out / "config.json")["quantization_config"]["ignore"]
    )


@pytest.mark.parametrize("model_type", ["gemma3", "idefics3"])
@pytest.mark.quick("idefics3")
def test_a_vision_tower_is_copied_and_transformers_loads_the_result(shrunk, texts, model_type):
    copied(shrunk(model_type))
    Path("model/preprocessor_config.json").write_text("{}")
    out = run(*GPTQ, "quant.effort=fast", "model.path=model", *texts)
    assert (out / "preprocessor_config.json").exists()
    exact, model = (
        AutoModelForImageTextToText.from_pretrained(each, dtype=torch.float32)
        for each in ("model", out)
    )
    tower = {name: value for name, value in exact.state_dict().items() if "vision" in name}
    assert tower and all(model.state_dict()[name].equal(value) for name, value in tower.items())
    (
        model(input_ids=TEST[:1]),
        torch.nn.Module.float(model),
    )  # the first call decompresses, in 5.17 to bfloat16
    with torch.no_grad():
        p, q = (each(input_ids=TEST).logits.log_softmax(-1) for each in (exact, model))
    assert float((p.exp() * (p - q)).sum(-1).mean()) == pytest.approx(
        manifest(out)["metrics"]["kl"], rel=0.05
    )


@pytest.mark.parametrize("recipe", ["trtllm", "calibration_stats", "int8_kv_params", "kv_scales"])
def test_what_needs_roles_is_refused_as_our_limit(shrunk, data, recipe):
    message = refusal(f"recipe={recipe}", f"model.path={shrunk('olmo3')}", *data)
    assert "our limit" in message and "recipe=fp8, gptq and w8a8" in message


def test_latent_attention_has_no_kv_scales(shrunk, data):
    assert "Use kv=none" in refusal(
        "recipe=fp8", "kv=fp8", f"model.path={shrunk('deepseek_v3')}", *data
    )


def test_verify_compares_the_weights_and_the_config(shrunk):
    out = run("recipe=fp8", f"model.path={shrunk('olmo3')}")
    (out / "quantkiln.json").unlink()
    edit_json(out / "config.json", sliding_window=16)
    edit_tensors(
        out / "model.safetensors", lambda t: t["model.layers.1.mlp.up_proj.weight_scale"].mul_(4)
    )
    result = command("verify", out, "--against", shrunk("olmo3")).out
    assert "sliding_window as 16" in result and "layers.1.mlp.up_proj.weight is not" in result


def test_a_config_alone_is_planned():
    AutoConfig.for_model("qwen3_moe", num_hidden_layers=2, dtype="bfloat16").save_pretrained(
        "model"
    )
    plan = json.loads(succeeds("plan", "recipe=gptq", "model.path=model", "--json"))
    floats = plan["checkpoints"]["."]["provenance"]["floats"]
    assert floats == {"a router": ["model.layers.0.mlp.gate", "model.layers.1.mlp.gate"]}
    assert plan["bytes"] == pytest.approx(
        2 * 2 * 151936 * 2048 + 2 * 128 * 3 * 768 * 2048 * 0.53, rel=0.02
    )


@pytest.mark.slow
@needs_shared
def test_a_real_vision_language_model_sees_better_than_plain_rounding_does():
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    job = "recipe=gptq", "quant.group_size=64", "export=compressed_tensors", f"model.path={name}"
    text = (
        f"data.path={SHARED / 'data/wikitext-2/valid.txt'}",
        "data.samples=16",
        "data.shuffle=false",
    )
    solved, rounded = (
        run(*job, *text, output="solved"),
        run(*job, "quant.effort=round", output="rounded"),
    )
    processor = AutoProcessor.from_pretrained(solved, do_image_splitting=False)
    chat = [
        {
            "role": "user",
            "content": [{"type": "image"}, {"type": "text", "text": "Describe this picture."}],
        }
    ]
    prompt = processor.apply_chat_template(chat, add_generation_prompt=True)
    inputs = processor(
        text=prompt,
        images=[Image.open(ROOT / "docs/sweep.png").convert("RGB")],
        return_tensors="pt",
    )
    exact, *others = (
        AutoModelForImageTextToText.from_pretrained(f, dtype=torch.float32)
        for f in (name, solved, rounded)
    )
    answered = exact.generate(**inputs, max_new_tokens=48, min_new_tokens=48, do_sample=False)
    with torch.no_grad():
        p, *qs = (
            m(input_ids=answered, pixel_values=inputs["pixel_values"])
            .logits[0, -49:-1]
            .log_softmax(-1)
            for m in (exact, *others)
        )
    scores = [float((p.exp() * (p - q)).sum(-1).mean()) for q in qs]
    print(f"KL on the answer, solved and rounded: {scores}")
    assert scores[0] < scores[1]
