"""Outputs that the first release wrote, with manifest format 1. They must open, verify and evaluate for good."""

import json
from importlib import import_module

import pytest
from support import ROOT, manifest, run, succeeds

import pipeline
import stages

RELEASED = ROOT / "tests/released"
NAMES = {
    pipeline: "Context Entry Rank Stage Store UserError",
    stages: "W8A8 AddDrafter Architecture Calibrate CompressedTensors Evaluate Export ExtractKvScales Fp8 Fp8Folder "
    "Gptq GptqFolder HuggingFace Llama Load LoadDrafter ModelOpt Mxfp4 Nvfp4 Observer Quantize SaveKvParameters "
    "SaveKvScales SaveStatistics Shard Smooth Spec Stored TrtLlm WeightOnly",
}


@pytest.mark.parametrize("name", ["gptq", "fp8_kv", "ranks"])
def test_an_output_opens_verifies_and_scores_what_it_did(name):
    folder, source = RELEASED / name, RELEASED / "source"
    assert json.loads(succeeds("inspect", folder, "--json"))["quantized_layers"]
    assert "OK" in succeeds("verify", folder, "--against", source)
    text = f"evaluate.path={RELEASED / 'ids.jsonl'}", "evaluate.samples=4", "evaluate.seq_len=32"
    scored = run("recipe=evaluate", f"model.path={folder}", f"evaluate.reference={source}", *text)
    assert manifest(scored)["metrics"]["kl"] == pytest.approx(manifest(folder)["metrics"]["kl"], rel=0.01)


@pytest.mark.parametrize("package", NAMES, ids=lambda package: package.__name__)
def test_public_names_stay(package):
    assert set(NAMES[package].split()) <= set(package.__all__)
    assert all(hasattr(import_module(package.__name__), name) for name in package.__all__)
