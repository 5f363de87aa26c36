"""MLX folders in the real mlx-lm, which `make engines` installs."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import torch
from gguf_models import TOWERS, published_gpt_oss, vision_model, with_drafter
from mlx_models import FINGERPRINTS, NAMES, ROUNDED, fingerprint, mlx_model
from support import IDS, ROOT, command, edit_json, opened, read_json, relative, run, succeeds

from stages.engines.agreement import log_probabilities
from stages.formats.mlx.format import MlxFolder
from stages.models.model import model_of

pytestmark = pytest.mark.slow
BIN = ROOT / ".engines/mlx/bin"
IN_ENGINE = "--engine", "mlx", "--engine-path", BIN
TOKENS = IDS[:1, :40]


@pytest.fixture(scope="module")
def logits():
    subprocess.run(["make", ".engines/mlx/installed"], cwd=ROOT, check=True, capture_output=True)
    script = Path(__file__).with_name("mlx_logits.py")
    with subprocess.Popen([BIN / "python", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as engine:

        def of(folder):
            print(json.dumps([str(Path(folder).absolute()), TOKENS.tolist()]), file=engine.stdin, flush=True)
            answer = json.loads(engine.stdout.readline())
            assert not isinstance(answer, str), answer
            return torch.tensor(answer)[0]

        yield of


def assert_runs_as_we_do(logits, folder, source=None):
    """With a source, also as that does with the folder's weights, so that no setting is lost on both our ways."""
    stores, found = [opened(folder)], logits(folder).log_softmax(-1)
    if source:
        stores.append(MlxFolder.align_with_source(stores[0], opened(source))[0])
        assert model_of(stores[1]).folder == source
        succeeds("verify", folder, "--against", source)
    for store in stores:
        assert (found - log_probabilities(store, TOKENS, torch.float32)).abs().max() < 1e-3


def converted(model, *flags):
    command = [BIN / "mlx_lm", "convert", "--hf-path", Path(model).absolute(), "--mlx-path", "theirs", *flags]
    subprocess.run(command, check=True, capture_output=True)
    return Path("theirs")


@pytest.mark.parametrize("name", NAMES)
def test_each_family_runs_as_we_run_it(logits, name):
    model = mlx_model(name)
    output = run(*ROUNDED, "quant.bits=8", f"model.path={model}")
    assert_runs_as_we_do(logits, output, model)
    if os.getenv("UPDATE_FINGERPRINTS"):
        FINGERPRINTS.write_text(json.dumps(read_json(FINGERPRINTS) | {name: fingerprint(output)}).replace("],", "],\n"))
    assert fingerprint(output) == pytest.approx(read_json(FINGERPRINTS)[name], abs=0.05)


@pytest.mark.parametrize("name", TOWERS)
def test_a_vision_models_language_model_runs(logits, name):
    vision_model(name)
    assert_runs_as_we_do(logits, run(*ROUNDED, "model.path=model"), Path("model"))


@pytest.mark.parametrize(
    "words",
    ["bits=2", "bits=3 group_size=32", "bits=4", "bits=5 group_size=128", "bits=6", "mode=mxfp4", "mode=nvfp4"],
)
@pytest.mark.parametrize("name", ["llama3", "qwen3_moe", "deepseek_v3"])
def test_each_width_solved_runs_as_we_run_it(logits, data, name, words):
    model, settings = mlx_model(name, hidden_size=128), [f"quant.{each}" for each in words.split()]
    output = run("recipe=mlx", *settings, "evaluate.enabled=false", f"model.path={model}", *data)
    assert_runs_as_we_do(logits, output, model)


def test_a_budgets_mix_runs(logits, data):
    job = "recipe=fit", "export=mlx", "budget.bits=7", "evaluate.enabled=false", f"model.path={mlx_model('mixtral')}"
    output = run(*job, *data)
    assert len(read_json(output / "config.json")["quantization"]) > 3
    assert_runs_as_we_do(logits, output)


def test_gptqs_integers_go_in_as_they_are(logits):
    first = run("recipe=gptq", "quant.effort=round", f"model.path={mlx_model('qwen2')}", output="first")
    output = run("recipe=convert", "export=mlx", f"model.path={first}")
    ours = log_probabilities(opened(first), TOKENS, torch.float32)
    assert (logits(output).log_softmax(-1) - ours).abs().max() < 1e-3


def test_gpt_osss_published_experts_are_carried_over(logits, data):
    folder, model = published_gpt_oss()
    output = run("recipe=mlx", "quant.bits=8", "quant.without=[thrift]", f"model.path={folder}", *data)
    assert_runs_as_we_do(logits, output, folder)
    assert relative(logits(output), model(TOKENS).logits[0]) < 0.1


@pytest.mark.parametrize("name", ["qwen3_5_moe", "glm4_moe"])
def test_a_layer_that_drafts_is_left_out(logits, name):
    assert_runs_as_we_do(logits, run(*ROUNDED, f"model.path={with_drafter(mlx_model(name))}"))


@pytest.mark.parametrize(
    ("name", "mode"),
    [("qwen3", "affine"), ("lfm2_moe", "affine"), ("qwen3_5", "affine"), ("qwen3", "mxfp4"), ("lfm2_moe", "nvfp4")],
)
def test_we_read_mlx_lms_own_folder(logits, scored, name, mode):
    model = mlx_model(name)
    if name == "qwen3_5":
        model = vision_model(name, Path("whole")) and Path("whole")
        text = read_json(model / "config.json")["text_config"] | {"full_attention_interval": 2}
        edit_json(model / "config.json", text_config=text)
    theirs = converted(model, "-q", "--q-mode", mode, *["--q-group-size", "32"] * (mode == "affine"))
    assert_runs_as_we_do(logits, theirs)
    report = run("recipe=evaluate", f"model.path={theirs}", f"evaluate.reference={model}", *scored)
    assert read_json(report / "quantkiln.json")["metrics"]["kl"] > 0


def test_verify_sees_a_folder_that_mlx_lm_computes_otherwise_or_refuses(logits, monkeypatch):
    output = run(*ROUNDED, "dtype=bfloat16", f"model.path={mlx_model('qwen3_next')}")
    succeeds("verify", output, *IN_ENGINE)
    (output / "quantkiln.json").unlink()
    monkeypatch.setattr("stages.targets.transforms.PlusOne.back", lambda self, entry, shape: entry)
    assert "Problem: The log-probabilities" in command("verify", output, *IN_ENGINE).out
    edit_json(output / "config.json", partial_rotary_factor=None)
    assert "mlx-lm does not run it" in command("verify", output, *IN_ENGINE).out


def test_an_instruct_model_answers_a_chat_and_stops(logits):
    job = "recipe=mlx", "data.samples=32", "evaluate.enabled=false"
    output = run(*job, "model.path=HuggingFaceTB/SmolLM2-135M-Instruct")
    prompt = "--prompt", "Hello! Who are you?", "--max-tokens", "150"
    printed = subprocess.check_output([BIN / "mlx_lm", "generate", "--model", output.absolute(), *prompt], text=True)
    assert "assistant" in printed
    assert "Generation: 150 tokens" not in printed
