"""model.adapter, against PEFT's own merge."""

from pathlib import Path

import pairs
import pytest
import torch
import transformers
from gguf_models import gguf_model
from support import (
    IDS,
    command,
    edit_json,
    edit_tensors,
    manifest,
    pretrained,
    provenance,
    read_json,
    refusal,
    relative,
    run,
    succeeds,
    write_adapter,
)

from stages.families.demo import write_byte_tokenizer

EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


def merged(base):
    return run(
        "recipe=convert",
        "export=hf",
        "dtype=float32",
        f"model.path={base}",
        "model.adapter=adapter",
    )


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        (
            "llama",
            {
                "target_modules": "all-linear",
                "rank_pattern": {"up_proj": 2},
                "alpha_pattern": {"1.mlp.up_proj": 3},
            },
        ),
        ("llama", {"use_dora": True, "use_rslora": True}),
        (
            "llama",
            {"target_modules": ["embed_tokens", "lm_head"], "modules_to_save": ["model.norm"]},
        ),
        ("gpt2", {"target_modules": ["c_attn", "c_fc"], "fan_in_fan_out": True, "lora_bias": True}),
        ("phi3", {"target_modules": ["qkv_proj"]}),
        ("mixtral", {"target_parameters": EXPERTS}),
        ("qwen3_moe", {"target_parameters": [f"0.{EXPERTS[0]}", f"1.{EXPERTS[1]}"]}),
        ("gpt_oss", {"target_parameters": EXPERTS[::-1]}),
    ],
)
def test_a_merged_adapter_gives_the_logits_of_pefts_merge(shrunk, model_type, options):
    base = shrunk(model_type)
    expected = write_adapter(base, **options).merge_and_unload()(IDS[:2]).logits
    assert relative(pretrained(base)(IDS[:2]).logits, expected) > 0.01
    assert relative(pretrained(merged(base))(IDS[:2]).logits, expected) < 1e-4


def test_a_changed_embedding_leaves_its_tied_head_as_it_was_in_training(tiny):
    expected = write_adapter(tiny("qwen2"), target_modules=["embed_tokens"])(IDS[:2]).logits
    out = merged(tiny("qwen2"))
    assert relative(pretrained(out)(IDS[:2]).logits, expected) < 1e-4
    assert "which were tied" in manifest(out)["warnings"][0]


@pytest.mark.parametrize("model_type", ["llama", "olmo3"])
def test_added_tokens_come_with_their_tokenizer(shrunk, model_type):
    model = write_adapter(
        shrunk(model_type), vocab=330, modules_to_save=["embed_tokens", "lm_head"]
    )
    write_byte_tokenizer(Path("adapter"))
    out = merged(shrunk(model_type))
    assert relative(pretrained(out)(IDS[:2] + 70).logits, model(IDS[:2] + 70).logits) < 1e-4
    assert read_json(out / "config.json")["vocab_size"] == 330 and (out / "tokenizer.json").exists()


def test_an_output_is_checked_against_the_merged_model(tiny, scored):
    write_adapter(tiny(), lora_alpha=64)
    out = run("recipe=fp8", f"model.path={tiny()}", "model.adapter=adapter", *scored)
    succeeds("verify", out, "--against", tiny())
    again = run("recipe=evaluate", f"model.path={out}", *scored, output="again")
    assert manifest(again)["metrics"]["kl"] == pytest.approx(
        manifest(out)["metrics"]["kl"], rel=0.01
    )


def test_what_cannot_be_merged_is_refused(tiny):
    write_adapter(tiny())
    job = "recipe=fp8", "model.adapter=adapter"
    assert "where the model needs" in refusal(*job, f"model.path={tiny('qwen3')}")
    assert "which the model does not have" in refusal(*job, f"model.path={tiny('gpt2')}")
    assert "model.dequantize=true" in refusal(
        *job, f"model.path={run('recipe=fp8', f'model.path={tiny()}')}"
    )
    edit_tensors("adapter/adapter_model.safetensors", lambda tensors: tensors.popitem())
    assert "lacks lora_A or lora_B" in refusal(*job, f"model.path={tiny()}")
    edit_json("adapter/adapter_config.json", init_lora_weights="astra")
    assert "init_lora_weights astra" in refusal(*job, f"model.path={tiny()}")


@pytest.mark.parametrize(
    ("model_type", "options", "lost"),
    [
        ("llama", {}, "layers.2."),
        ("llama", {"target_modules": r".*\.(q|up)_proj"}, "layers.0.mlp"),
        ("llama", {"target_modules": "all-linear", "exclude_modules": ["k_proj"]}, "down_proj"),
        ("llama", {"layers_to_transform": [1, 3], "layers_pattern": "layers"}, "layers.3."),
        ("llama", {"modules_to_save": ["lm_head"]}, "lm_head"),
        ("llama", {"modules_to_save": ["input_layernorm"]}, "layers.1.input"),
        ("llama", {"target_modules": ["q_proj", "embed_tokens"]}, "embed_tokens"),
        ("llama", {"trainable_token_indices": [3, 4]}, "trainable_tokens"),
        ("qwen3_moe", {"target_parameters": EXPERTS}, "layers.1.mlp.experts.base_layer"),
    ],
)
@pytest.mark.further
def test_an_adapter_that_lacks_what_its_config_trains_is_refused(shrunk, model_type, options, lost):
    write_adapter(shrunk(model_type), **options)
    job = "plan", "recipe=fp8", f"model.path={shrunk(model_type)}", "model.adapter=adapter"
    succeeds(*job)
    edit_tensors(
        "adapter/adapter_model.safetensors",
        lambda each: [each.pop(k) for k in list(each) if lost in k],
    )
    assert "Save the adapter again" in command(*job).err


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("tied", "vocab", "options"),
    [
        (False, None, {"trainable_token_indices": [5, 9]}),
        (False, None, {"trainable_token_indices": {"embed_tokens": [5], "lm_head": [7, 9]}}),
        (True, None, {"trainable_token_indices": [5, 9]}),
        (True, None, {"trainable_token_indices": {"embed_tokens": [3, 4], "lm_head": [5, 6]}}),
        (True, 330, {"trainable_token_indices": list(range(320, 330))}),
        (False, 330, {"trainable_token_indices": list(range(320, 330))}),
        (True, 330, {}),
        (True, 330, {"modules_to_save": ["embed_tokens"]}),
        (True, None, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        (True, 330, {"target_modules": ["q_proj", "embed_tokens"], "ensure_weight_tying": True}),
    ],
)
@pytest.mark.further
def test_each_way_of_saving_new_tokens_gives_the_logits_of_the_trained_model(
    shrunk, tied, vocab, options
):
    base, ids = shrunk("llama", tie_word_embeddings=tied), torch.arange(vocab or 320).view(10, -1)
    expected = write_adapter(base, vocab, **options)(ids).logits
    assert relative(pretrained(merged(base))(ids).logits, expected) < 1e-4


def test_an_adapter_of_the_text_only_class_fits_the_whole_model(shrunk):
    base = shrunk("gemma3", tie_word_embeddings=False)
    whole = pairs.loaded(base, dtype=torch.float32)
    text = transformers.Gemma3ForCausalLM(whole.config.text_config)
    text.model, text.lm_head = whole.model.language_model, whole.lm_head
    expected = write_adapter(text, modules_to_save=["embed_tokens", "lm_head"])(IDS[:2]).logits
    assert relative(pairs.loaded(merged(base))(IDS[:2]).logits, expected) < 1e-4


def test_an_adapter_under_a_towers_older_names_is_merged(shrunk):
    def as_before(tensors):
        for key in list(tensors):
            old = key.replace(".model.model.", ".model.").replace(
                "language_model.", "language_model.model."
            )
            tensors[old.replace("vision_tower.", "vision_tower.vision_model.")] = tensors.pop(key)

    expected = (
        write_adapter(pairs.loaded(shrunk("gemma3"), dtype=torch.float32))
        .merge_and_unload()
        .state_dict()
    )
    edit_tensors("adapter/adapter_model.safetensors", as_before)
    found = pairs.loaded(merged(shrunk("gemma3"))).state_dict()
    assert all(torch.allclose(found[key], each, atol=1e-6) for key, each in expected.items())


@pytest.mark.parametrize(("recipe", "word"), [("rotate", "rotated"), ("smooth", "smoothed")])
def test_an_adapter_fits_a_transformed_model_only_if_it_was_trained_on_that(
    tiny, data, recipe, word
):
    base = tiny(num_hidden_layers=1)
    first = run(
        f"recipe={recipe}",
        f"model.path={base}",
        *data * (recipe == "smooth"),
        "evaluate.enabled=false",
        output="first",
    )
    second = run("recipe=convert", "export=hf", f"model.path={first}", output="second")
    write_adapter(base)
    for each in (first, second):
        assert f"is {word}" in refusal("recipe=fp8", f"model.path={each}", "model.adapter=adapter")
    expected = write_adapter(second)(IDS[:2]).logits
    assert relative(pretrained(merged(second))(IDS[:2]).logits, expected) < 1e-4


def test_a_merged_adapter_is_known_to_the_outputs_of_its_output(tiny):
    write_adapter(tiny(), lora_alpha=64)
    Path("adapter").rename("lr=1e-4")
    first = run(
        "recipe=convert",
        "export=hf",
        "dtype=float32",
        f"model.path={tiny()}",
        "model.adapter=./lr=1e-4",
    )
    second = run("recipe=fp8", f"model.path={first}", output="second")
    assert provenance(second)["adapters"] == [str(Path("lr=1e-4").absolute())]
    for output, source in ((first, tiny()), (second, tiny()), (second, first)):
        succeeds("verify", output, "--against", source)


def test_a_head_that_an_adapter_unties_is_untied_under_lfm2s_own_key_too():
    edit_json((base := gguf_model("lfm2")) / "config.json", tie_embedding=True)
    write_adapter(base, modules_to_save=["lm_head"])
    output = run(
        "recipe=convert",
        "export=hf",
        "engine=transformers",
        "model.path=model",
        "model.adapter=adapter",
    )
    assert not pretrained(output).config.tie_word_embeddings
