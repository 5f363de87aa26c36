"""Rotated models, run by transformers."""

from pathlib import Path

import pairs
import pytest
import torch
from gguf_models import gguf_model, picture, seeing, seen_by, vision_model, with_drafter
from safetensors.torch import load_file, save_file
from support import (
    IDS,
    command,
    copied,
    edit_json,
    edit_tensors,
    manifest,
    opened,
    pretrained,
    provenance,
    read_json,
    refusal,
    relative,
    run,
    succeeds,
    tensors_of,
    write_drafter,
)

from stages.transforms import folding

STREAM = "recipe=rotate", "rotate.what=stream"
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
    [
        ("granite", "auto", True),
        ("mixtral", "auto", True),
        ("qwen2", "auto", False),
        ("qwen2", "stream", True),
    ],
)
@pytest.mark.quick("granite-auto-True", "qwen2-stream-True")
def test_the_float_model_computes_what_it_did(tiny, scored, family, what, turns_stream):
    source = tiny(family, **SMALL)
    output = run(
        "recipe=rotate", f"rotate.what={what}", f"model.path={source}", "dtype=float32", *scored
    )
    assert relative(pretrained(output)(IDS).logits, pretrained(source)(IDS).logits) < 1e-4
    assert changed(output, source) & {VALUES, EMBEDDING} == (
        {VALUES, EMBEDDING} if turns_stream else {VALUES}
    )
    assert read_json(output / "config.json")["tie_word_embeddings"] == (not turns_stream)
    assert max(manifest(output)["metrics"]["layer_error"]) < 1e-4
    assert "rotated alike" in succeeds("verify", output, "--against", source)


@pytest.mark.parametrize(("name", "recipe"), [("qwen2_moe", "gguf"), ("qwen3_5", "mlx")])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=["float32", "float16"])
def test_a_rotated_file_of_a_source_that_is_not_bfloat16_verifies(name, recipe, dtype):
    pretrained(source := gguf_model(name)).to(dtype).save_pretrained(source)
    output = run(
        f"recipe={recipe}", "quant.effort=round", "quant.rotate=stream", f"model.path={source}"
    )
    assert "rotated alike" in succeeds("verify", output, "--against", source)


def test_plan_shows_what_untying_costs(tiny):
    job = "plan", "recipe=gptq", "quant.effort=best", f"model.path={tiny('qwen2')}"
    assert "Rotated: each head's values\n" in succeeds(*job)
    assert "unties the head and adds 66,304 weights" in succeeds(*job, "quant.rotate=stream")


@pytest.mark.parametrize(
    "name",
    [
        "qwen3_5",
        "qwen3_5_moe",
        *(
            pytest.param(name, marks=pytest.mark.further)
            for name in (
                "qwen3_next",
                "deepseek_v3",
                "glm4_moe",
                "gpt_oss",
                "granite4",
                "nemotron_h, latent",
            )
        ),
    ],
)
@pytest.mark.further
def test_hybrids_and_norms_that_add_one_keep_their_logits(name):
    source = gguf_model(name)
    output = run(*STREAM, f"model.path={source}")
    assert relative(pretrained(output)(IDS).logits, pretrained(source)(IDS).logits) < 1e-4
    assert any("embed" in name for name in changed(output, source))


@pytest.mark.parametrize(
    "name",
    [
        "qwen3_5",
        *(
            pytest.param(name, marks=pytest.mark.further)
            for name in ("qwen3_vl", "qwen3_vl_moe", "mistral3", "idefics3", "smolvlm")
        ),
    ],
)
def test_a_tower_follows_the_stream(name):
    def logits_on_a_picture(model):
        """Qwen3-VL has further features for its first layers.

        Here they are taken as further tokens.
        """
        features = seen_by(model, picture(64)).reshape(1, -1, 64)
        return model(inputs_embeds=features).logits

    source = vision_model(name)
    output = run("recipe=rotate", "model.path=model", "rotate.what=stream")
    assert relative(logits_on_a_picture(seeing(output)), logits_on_a_picture(source)) < 1e-4
    assert "No mmproj file of the unrotated model fits" in manifest(output)["warnings"][0]


def test_a_tower_that_no_test_has_run_keeps_the_stream(monkeypatch):
    vision_model("qwen3_5")
    monkeypatch.setattr("stages.families.qwen3_5.Qwen35Vision.projectors", None)
    assert "cannot rotate" in command("plan", *STREAM, "model.path=model").err


def drafts_of(folder):
    """The logits of two drafts in a row, as vLLM and SGLang compute them, by transformers."""
    model, tensors = pretrained(folder), load_file(folder / "model.safetensors")
    decoder = model.model
    state = decoder(IDS).last_hidden_state
    own = {
        name.removeprefix("mtp.layers.0."): value
        for name, value in tensors.items()
        if "mtp.layers.0." in name
    }
    decoder.layers[1].load_state_dict(own)
    decoder.layers[0].forward = lambda hidden, **_: hidden
    decoder.norm.weight.copy_(tensors["mtp.norm.weight"])

    def normed(values, norm):
        return torch.nn.functional.rms_norm(values, [64], 1 + tensors[f"mtp.{norm}.weight"], 1e-6)

    drafts = []
    for ids in (IDS.roll(-1), IDS.roll(-2)):
        joined = (
            normed(decoder.embed_tokens(ids), "pre_fc_norm_embedding"),
            normed(state, "pre_fc_norm_hidden"),
        )
        state = decoder(
            inputs_embeds=torch.cat(joined, -1) @ tensors["mtp.fc.weight"].T, use_cache=False
        )[0]
        drafts.append(model.lm_head(state))
    return torch.stack(drafts)


@pytest.mark.parametrize(("unevenness", "bound"), [(0, 1e-4), (0.2, 0.08)])
def test_a_drafter_follows_the_stream_as_far_as_the_final_gains_are_even(unevenness, bound):
    source = with_drafter(gguf_model("qwen3_5"))
    tensors, generator = tensors_of(source / "model.safetensors"), torch.Generator().manual_seed(0)
    for name, gain in {"model.norm.weight": 3, "mtp.norm.weight": 2}.items():
        tensors[name] = gain * (unevenness * torch.randn(64, generator=generator)).exp() - 1
    save_file(tensors, source / "model.safetensors", {"format": "pt"})
    output = run(*STREAM, f"model.path={source}")
    assert relative(pretrained(output)(IDS).logits, pretrained(source)(IDS).logits) < 1e-4
    assert relative(drafts_of(output), drafts_of(source)) < bound
    assert "may accept fewer of their drafts" in manifest(output)["warnings"][0]
    assert "Rotated" not in succeeds("plan", "recipe=rotate", f"model.path={source}")


def test_a_final_gain_of_zero_does_not_ruin_the_drafter():
    source = with_drafter(gguf_model("qwen3_5"))
    edit_tensors(
        source / "model.safetensors", lambda tensors: tensors["model.norm.weight"][0].fill_(-1)
    )
    assert relative(drafts_of(run(*STREAM, f"model.path={source}")), drafts_of(source)) < 0.3


def test_a_rotation_that_the_probe_rejects_is_left_out_or_refused(monkeypatch):
    source = gguf_model("glm4_moe")
    monkeypatch.setattr(folding, "adds_one", lambda _: True)  # its norms do not
    output = run("recipe=rotate", f"model.path={source}", "dtype=float32")
    assert "so that was left out" in manifest(output)["warnings"][0]
    assert provenance(output)["rotation"] == "values"
    assert relative(pretrained(output)(IDS).logits, pretrained(source)(IDS).logits) < 1e-4
    assert "would change what this glm4_moe computes" in refusal(*STREAM, f"model.path={source}")


def test_a_model_whose_engines_never_untie_it_keeps_its_stream(shrunk):
    for source in (shrunk("gemma"), gguf_model("lfm2")):
        assert "cannot rotate" in command("plan", *STREAM, f"model.path={source}").err


def test_a_stream_with_layer_norms_is_refused_while_planning(tiny):
    assert (
        "cannot rotate"
        in command("plan", "recipe=rotate", "rotate.what=stream", f"model.path={tiny('gpt2')}").err
    )


def test_scales_of_the_kv_cache_are_those_of_the_rotated_values(tiny, data):
    job = (
        "recipe=gptq",
        "quant.effort=round",
        "quant.group_size=32",
        "export=compressed_tensors",
        "kv=fp8",
        *data,
    )
    rotated = run("recipe=rotate", f"model.path={tiny(**SMALL)}", output="rotated")
    run(*job, f"model.path={tiny(**SMALL)}", output="plain")  # its statistics are in the cache now
    inside = opened(run(*job, f"model.path={tiny(**SMALL)}", "quant.rotate=auto", output="inside"))
    before = opened(run(*job, f"model.path={rotated}", output="before"))
    assert all(torch.equal(entry.read(), before[name].read()) for name, entry in inside.items())


def test_values_that_are_clipped_are_not_rotated(tiny):
    assert (
        "cannot rotate"
        in command("plan", "recipe=rotate", "rotate.what=values", f"model.path={tiny('dbrx')}").err
    )


def test_what_is_made_for_the_unrotated_model_is_refused(tiny, data):
    write_drafter()
    best = f"model.path={tiny()}", "quant=gptq", "quant.effort=best", *data
    assert "quant.rotate=values" in refusal("recipe=redrafter", "drafter.path=drafter", *best)
    assert "quant.rotate=none" in refusal("recipe=kv_scales", *best)
    assert "Rotate once" in refusal(
        "recipe=rotate", "rotate.what=values", *best, "quant.rotate=stream"
    )
    run("recipe=rotate", f"model.path={tiny()}")
    assert "which is rotated" in refusal(
        "recipe=redrafter", "drafter.path=drafter", "model.path=out"
    )


def test_a_model_whose_last_hidden_state_is_read_keeps_its_stream(tiny, data):
    source = pairs.build_trait(Path("model"), "embedding")
    job = (
        "recipe=gptq",
        "quant.effort=best",
        "quant.bits=8",
        "export=compressed_tensors",
        "evaluate.enabled=false",
    )
    output = run(*job, f"model.path={source}", *data)
    own, exact = (
        pretrained(each)(IDS, output_hidden_states=True).hidden_states[-1]
        for each in (output, source)
    )
    assert relative(own, exact) < 0.05 and provenance(output)["rotation"] == "values"
    edit_json(copied(tiny("qwen2"), "bare") / "config.json", architectures=["Qwen2Model"])
    for each in (source, "bare"):
        assert (
            "cannot rotate"
            in command("plan", "recipe=rotate", "rotate.what=stream", f"model.path={each}").err
        )
