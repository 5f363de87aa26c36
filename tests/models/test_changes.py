"""A user's stage that changes what the model is, and branches that each do something else."""

import json
import re
import sys
from pathlib import Path

import pytest
from gguf_models import gguf_model, with_drafter
from safetensors.torch import load_file
from support import (
    IDS,
    answers,
    command,
    manifest,
    pretrained,
    provenance,
    read_json,
    relative,
    run,
)

STAGE = """
from dataclasses import dataclass
import torch
from pipeline import Entry
from stages import change_model

@dataclass
class Edit:
    how: str
    told: dict | None = None

    def run(self, store, ctx):
        for name in list(store):
            is_spared = "drafter" in self.how and ("mtp" in name or "layers.2." in name)
            if self.how.startswith("narrow") and ".mlp." in name and not is_spared:
                store[name] = store[name].narrow(int("down" in name), 0, 64)
            elif self.how == "drop" and "layers.3." in name:
                del store[name]
        if self.how == "add":
            store["mine.weight"] = Entry.of(torch.ones(2))
        if self.told:
            change_model(store, **self.told)
"""


@pytest.fixture
def edited(monkeypatch):
    Path("edits.py").write_text(STAGE)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.delitem(sys.modules, "edits", raising=False)

    def words(how, told=None, after="load", before="calibrate", export="hf"):
        edit = {"_target_": "edits.Edit", "needs": [after], "how": how, "told": told}
        recipe = {
            "defaults": ["base", "_self_"],
            "stages": {"edit": edit, before: {"needs": ["edit"]}},
        }
        Path("mine.yaml").write_text(json.dumps(recipe))
        return "recipe=mine.yaml", f"export={export}"

    return words


@pytest.mark.parametrize("how", ["narrow", "drop"])
@pytest.mark.parametrize("where", ["load calibrate hf", "shard export hf", "shard export trtllm"])
def test_tensors_that_belie_the_config_are_refused(shrunk, edited, how, where):
    words = edited(how, None, *where.split())
    assert (
        "with stages.change_model" in command("plan", *words, f"model.path={shrunk('llama')}").err
    )


@pytest.mark.parametrize("family", ["llama", "olmo2"])
def test_a_stage_that_says_what_it_did_gets_a_config_that_agrees(shrunk, edited, family):
    source, expected = f"model.path={shrunk(family)}", pretrained(shrunk(family))
    output = run(*edited("narrow", {"intermediate_size": 64}), source)
    for layer in expected.model.layers:
        layer.mlp.down_proj.weight[:, 64:] = 0
    assert relative(pretrained(output)(IDS).logits, expected(IDS).logits) < 1e-5
    shallow = run(*edited("drop", {"num_hidden_layers": 3}), source, output="shallow")
    assert (
        read_json(shallow / "config.json")["num_hidden_layers"]
        == len(pretrained(shallow).model.layers)
        == 3
    )
    assert (
        "calls for [64, 128]"
        in command("plan", *edited("nothing", {"intermediate_size": 64}), source).err
    )


def test_no_engine_is_known_to_load_a_tensor_that_is_no_part_of_the_model(shrunk, edited):
    output = run(*edited("add"), f"model.path={shrunk('llama')}")
    assert (
        set(answers(output).values()) == {"not known"}
        and "mine.weight" in manifest(output)["warnings"][0]
    )


def test_each_branch_has_its_own_provenance(tiny):
    def branch(pattern):
        scheme = {"_target_": "stages.Fp8", "exclude": [pattern]}
        return {"_target_": "stages.Quantize", "needs": ["load"], "weights": scheme}

    def export(*needs):
        form = {"_target_": "stages.CompressedTensors"}
        return {
            "_target_": "stages.Export",
            "needs": needs,
            "folder": "".join(needs),
            "format": form,
        }

    stages = {
        "load": {"_target_": "stages.Load", "model": "${model}"},
        "a": branch("*.mlp.*"),
        "b": branch("*attn*"),
    }
    stages |= {"first": export("a"), "second": export("b"), "both": export("a", "b")}
    Path("two.yaml").write_text(json.dumps({"stages": stages}))
    output = run("recipe=two.yaml", f"model.path={tiny()}")
    floats = [list(provenance(output / name)["floats"]) for name in ("a", "b", "ab")]
    assert floats == [["quant.exclude *.mlp.*"], ["quant.exclude *attn*"], []]


@pytest.mark.parametrize("name", ["glm4_moe", "qwen3_5"])
def test_the_layers_that_draft_must_fit_the_changed_config_too(edited, name):
    model = gguf_model(name, first_k_dense_replace=3, num_nextn_predict_layers=1)
    source = f"model.path={with_drafter(model)}"
    told = {"intermediate_size": 64}
    message = command("plan", *edited("narrow all but the drafter", told), source).err
    assert re.search(r"(mtp.layers.0|layers.2).mlp.\w+.weight is .*calls for \[64, 64\]", message)
    tensors = load_file(run(*edited("narrow", told), source) / "model.safetensors")
    assert {tuple(tensor.shape) for key, tensor in tensors.items() if ".mlp." in key} == {(64, 64)}


def test_a_layer_that_drafts_follows_the_last_one(edited):
    model = gguf_model("glm4_moe", first_k_dense_replace=3, num_nextn_predict_layers=1)
    source = f"model.path={with_drafter(model)}"
    message = command("plan", *edited("none", {"num_hidden_layers": 1}), source).err
    assert re.search(r"layers.1.(eh_proj|enorm|hnorm).weight is gone", message)
