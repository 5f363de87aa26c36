"""model.adapter, against PEFT's own merge."""

from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from support import IDS, edit_json, edit_tensors, manifest, pretrained, read_json, refusal, relative, run, succeeds

from stages.models.demo import write_byte_tokenizer

EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


def adapted(base, vocab=None, **options):
    """PEFT's model, with random values in all that it trains, saved as ./adapter."""
    torch.manual_seed(0)
    model = pretrained(base)
    if vocab:
        model.resize_token_embeddings(vocab, mean_resizing=False)
    model = get_peft_model(model, LoraConfig(**{"r": 4, "lora_alpha": 12, "target_modules": ["q_proj"]} | options))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn_like(parameter)
    model.save_pretrained("adapter")
    return model.eval().requires_grad_(False)


def merged(base):
    return run("recipe=convert", "export=hf", "dtype=float32", f"model.path={base}", "model.adapter=adapter")


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        (
            "llama",
            {"target_modules": "all-linear", "rank_pattern": {"up_proj": 2}, "alpha_pattern": {"1.mlp.up_proj": 3}},
        ),
        ("llama", {"use_dora": True, "use_rslora": True}),
        ("llama", {"target_modules": ["embed_tokens", "lm_head"], "modules_to_save": ["model.norm"]}),
        ("gpt2", {"target_modules": ["c_attn", "c_fc"], "fan_in_fan_out": True, "lora_bias": True}),
        ("phi3", {"target_modules": ["qkv_proj"]}),
        ("mixtral", {"target_parameters": EXPERTS}),
        ("qwen3_moe", {"target_parameters": [f"0.{EXPERTS[0]}", f"1.{EXPERTS[1]}"]}),
        ("gpt_oss", {"target_parameters": EXPERTS[::-1]}),
    ],
)
def test_a_merged_adapter_gives_the_logits_of_pefts_merge(shrunk, model_type, options):
    base = shrunk(model_type)
    expected = adapted(base, **options).merge_and_unload()(IDS[:2]).logits
    assert relative(pretrained(base)(IDS[:2]).logits, expected) > 0.01
    assert relative(pretrained(merged(base))(IDS[:2]).logits, expected) < 1e-4


def test_a_changed_embedding_leaves_its_tied_head_as_it_was_in_training(tiny):
    expected = adapted(tiny("qwen2"), target_modules=["embed_tokens"])(IDS[:2]).logits
    out = merged(tiny("qwen2"))
    assert relative(pretrained(out)(IDS[:2]).logits, expected) < 1e-4
    assert "which were tied" in manifest(out)["warnings"][0]


@pytest.mark.parametrize("model_type", ["llama", "olmo3"])
def test_added_tokens_come_with_their_tokenizer(shrunk, model_type):
    model = adapted(shrunk(model_type), vocab=330, modules_to_save=["embed_tokens", "lm_head"])
    write_byte_tokenizer(Path("adapter"))
    out = merged(shrunk(model_type))
    assert relative(pretrained(out)(IDS[:2] + 70).logits, model(IDS[:2] + 70).logits) < 1e-4
    assert read_json(out / "config.json")["vocab_size"] == 330 and (out / "tokenizer.json").exists()


def test_an_output_is_checked_against_the_merged_model(tiny, scored):
    adapted(tiny(), lora_alpha=64)
    out = run("recipe=fp8", f"model.path={tiny()}", "model.adapter=adapter", *scored)
    succeeds("verify", out, "--against", tiny())
    again = run("recipe=evaluate", f"model.path={out}", *scored, output="again")
    assert manifest(again)["metrics"]["kl"] == pytest.approx(manifest(out)["metrics"]["kl"], rel=0.01)


def test_what_cannot_be_merged_is_refused(tiny):
    adapted(tiny())
    job = "recipe=fp8", "model.adapter=adapter"
    assert "where the model needs" in refusal(*job, f"model.path={tiny('qwen3')}")
    assert "which the model does not have" in refusal(*job, f"model.path={tiny('gpt2')}")
    assert "model.dequantize=true" in refusal(*job, f"model.path={run('recipe=fp8', f'model.path={tiny()}')}")
    edit_tensors("adapter/adapter_model.safetensors", lambda tensors: tensors.popitem())
    assert "lacks lora_A or lora_B" in refusal(*job, f"model.path={tiny()}")
    edit_json("adapter/adapter_config.json", init_lora_weights="astra")
    assert "init_lora_weights astra" in refusal(*job, f"model.path={tiny()}")
