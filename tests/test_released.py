"""Outputs that each release wrote, with manifest format 1.

They must open, verify and evaluate for good.
"""

import json
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import pytest
from gguf_models import KIMI_ROPE, gguf_model
from support import ROOT, command, manifest, run, succeeds, write_adapter

import pipeline
import stages
from pipeline.manifest import Manifest
from pipeline.recipe_file import with_keys
from stages.models.manifests import read_manifest

RELEASED, SOURCE = ROOT / "tests/released", ROOT / "tests/released/source"
TWICE, LADDER = (
    RELEASED / "2dae3db/twice",
    RELEASED / "2dae3db/ladder",
)  # the first is of dequantized weights
OUTPUTS = sorted({path.parent for path in RELEASED.glob("*/*/quantkiln.json")} - {TWICE})
NAMES = {
    pipeline: "Context Entry Fact Rank Stage Store UserError",
    stages: "W8A8 AddDrafter Architecture AwqFolder Calibrate Checkpoint CompressedTensors Data "
    "Evaluate Evaluation "
    "Export ExtractKvScales Fit Fitted Format Fp8 Fp8Folder Gguf GgufFile Gptq GptqFolder "
    "HuggingFace KvCache Llama "
    "Load LoadDrafter ModelOpt Mxfp4 Nvfp4 Observer Parallel Quantize Rotate SaveKvParameters "
    "SaveKvScales "
    "SaveStatistics Scheme Shard Smooth Spec Stored TrtLlm WeightOnly",
}


@pytest.mark.parametrize(
    "folder", OUTPUTS, ids=lambda folder: f"{folder.parent.name}/{folder.name}"
)
@pytest.mark.quick("39fba6e/ranks", "9d0d84a/gguf", "2dae3db/mlx")
def test_an_output_opens_verifies_and_scores_what_it_did(folder):
    assert (
        json.loads(succeeds("inspect", folder, "--json"))["quantized_layers"]
        or folder.name == "rotated"
    )
    assert "OK" in succeeds("verify", folder, "--against", SOURCE)
    text = f"evaluate.path={RELEASED / 'ids.jsonl'}", "evaluate.samples=4", "evaluate.seq_len=32"
    scored = run("recipe=evaluate", f"model.path={folder}", f"evaluate.reference={SOURCE}", *text)
    assert manifest(scored)["metrics"]["kl"] == pytest.approx(
        manifest(folder)["metrics"]["kl"], rel=0.01
    )
    old, new = json.loads(succeeds("compare", folder, scored, "--json"))
    assert (
        old["reference"]["digest"] == new["reference"]["digest"] and old["reference"]["is_original"]
    )
    assert old["bits_per_weight"] == pytest.approx(new["bits_per_weight"], rel=0.02)
    if folder.name != "package":
        succeeds("package", folder, "package")
        succeeds("verify", "package")
        assert not [path for path in Path("package").iterdir() if b"/fixtures" in path.read_bytes()]


def test_an_older_ladder_verifies_and_compares():
    assert succeeds("verify", LADDER, "--against", SOURCE).count("OK") == 2
    assert [run["best"] for run in json.loads(succeeds("compare", LADDER, "--json"))] == [
        True,
        True,
    ]


def test_an_older_card_gets_what_its_manifest_shows():
    succeeds("package", TWICE, "twice")
    assert "against its source, which was quantized before" in Path("twice/README.md").read_text()
    told = succeeds("package", RELEASED / "2dae3db/gguf", "solved")
    card = Path("solved/README.md").read_text()
    assert "| Calibration | ids.jsonl" in card and "llama-server --model ./source-Q4_0.gguf" in card
    assert "overlap the calibration samples" in told and "warnings that are not published" in card


def test_what_was_done_to_an_older_output_is_known():
    def done(name):
        return json.loads(succeeds("inspect", RELEASED / name, "--json"))["provenance"]

    assert (done("9d0d84a/rotated")["rotation"], done("9d0d84a/gguf")["rotation"]) == (
        "stream",
        None,
    )
    assert done("9d0d84a/fit")["budgeted"] and done("39fba6e/gptq")["solved"]
    assert (
        done("9d0d84a/package")["smoothed"]
        and "quant.exclude *.1.mlp.*" in done("9d0d84a/package")["floats"]
    )
    write_adapter(SOURCE)
    converted = run("recipe=convert", "export=hf", f"model.path={RELEASED / '9d0d84a/rotated'}")
    assert (
        "is rotated"
        in command("plan", "recipe=fp8", f"model.path={converted}", "model.adapter=adapter").err
    )


@pytest.mark.parametrize("package", NAMES, ids=lambda package: package.__name__)
def test_public_names_stay(package):
    assert set(NAMES[package].split()) <= set(package.__all__)
    assert all(hasattr(import_module(package.__name__), name) for name in package.__all__)


def test_an_older_output_is_judged_by_what_is_known_today():
    (gguf_model("deepseek_v3", rope_parameters=KIMI_ROPE) / "chat_template.jinja").write_text(
        "{{ tools }}"
    )
    old = Manifest.read(output := run("recipe=convert", "export=gguf", "model.path=model"))
    engines = {name: {"answer": "loads", "reasons": []} for name in ("llama_cpp", "ollama")}
    replace(old, notes={}, checkpoints={".": old.checkpoints["."] | {"engines": engines}}).write(
        output
    )
    succeeds("package", output, "package")
    card = Path("package/README.md").read_text()
    assert "Ollama 0.30 or later" in card and ".gguf --yarn-beta-fast 1" in card


def test_an_older_output_of_an_older_dequantized_one_is_known_for_that():
    twice = Manifest.read(TWICE)
    inputs = [replace(twice.inputs[0], path=str(TWICE / "model.gguf"))]
    replace(
        twice,
        identity="later",
        inputs=inputs,
        config=with_keys(twice.config, {"model.dequantize": False}),
    ).write(Path("later"))
    assert not read_manifest(Path("later")).metrics["reference"]["is_original"]
