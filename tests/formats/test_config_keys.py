"""A key that changes what transformers computes reaches the files, or the job is refused.

tests/engines asks the real engines the same.
"""

from contextlib import suppress

import pytest
import torch
from config_keys import FAMILIES, TOKENS, changed_model, changes_of, written
from gguf_models import gguf_model
from hypothesis import HealthCheck, assume, example, given, settings
from hypothesis import strategies as st
from mlx_models import ROUNDED
from support import (
    IDS,
    answers,
    copied,
    divergence,
    edit_json,
    engine,
    manifest,
    opened,
    pretrained,
    read_json,
    refusal,
    run,
)
from transformers import AutoConfig

from stages.engines.agreement import log_probabilities
from stages.models import obeyed
from stages.passes.simulation import Unmodelled

CASES = st.sampled_from(FAMILIES).flatmap(
    lambda name: st.tuples(st.just(name), st.sampled_from([*changes_of(name)]))
)


def assert_reaches_the_files(name, key, expected):
    """A GGUF file is read back from its own keys alone."""
    if output := written("recipe=convert", "export=gguf"):
        found = log_probabilities(opened(output / "model.gguf"), TOKENS, torch.float32)
        assert (found - expected).abs().max() < 1e-3 or answers(output)["llama_cpp"] == "departs", (
            name,
            key,
        )
    if output := written(*ROUNDED, "quant.bits=8"):
        config = read_json(output / "config.json")
        saved_as = AutoConfig.from_pretrained("model").attribute_map.get(key, key)
        assert {key, saved_as} & set(config.get("text_config", config)) or "rope" in key, (
            name,
            key,
        )


@settings(max_examples=12, suppress_health_check=list(HealthCheck))
@given(CASES)
@example(("llama3", "is_causal"))
def test_a_key_reaches_the_files_or_is_refused(case):
    assume((expected := changed_model(*case)) is not None)
    assert_reaches_the_files(*case, expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_every_key_reaches_the_files_or_is_refused(name):
    for key in changes_of(name):
        if (expected := changed_model(name, key)) is not None:
            assert_reaches_the_files(name, key, expected)


@pytest.mark.parametrize("name", ["llama3", "mixtral", "qwen2", "granite", "gpt2"])
@pytest.mark.slow
def test_every_key_reaches_rank_files_or_is_refused(name):
    gaps = {}
    for key in changes_of(name):
        output = (expected := changed_model(name, key)) is not None and written("recipe=trtllm")
        if output and answers(output)["trtllm"] == "loads":
            with suppress(Unmodelled):  # our reader of rank files lacks some activations
                gaps[key] = float(
                    (engine(output).logits(TOKENS)[0].log_softmax(-1) - expected).abs().max()
                )
    assert len(gaps) > 3 and max(gaps.values()) < 1e-3, gaps


@pytest.mark.parametrize("words", ["recipe=gguf", "recipe=mlx", "recipe=trtllm"])
def test_a_model_that_sees_later_tokens_is_refused_where_the_files_cannot_say_so(tiny, words):
    edit_json(copied(tiny()) / "config.json", is_causal=False)
    assert "cannot say is_causal=false" in refusal(words, "model.path=model")


def test_a_folder_keeps_is_causal_and_is_scored_with_it(tiny, scored):
    edit_json(copied(tiny()) / "config.json", is_causal=False)
    output = run(
        "recipe=gptq",
        "quant.effort=round",
        "export=compressed_tensors",
        "model.path=model",
        *scored,
    )
    expected = divergence(pretrained(output)(IDS).logits, pretrained("model")(IDS).logits)
    assert manifest(output)["metrics"]["kl"] == pytest.approx(expected, rel=0.02)
    assert (answers(output)["transformers"], answers(output)["vllm"]) == ("loads", "not known")


@pytest.mark.parametrize("words", ["recipe=gguf", "recipe=mlx"])
def test_a_key_that_a_later_transformers_obeys_stops_the_job(monkeypatch, words):
    edit_json(gguf_model("qwen2") / "config.json", query_gain=2.0)
    run(words, "quant.effort=round", "model.path=model")
    monkeypatch.setattr(obeyed, "_keys_read_in", lambda folder: {"query_gain"})
    assert "query_gain" in refusal(words, "quant.effort=round", "model.path=model")


def test_the_keys_that_a_familys_code_reads_are_found():
    config = AutoConfig.for_model(
        "qwen3_vl_text", layer_types=["full_attention"], num_hidden_layers=1, never_read=1
    )
    assert obeyed.undeclared_settings(config) == {"layer_types": ["full_attention"]}
