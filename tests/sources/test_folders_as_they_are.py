"""A model folder means what it means to transformers."""

import io
import json
import re
from base64 import b64encode
from pathlib import Path

import huggingface_hub
import pytest
import sentencepiece
import torch
import transformers
from gguf_models import vision_model
from safetensors.torch import load_file
from support import (
    IDS,
    copied,
    digests,
    edit_tensors,
    manifest,
    pretrained,
    read_json,
    refusal,
    relative,
    run,
    succeeds,
)

from stages.data.shipped import some_prose


@pytest.fixture
def small(tiny):
    return tiny(num_hidden_layers=1)


def weights_from(model, output="out"):
    return digests(run("recipe=fp8", f"model.path={model}", output=output))["model.safetensors"]


def test_an_adapter_beside_the_weights_is_not_dropped(small):
    (copied(small) / "adapter_config.json").write_text("{}")
    assert "model.adapter" in refusal("recipe=fp8", "model.path=model")


@pytest.mark.parametrize("shards_remain", [True, False])
def test_a_whole_file_comes_before_an_older_index(small, shards_remain):
    old = pretrained(small).bfloat16()
    old.model.norm.weight.mul_(2)
    old.save_pretrained("model", max_shard_size="500KB")
    for shard in () if shards_remain else Path("model").glob("model-*"):
        shard.unlink()
    Path("model/model.safetensors").write_bytes((small / "model.safetensors").read_bytes())
    assert pretrained("model").model.norm.weight.equal(pretrained(small).model.norm.weight)
    assert weights_from("model") == weights_from(small, "expected")
    assert (
        "model.safetensors counts, and not model.safetensors.index.json"
        in manifest("out")["warnings"][0]
    )


@pytest.mark.parametrize("model_type", ["llama", "olmo3"])
def test_the_dtype_is_the_configs(shrunk, model_type):
    def widen(tensors):
        tensors |= {name: tensor.float() for name, tensor in tensors.items() if "_proj" not in name}

    edit_tensors(copied(shrunk(model_type)) / "model.safetensors", widen)
    assert weights_from("model") == weights_from(shrunk(model_type), "expected")


@pytest.mark.parametrize("wrapped", ["_orig_mod.{}", "base_model.model.{}", "module._orig_mod.{}"])
def test_a_training_wrappers_prefix_is_stripped(small, wrapped):
    def wrap(tensors):
        for name in list(tensors):
            tensors[wrapped.format(name)] = tensors.pop(name)

    edit_tensors(copied(small) / "model.safetensors", wrap)
    assert weights_from("model") == weights_from(small, "expected")


@pytest.mark.parametrize(
    "auto", [transformers.AutoModelForSequenceClassification, transformers.AutoModel]
)
def test_a_model_with_another_head_or_none(small, data, auto):
    torch.manual_seed(
        0
    )  # the new head is drawn, and some draws give two scores so near zero that any error is large
    (exact := auto.from_pretrained(small)).save_pretrained("model")
    out = run(
        "recipe=gptq",
        "quant.bits=8",
        "quant.effort=fast",
        "export=compressed_tensors",
        "model.path=model",
        *data,
    )
    assert "layers.0.mlp.up_proj.weight_packed" in str(list(load_file(out / "model.safetensors")))
    with torch.no_grad():
        assert (
            relative(auto.from_pretrained(out)(IDS[:1])[0].float(), exact(IDS[:1])[0].float()) < 0.1
        )
    succeeds("verify", out, "--against", "model")


def test_side_files_arrive_and_other_weights_do_not(small, scored):
    kept = [
        "LICENSE",
        "NOTICE.txt",
        "tekken.json",
        "1_Pooling/config.json",
        "additional_chat_templates/tools.jinja",
    ]
    kept += ["2_Dense/model.safetensors"]
    left = [
        "optimizer.pt",
        "checkpoint-5/model.safetensors",
        "checkpoint-5/config.json",
        ".git/HEAD",
        "model.gguf",
    ]
    copied(small)
    for name in (*kept, *left):
        Path("model", name).parent.mkdir(exist_ok=True)
        Path("model", name).write_text(name)
    Path("model/modules.json").write_text(json.dumps([{"path": "1_Pooling"}, {"path": "2_Dense"}]))
    out = run("recipe=fp8", "model.path=model")
    assert (
        all((out / name).read_text() == name for name in kept) and (out / "modules.json").exists()
    )
    assert not any((out / name).exists() for name in left)
    run("recipe=evaluate", f"model.path={out}", *scored, output="scores")


def test_a_hub_models_side_files_are_downloaded(small, monkeypatch):
    names, fetched = (
        ["LICENSE", "additional_chat_templates/a.jinja", "onnx/config.json", "model.gguf"],
        set(),
    )

    def download(_, allow_patterns=None, ignore_patterns=None, dry_run=False, **__):
        if dry_run:
            return []
        patterns = {"allow_patterns": allow_patterns, "ignore_patterns": ignore_patterns}
        fetched.update(huggingface_hub.utils.filter_repo_objects(names, **patterns))
        return small

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    run("recipe=fp8", "model.path=org/model")
    assert fetched == set(names[:2])


@pytest.mark.posix("sentencepiece's trainer crashes under Wine")
def test_sentencepiece_as_the_only_tokenizer(small):
    for path in copied(small).glob("tokenizer*"):
        path.unlink()
    Path("text.txt").write_text(some_prose())
    job = (
        "recipe=dbrx_int8kv",
        "model.path=model",
        "data.path=text.txt",
        "data.seq_len=32",
        "data.samples=2",
    )
    assert "there is none" in refusal(*job)
    sentencepiece.SentencePieceTrainer.train(
        input="text.txt", model_writer=(model := io.BytesIO()), vocab_size=90, model_type="bpe"
    )
    Path("model/tokenizer.model").write_bytes(model.getvalue())
    assert (run(*job) / "tokenizer.model").exists()


def test_tekken_as_the_only_tokenizer(tiny):
    for path in copied(tiny("mistral", num_hidden_layers=1)).glob("tokenizer*"):
        path.unlink()
    ranks = [
        {"rank": n, "token_bytes": b64encode(bytes([n])).decode(), "token_str": None}
        for n in range(256)
    ]
    special = [
        {"rank": n, "token_str": text, "is_control": True}
        for n, text in enumerate(["<unk>", "<s>", "</s>"])
    ]
    config = {
        "pattern": r"\s*\S+",
        "default_vocab_size": 259,
        "default_num_special_tokens": 3,
        "version": "v3",
    }
    Path("model/tekken.json").write_text(
        json.dumps({"config": config, "vocab": ranks, "special_tokens": special})
    )
    Path("text.txt").write_text(some_prose())
    out = run(
        "recipe=dbrx_int8kv",
        "model.path=model",
        "data.path=text.txt",
        "data.seq_len=32",
        "data.samples=2",
    )
    assert read_json(out / "tekken.json")["config"] == config


@pytest.mark.parametrize("name", ["gemma3", "qwen3_5", "idefics3"])
@pytest.mark.parametrize("words", ["recipe=gguf export.vision=false", "recipe=gguf", "recipe=mlx"])
@pytest.mark.further
@pytest.mark.in_ci(
    "recipe=gguf-gemma3", "recipe=mlx-qwen3_5", "recipe=gguf export.vision=false-idefics3"
)
def test_a_vision_model_without_its_towers_weights_is_the_language_model_that_it_is(
    data, scored, name, words
):
    def strip(tensors):
        for key in [
            key for key in tensors if not re.search("language_model|text_model|lm_head", key)
        ]:
            del tensors[key]

    vision_model(name)
    job = *words.split(), "model.path=model", *data, *scored
    whole = run(*job, *["export.vision=false"] * ("vision" not in words), output="whole")
    edit_tensors("model/model.safetensors", strip)
    stripped = run(*job)
    assert (
        digests(stripped) == digests(whole)
        and "taken as a language model" in manifest(stripped)["warnings"][0]
    )
    succeeds("verify", stripped, "--against", "model")
    assert "without its tower" in refusal("recipe=fp8", "model.path=model")
