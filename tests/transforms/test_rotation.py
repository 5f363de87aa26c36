"""Rotated models, run by transformers."""

from pathlib import Path

import pairs
import pytest
import torch
from support import (
    IDS,
    command,
    copied,
    edit_json,
    manifest,
    opened,
    pretrained,
    provenance,
    read_json,
    refusal,
    relative,
    run,
    succeeds,
    write_drafter,
)

SMALL = {"num_hidden_layers": 2, "hidden_size": 96, "intermediate_size": 64}
VALUES, EMBEDDING = "model.layers.0.self_attn.v_proj.weight", "model.embed_tokens.weight"


def changed(output, source):
    return {
        name
        for name, entry in opened(source).items()
        if relative(opened(output)[name].read().float(), entry.read().float()) > 0.1
    }


@pytest.mark.parametrize(
    ("family", "what", "turns_stream"),
    [("granite", "auto", True), ("mixtral", "auto", True), ("qwen2", "auto", False), ("qwen2", "stream", True)],
)
def test_the_float_model_computes_what_it_did(tiny, scored, family, what, turns_stream):
    source = tiny(family, **SMALL)
    output = run("recipe=rotate", f"rotate.what={what}", f"model.path={source}", "dtype=float32", *scored)
    assert relative(pretrained(output)(IDS).logits, pretrained(source)(IDS).logits) < 1e-4
    assert changed(output, source) & {VALUES, EMBEDDING} == ({VALUES, EMBEDDING} if turns_stream else {VALUES})
    assert read_json(output / "config.json")["tie_word_embeddings"] == (not turns_stream)
    assert max(manifest(output)["metrics"]["layer_error"]) < 1e-4
    assert "rotated alike" in succeeds("verify", output, "--against", source)


def test_plan_shows_what_untying_costs(tiny):
    job = "plan", "recipe=gptq", "quant.effort=best", f"model.path={tiny('qwen2')}"
    assert "Rotated: each head's values\n" in succeeds(*job)
    assert "unties the head and adds 66,304 weights" in succeeds(*job, "quant.rotate=stream")


def test_a_rotation_that_the_probe_rejects_is_left_out_or_refused(shrunk):
    source = shrunk("gemma", tie_word_embeddings=False)  # it has Llama's names, but its norms add one
    output = run("recipe=rotate", f"model.path={source}", "dtype=float32")
    assert "so that was left out" in manifest(output)["warnings"][0]
    assert provenance(output)["rotation"] == "values"
    assert relative(pretrained(output)(IDS).logits, pretrained(source)(IDS).logits) < 1e-4
    assert "would change what this gemma computes" in refusal(
        "recipe=rotate", "rotate.what=stream", f"model.path={source}"
    )


def test_a_stream_with_layer_norms_is_refused_while_planning(tiny):
    assert "cannot rotate" in command("plan", "recipe=rotate", "rotate.what=stream", f"model.path={tiny('gpt2')}").err


def test_scales_of_the_kv_cache_are_those_of_the_rotated_values(tiny, data):
    job = "recipe=gptq", "quant.effort=round", "quant.group_size=32", "export=compressed_tensors", "kv=fp8", *data
    rotated = run("recipe=rotate", f"model.path={tiny(**SMALL)}", output="rotated")
    run(*job, f"model.path={tiny(**SMALL)}", output="plain")  # its statistics are in the cache now
    inside = opened(run(*job, f"model.path={tiny(**SMALL)}", "quant.rotate=auto", output="inside"))
    before = opened(run(*job, f"model.path={rotated}", output="before"))
    assert all(torch.equal(entry.read(), before[name].read()) for name, entry in inside.items())


def test_values_that_are_clipped_are_not_rotated(tiny):
    assert "cannot rotate" in command("plan", "recipe=rotate", "rotate.what=values", f"model.path={tiny('dbrx')}").err


def test_what_is_made_for_the_unrotated_model_is_refused(tiny, data):
    write_drafter()
    best = f"model.path={tiny()}", "quant=gptq", "quant.effort=best", *data
    assert "quant.rotate=values" in refusal("recipe=redrafter", "drafter.path=drafter", *best)
    assert "quant.rotate=none" in refusal("recipe=kv_scales", *best)
    assert "Rotate once" in refusal("recipe=rotate", "rotate.what=values", *best, "quant.rotate=stream")
    run("recipe=rotate", f"model.path={tiny()}")
    assert "which is rotated" in refusal("recipe=redrafter", "drafter.path=drafter", "model.path=out")


def test_a_model_whose_last_hidden_state_is_read_keeps_its_stream(tiny, data):
    source = pairs.build_trait(Path("model"), "embedding")
    job = "recipe=gptq", "quant.effort=best", "quant.bits=8", "export=compressed_tensors", "evaluate.enabled=false"
    output = run(*job, f"model.path={source}", *data)
    own, exact = (pretrained(each)(IDS, output_hidden_states=True).hidden_states[-1] for each in (output, source))
    assert relative(own, exact) < 0.05 and provenance(output)["rotation"] == "values"
    edit_json(copied(tiny("qwen2"), "bare") / "config.json", architectures=["Qwen2Model"])
    for each in (source, "bare"):
        assert "cannot rotate" in command("plan", "recipe=rotate", "rotate.what=stream", f"model.path={each}").err
