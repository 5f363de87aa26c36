from pathlib import Path

import pytest
import torch
from support import (
    IDS,
    MANY,
    command,
    copied,
    edit_tensors,
    manifest,
    opened,
    pretrained,
    relative,
    run,
    write_ids,
)


def kl(*words, output):
    return manifest(run(*words, output=output))["metrics"]["kl"]


@pytest.mark.parametrize("family", ["llama", "gpt2", "granitemoe", "dbrx"])
@pytest.mark.quick("granitemoe")
def test_each_effort_beats_the_one_before_on_unseen_tokens(tiny, scored, family):
    write_ids(Path("many.jsonl"), MANY)
    job = (
        "recipe=evaluate",
        f"model.path={tiny(family)}",
        "quant=gptq",
        "data.path=many.jsonl",
        "data.seq_len=64",
        *scored,
    )
    scores = {
        effort: kl(*job, f"quant.effort={effort}", output=effort)
        for effort in ("round", "plain", "full")
    }
    assert scores["full"] < scores["plain"] < scores["round"]


def test_few_samples_and_starved_experts_are_listed_and_do_no_harm(tiny, scored):
    write_ids(Path("few.jsonl"), MANY[:2, :8])
    job = (
        "recipe=gptq",
        f"model.path={tiny('mixtral')}",
        "data.path=few.jsonl",
        "data.seq_len=64",
        *scored,
    )
    assert kl(*job, output="solved") < kl(*job, "quant.effort=round", output="rounded")
    assert any("experts.0.gate_proj saw" in note for note in manifest("solved")["notes"]["starved"])
    assert any(warning.startswith("Starved") for warning in manifest("solved")["warnings"])


@pytest.mark.parametrize("family", ["gpt2", "mixtral"])
def test_smoothing_changes_the_weights_and_not_the_logits(tiny, data, family):
    out = run("recipe=smooth", f"model.path={tiny(family)}", *data)
    assert relative(pretrained(out)(IDS).logits, pretrained(tiny(family))(IDS).logits) < 1e-5
    name = "model.layers.1.self_attn.q_proj.weight"
    assert not torch.equal(opened(out)[name].read(), opened(tiny(family))[name].read())


def test_smoothing_helps_w8a8_where_activations_have_outliers(tiny, data, scored):
    def outliers(tensors):
        for layer in range(3):
            tensors[f"transformer.h.{layer}.ln_2.weight"][:4] *= 64
            tensors[f"transformer.h.{layer}.mlp.c_fc.weight"][:4] /= 64

    edit_tensors(copied(tiny("gpt2")) / "model.safetensors", outliers)
    job = "model.path=model", *data, *scored
    assert kl("recipe=w8a8", *job, output="smoothed") < 0.3 * kl(
        "recipe=evaluate", "quant=w8a8", *job, output="plain"
    )


def test_evaluation_sees_the_kv_cache_and_a_bound_sets_the_exit_code(tiny, data, scored):
    job = "recipe=trtllm", f"model.path={tiny()}", *data, *scored
    exact = manifest(run(*job, "evaluate.max_kl=0"))["metrics"]
    assert (exact["kl"], exact["top1"], exact["layer_error"]) == (0, 1, [0, 0, 0])
    assert exact["perplexity"] == pytest.approx(
        float(pretrained(tiny())(IDS, labels=IDS).loss.exp()), rel=1e-4
    )
    for _ in range(2):  # also when the result is there already
        result = command("run", *job, "kv=int8", "evaluate.max_kl=1e-9", "output=bounded")
        assert (
            result.code == 1
            and "above evaluate.max_kl" in result.err
            and Path("bounded/config.json").exists()
        )
    assert "Next:" not in result.out and "failed its bound" in command("compare", "bounded").out
