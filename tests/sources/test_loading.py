import json
import os
import shutil
import sys
from pathlib import Path

import huggingface_hub
import pytest
import torch
from huggingface_hub.utils import filter_repo_objects
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from support import (
    IDS,
    command,
    copied,
    digests,
    edit_json,
    edit_tensors,
    engine,
    pretrained,
    read_json,
    refusal,
    relative,
    run,
    succeeds,
)

UP = "model.layers.1.mlp.up_proj.weight"


def ranks_of(model, output="out"):
    return digests(run("recipe=trtllm", f"model.path={model}", output=output))["rank0.safetensors"]


def as_shards(model):
    return run(
        "recipe=convert",
        f"model.path={model}",
        "export=hf",
        "export.max_shard_gb=0.002",
        output="shards",
    )


@pytest.mark.parametrize("zipped", [True, False])
def test_bin_files_with_their_tied_copy_and_old_buffers(tiny, zipped):
    model = copied(tiny("gpt2"))
    tensors = load_file(model / "model.safetensors")
    tensors |= {
        "lm_head.weight": tensors["transformer.wte.weight"],
        "transformer.h.0.attn.bias": torch.ones(1, 1, 4, 4),
    }
    torch.save(tensors, model / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    (model / "model.safetensors").unlink()
    assert ranks_of(model) == ranks_of(tiny("gpt2"), "expected")


@pytest.mark.posix("a symbolic link needs a privilege on Windows")
def test_symlinks_an_index_and_stale_files(tiny):
    Path("links").mkdir()
    for path in as_shards(tiny()).iterdir():
        Path("links", path.name).symlink_to(path.absolute())
    for stale in ("model-00001-of-00009.safetensors", "consolidated.safetensors"):
        Path("links", stale).write_text("stale")
    assert ranks_of("links") == ranks_of(tiny(), "expected")
    assert not any(
        path.is_symlink() or "consolidated" in path.name for path in Path("out").iterdir()
    )


@pytest.mark.parametrize("family", ["gpt2", "qwen2"])
def test_a_base_models_unprefixed_names(tiny, family):
    def strip(tensors):
        for name in list(tensors):
            tensors[name.partition(".")[2]] = tensors.pop(name)

    edit_tensors(copied(tiny(family)) / "model.safetensors", strip)
    assert ranks_of("model") == ranks_of(tiny(family), "expected")


def test_dbrx_runs_with_the_rotary_base_of_its_attention_config(tiny):
    config = read_json(copied(tiny("dbrx")) / "config.json")
    del config["rope_parameters"]
    config["ffn_config"]["moe_normalize_expert_weights"] = 1
    Path("model/config.json").write_text(json.dumps(config))
    out = run("recipe=trtllm", "model.path=model", "dtype=float32")
    assert relative(engine(out).logits(IDS[:1]), pretrained(tiny("dbrx"))(IDS[:1]).logits) < 1e-4
    succeeds("verify", out, "--against", "model")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.pop(UP), f"has no tensor {UP}"),
        (
            lambda t: t.update(surplus=torch.ones(2)),
            "holds surplus, which its config does not explain",
        ),
        (lambda t: t.update({UP: t[UP][:5].clone()}), f"{UP} in model is bfloat16 [5, 256]"),
        (lambda t: t[UP][3].fill_(float("nan")), f"{UP} holds NaN or infinity"),
        (
            lambda t: t["lm_head.weight"][3, 3].fill_(float("-inf")),
            "lm_head.weight holds NaN or infinity",
        ),
        (lambda t: t[UP][3, 3].fill_(1e6), "overflows float16. Use dtype=bfloat16"),
    ],
)
def test_bad_tensors_are_named(tiny, change, message):
    edit_tensors(copied(tiny()) / "model.safetensors", change)
    assert message in refusal("recipe=trtllm", "model.path=model", "dtype=float16")


def test_a_tied_copy_that_differs(tiny):
    edit_json(copied(tiny()) / "config.json", tie_word_embeddings=True)
    assert "tied embedding and head differ" in refusal("recipe=trtllm", "model.path=model")


@pytest.mark.parametrize("recipe", ["dbrx_int8kv", "gptq"])
def test_activations_that_overflow(tiny, data, recipe):
    edit_tensors(
        copied(tiny()) / "model.safetensors",
        lambda t: t["model.layers.1.post_attention_layernorm.weight"].fill_(1e30),
    )
    assert "NaN or infinity" in refusal(f"recipe={recipe}", "model.path=model", *data)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: content[:-1000], "cut off"),
        (lambda content: content[:100], "cut off inside its header"),
        (
            lambda content: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n",
            "git lfs pull",
        ),
        (lambda content: (2**40).to_bytes(8, "little") + content[8:], "over the limit of 100.0 MB"),
    ],
)
def test_damaged_files(tiny, damage, message):
    path = copied(tiny()) / "model.safetensors"
    path.write_bytes(damage(path.read_bytes()))
    assert message in refusal("recipe=trtllm", "model.path=model")


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("gone.safetensors", "is missing"),
        ("../x", "outside its folder"),
        ("/x", "outside its folder"),
    ],
)
def test_an_index_that_names_a_wrong_file(tiny, target, message):
    index = as_shards(tiny()) / "model.safetensors.index.json"
    edit_json(index, weight_map=read_json(index)["weight_map"] | {UP: target})
    assert message in refusal("recipe=trtllm", "model.path=shards")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "lama"}, "'lama', which transformers"),
        ({"model_type": "t5"}, "takes only decoder-only language models"),
        (
            {"model_type": "own", "auto_map": {"AutoConfig": "code.Config"}},
            "set model.trust_remote_code=true",
        ),
        ({"model_type": "olmo3", "num_hidden_layers": 10**7}, "the limit of 200000 modules"),
        ({"quantization_config": {"quant_method": "aqlm"}}, "already quantized, by 'aqlm'"),
        ({"num_hidden_layers": 10**7}, "the limit of 200000 modules"),
    ],
)
def test_configs_that_cannot_be_used(tiny, change, message):
    edit_json(copied(tiny()) / "config.json", **change)
    assert message in refusal("recipe=trtllm", "model.path=model")


def test_a_quantized_source_is_not_quantized_again(tiny):
    assert "already quantized" in refusal(
        "recipe=gptq", f"model.path={run('recipe=fp8', f'model.path={tiny()}')}"
    )


def test_a_pickle_that_holds_code_is_not_run(tiny):
    class Payload:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    (copied(tiny()) / "model.safetensors").unlink()
    torch.save({"weight": Payload()}, "model/pytorch_model.bin")
    assert "holds code" in refusal("recipe=trtllm", "model.path=model")
    assert not Path("ran").exists()


class TestHub:
    def test_a_model_is_checked_from_its_config_before_it_is_downloaded(self, tiny, monkeypatch):
        asked = []
        monkeypatch.setattr(
            huggingface_hub,
            "snapshot_download",
            lambda name, **options: asked.append(options) or tiny(),
        )
        assert "cannot split" in refusal("recipe=trtllm", "model.path=org/model", "parallel.tp=3")
        assert not any("safetensors" in str(options) for options in asked)
        run("recipe=trtllm", "model.path=org/model", "model.revision=v2")
        assert asked[-1]["revision"] == "v2" and "model*.safetensors" in asked[-1]["allow_patterns"]

    @pytest.mark.parametrize(
        ("gated", "message"), [(True, "hf auth login"), (False, "cannot be fetched from the Hub")]
    )
    def test_a_gated_or_unreachable_model(self, monkeypatch, gated, message):
        def fail(*_, **__):
            kind = huggingface_hub.errors.GatedRepoError if gated else ConnectionError
            raise kind.__new__(kind)

        monkeypatch.setattr(huggingface_hub, "snapshot_download", fail)
        assert message in refusal("recipe=trtllm", "model.path=org/model")


JUNK = st.sampled_from(
    [None, -1, 0, 3, 10**12, 1.5, float("nan"), "", "x", True, [], [1], [[]], {}, {"a": None}]
)
fuzzed = settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=50)


def damaged(content, draw):
    """A copy with one value, at any depth, removed or replaced."""
    copy = node = json.loads(json.dumps(content))
    while True:
        key = draw(st.sampled_from(list(node) if isinstance(node, dict) else range(len(node))))
        if not (isinstance(node[key], dict | list) and node[key] and draw(st.integers(0, 3))):
            break
        node = node[key]
    if draw(st.booleans()):
        node[key] = draw(JUNK)
    else:
        del node[key]
    return copy


def assert_clean(*words):
    result = command(*words)
    assert "HYDRA_FULL_ERROR" not in result.err and len(result.err) < 1500, result.err


@pytest.mark.parametrize(
    ("job", "file"),
    [
        ("recipe=convert export=hf", "config.json"),
        ("recipe=gptq quant.effort=round", "config.json"),
        ("recipe=fp8", "config.json"),
        ("recipe=trtllm quant=w8a16 export.gpu_arch=sm80 parallel.tp=2", "config.json"),
        ("recipe=trtllm quant=w8a16 export.gpu_arch=sm80", "quantkiln.json"),
    ],
)
@pytest.mark.quick("recipe=fp8-config.json")
def test_damaged_json_gives_only_clean_errors(tiny, job, file):
    out = run(*job.split(), f"model.path={tiny(num_hidden_layers=1)}")
    content = read_json(out / file)

    @fuzzed
    @given(st.data())
    def check(choices):
        (out / file).write_text(json.dumps(damaged(content, choices.draw)))
        for words in [("inspect", out), ("verify", out), ("compare", out), ("diff", out, out)]:
            assert_clean(*words)

    check()


def test_damaged_headers_give_only_clean_errors(tiny):
    path = copied(tiny(num_hidden_layers=1)) / "model.safetensors"
    content = path.read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")

    @fuzzed
    @given(st.data())
    def check(choices):
        header = bytearray(json.dumps(damaged(json.loads(content[8:end]), choices.draw)).encode())
        if choices.draw(st.booleans()):
            header[choices.draw(st.integers(0, len(header) - 1))] = choices.draw(
                st.integers(0, 255)
            )
        path.write_bytes(len(header).to_bytes(8, "little") + header + content[end:])
        assert_clean("verify", "model")

    check()


def test_a_hub_models_own_code_is_fetched_before_it_is_planned(tiny, monkeypatch):
    model = copied(tiny(num_hidden_layers=1), "remote")
    (model / "own.py").write_text(
        "import transformers\n"
        "class Config(transformers.LlamaConfig):\n    model_type = 'own'\n"
        "class Model(transformers.LlamaForCausalLM):\n    config_class = Config\n"
    )
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    edit_json(
        model / "config.json", model_type="own", auto_map=classes, architectures=["OwnForCausalLM"]
    )

    def download(name, revision=None, **patterns):
        Path("snapshot").mkdir(exist_ok=True)
        for file in filter_repo_objects(os.listdir(model), **patterns):
            shutil.copy(model / file, "snapshot")
        return str(Path("snapshot").absolute())

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(Path("modules").absolute())
    )
    monkeypatch.setattr("sys.path", sys.path.copy())
    assert (
        run("recipe=fp8", "model.path=org/own", "model.trust_remote_code=true") / "own.py"
    ).exists()
