"""export.like: a float file as the layout, held against what each family itself writes."""

from pathlib import Path

import gguf
import pytest
from gguf_models import MODELS, gguf_model, with_drafter
from support import (
    command,
    copied,
    edit_tensors,
    manifest,
    provenance,
    refusal,
    run,
    succeeds,
    write_adapter,
)  # fmt: skip

from stages.formats.gguf.container import gguf_container, open_gguf

LIKE = "export.like=float/model.gguf"
SOLVED = "recipe=gguf", "quant.effort=fast", "model.path=model"


def converted(model):
    return (
        run("recipe=convert", "export=gguf", f"model.path={model}", output="float") / "model.gguf"
    )


def without_families(monkeypatch):
    for module in ("format", "gguf.format"):
        monkeypatch.setattr(f"stages.formats.{module}.built_in", lambda _: [], raising=False)
    monkeypatch.setattr("stages.families.built_in", lambda _: [])


def tensors_in(folder):
    reader = gguf.GGUFReader(Path(folder) / "model.gguf")
    return {each.name: (each.tensor_type.name, each.data.tobytes()) for each in reader.tensors}


@pytest.mark.parametrize(
    "case",
    [
        "qwen3_5_moe, drafter",
        "deepseek_v3",
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in MODELS
            if name not in ("deepseek_v3", "gpt2")
        ),
    ],
)
@pytest.mark.quick("qwen3_5_moe, drafter")
def test_without_its_family_a_model_gets_the_very_tensors_that_the_family_gives(
    data, monkeypatch, case
):
    name = case.removesuffix(", drafter")
    model = with_drafter(gguf_model(name)) if "drafter" in case else gguf_model(name)
    converted(model)
    job = *SOLVED, *data, "evaluate.enabled=false", "quant.rotate=none"
    expected = tensors_in(run(*job, output="by_family"))
    without_families(monkeypatch)
    assert "export.like=float.gguf" in refusal(*job)
    output = run(*job, LIKE)
    assert tensors_in(output) == expected
    done = provenance(output)
    rounded_by_all = ("token_embd", "attn_k_b", "attn_v_b", "blk.2." if "drafter" in case else "?")
    assert (
        all(any(part in name for part in rounded_by_all) for name in done["only_rounded"])
        and not done["unscored"]
    )
    succeeds("verify", output, "--against", model)


@pytest.mark.slow
def test_gpt2s_fused_attention_is_solved_as_one_matrix_and_as_well(data, scored, monkeypatch):
    """Its family solves the queries, keys and values apart, which gives other bytes."""
    converted(gguf_model("gpt2"))
    job = *SOLVED, *data, *scored, "quant.rotate=none"
    by_family = run(*job, output="by_family")
    without_families(monkeypatch)
    output = run(*job, LIKE)
    found, expected = tensors_in(output), tensors_in(by_family)
    assert found.keys() == expected.keys()
    assert all("attn_qkv.weight" in name for name in expected if found[name] != expected[name])
    assert not any("attn_qkv" in name for name in provenance(output)["only_rounded"])
    assert manifest(output)["metrics"]["kl"] == pytest.approx(
        manifest(by_family)["metrics"]["kl"], rel=0.2
    )


@pytest.fixture
def llama(monkeypatch):
    converted(model := gguf_model("llama3"))
    without_families(monkeypatch)
    return model


def test_it_is_scored_said_and_published(llama, data, scored):
    job = *SOLVED, LIKE, *data, *scored, "quant.rules=[{match:'*.1.ffn_down',type:Q8_0}]"
    assert "is a guess from their shapes" in succeeds("plan", *job)
    summary = succeeds("run", *job, "output=out")
    assert (
        "Solved: 82.5% of the matrices' weights" in summary
        and "Only rounded: token_embd" in summary
    )
    assert (
        tensors_in("out")["blk.1.ffn_down.weight"][0] == "Q8_0"
        and manifest("out")["metrics"]["kl"] > 0
    )
    succeeds("package", "out", "upload", "--license", "mit", "--name", "tiny")
    succeeds("verify", "upload", "--against", llama)
    edit_tensors(
        copied(llama, "other") / "model.safetensors",
        lambda tensors: tensors["lm_head.weight"].neg_(),
    )
    assert (
        "lm_head.weight is not the source's" in command("verify", "out", "--against", "other").out
    )
    assert "only its matrices can be read back" in refusal("recipe=evaluate", "model.path=out")


@pytest.mark.further
def test_a_ladder_and_a_budget_take_it(llama, data):
    job = "model.path=model", LIKE, *data, "evaluate.enabled=false"
    ladder = run("recipe=ladder", "-m", "quant.type=Q4_0,Q5_0", *job, output="ladder")
    assert any(
        manifest(each.parent)["reused"].get("solutions") for each in ladder.rglob("quantkiln.json")
    )
    succeeds("verify", ladder, "--against", llama)
    fitted = run("recipe=fit", "export=gguf", "budget.gb=0.00008", *job)
    assert 70_000 < (fitted / "model.gguf").stat().st_size <= 80_000
    succeeds("verify", fitted, "--against", llama)


@pytest.mark.parametrize(
    "name", ["model.layers.1.self_attn.q_proj.weight", "model.layers.0.input_layernorm.weight"]
)
def test_a_file_of_another_revision_is_refused(llama, data, name):
    edit_tensors(
        llama / "model.safetensors",
        lambda tensors: tensors[name].add_(0.003 * tensors[name].flip(0)),
    )
    assert "another model or revision" in refusal(*SOLVED, LIKE, *data)


@pytest.mark.further
def test_what_the_file_cannot_follow_is_refused_and_the_rest_is_followed(llama, data):
    job = *SOLVED, LIKE, *data, "evaluate.enabled=false"
    assert "would have the old values" in refusal(*job, "quant.rotate=stream")
    write_adapter(llama, modules_to_save=["input_layernorm"])
    assert "input_layernorm" in refusal(*job, "model.adapter=adapter")
    write_adapter(llama)
    output = run(*job, "model.adapter=adapter", "quant.rotate=values", "quant.type=Q8_0")
    succeeds("verify", output, "--against", llama)
    assert "quantized file's types" in refusal(*SOLVED, f"export.like={output}/model.gguf")


def test_a_matrix_that_the_converter_scaled_is_only_rounded_and_the_score_says_so(
    llama, data, scored
):
    reader = gguf.GGUFReader("float/model.gguf", "r+")
    next(each for each in reader.tensors if each.name == "blk.0.ffn_up.weight").data[:] *= 1.5
    del reader
    output = run(*SOLVED, LIKE, *data, *scored)
    assert provenance(output)["unscored"] == ["blk.0.ffn_up.weight"]
    assert tensors_in(output)["blk.0.ffn_up.weight"][0] == "Q5_0"
    assert "leaves out the rounding of blk.0.ffn_up.weight" in " ".join(
        manifest(output)["warnings"]
    )


def test_keys_keep_their_types():
    writer = gguf.GGUFWriter("typed.gguf", "any")
    writer.add_int32("signed", 3), writer.add_uint64("wide", 4), writer.add_float64("exact", 0.1)
    writer.add_key_value("counts", [1, 2], gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.UINT32)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.close()
    header = gguf_container(open_gguf(Path("typed.gguf"))[1], {}).header
    assert header.startswith(Path("typed.gguf").read_bytes())
