"""MLX folders in the real mlx-lm and mlx-vlm."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import torch
import transformers
from config_keys import FAMILIES, TOKENS, changed_model, changes_of, written
from gguf_models import (
    OWN_FAMILY,
    TOWERS,
    own_family_model,
    published_gpt_oss,
    vision_model,
    with_drafter,
)
from mlx_models import (
    FINGERPRINTS,
    NAMES,
    PUBLISHED_KEYS,
    ROUNDED,
    as_published,
    fingerprint,
    mlx_model,
)
from PIL import Image, ImageDraw
from real_engines import asking
from safetensors.torch import save_file
from seeing_models import SEEING, chat_about, logits_on, seeing_model, write_picture, write_rows
from support import (
    ROOT,
    answers,
    command,
    drawn,
    edit_json,
    opened,
    pretrained,
    read_json,
    relative,
    run,
    succeeds,
)

from stages.engines.agreement import log_probabilities
from stages.formats.mlx.format import MlxFolder
from stages.models.model import model_of
from stages.numerics.quantized import Quantized

pytestmark = pytest.mark.engine
BIN = ROOT / ".engines/mlx/bin"
IN_ENGINE = "--engine", "mlx", "--engine-path", BIN


@pytest.fixture(scope="module")
def ask():
    with asking("mlx", "mlx_logits.py") as ask:
        yield ask


@pytest.fixture(scope="module")
def logits(ask):
    return lambda folder, **options: ask(folder, TOKENS, **options)


def assert_runs_as_we_do(logits, folder, source=None):
    """With a source, also as that does with the folder's weights, so that no setting is lost on
    both our ways.
    """
    stores, found = [opened(folder)], logits(folder).log_softmax(-1)
    if source:
        stores.append(MlxFolder.align_with_source(stores[0], opened(source))[0])
        assert model_of(stores[1]).folder == source
        succeeds("verify", folder, "--against", source)
    for store in stores:
        assert (found - log_probabilities(store, TOKENS, torch.float32)).abs().max() < 1e-3


def assert_mlx_vlm_does_as_it_is_said_to(logits, output):
    expected = logits(output)
    try:
        gap = relative(logits(output, loader="mlx_vlm"), expected)
    except AssertionError as error:
        gap = error
    assert (isinstance(gap, float) and gap < 1e-3) == (
        answers(output)["mlx_vlm"] != "does not load"
    ), gap


def converted(model, *flags):
    command = [
        BIN / "mlx_lm",
        "convert",
        "--hf-path",
        Path(model).absolute(),
        "--mlx-path",
        "theirs",
        *flags,
    ]
    subprocess.run(command, check=True, capture_output=True)
    return Path("theirs")


@pytest.mark.parametrize("name", NAMES)
def test_each_family_runs_as_we_run_it(logits, name):
    model = mlx_model(name)
    output = run(*ROUNDED, "quant.bits=8", f"model.path={model}")
    assert_runs_as_we_do(logits, output, model)
    assert_mlx_vlm_does_as_it_is_said_to(logits, output)
    assert relative(logits(output), pretrained(model)(TOKENS).logits[0]) < 0.2
    if os.getenv("UPDATE_FINGERPRINTS"):
        FINGERPRINTS.write_text(
            json.dumps(read_json(FINGERPRINTS) | {name: fingerprint(output)}).replace("],", "],\n")
        )
    assert fingerprint(output) == pytest.approx(read_json(FINGERPRINTS)[name], abs=0.05)


@pytest.mark.parametrize("words", ["quant.exclude=[*embed_tokens]", "quant.bits=8"])
def test_gemma_3_loads_in_mlx_vlm_only_with_a_float_embedding_that_is_its_head(logits, words):
    output = run(
        *ROUNDED, words, f"model.path={mlx_model('gemma3', tie_word_embeddings='exclude' in words)}"
    )
    assert (answers(output)["mlx_vlm"] == "loads") == ("exclude" in words)
    assert_mlx_vlm_does_as_it_is_said_to(logits, output)


def test_the_docs_family_runs(logits, docs_files):
    model = own_family_model()
    output = run(*ROUNDED, "quant.bits=8", f"model.path={model}", OWN_FAMILY)
    assert relative(logits(output), pretrained(model)(TOKENS).logits[0]) < 0.03
    succeeds("verify", output, "--against", model, "--trust")


def test_an_indexer_chooses_the_tokens_that_it_does_in_transformers(logits):
    model = mlx_model("glm_moe_dsa", index_topk=8)
    assert_runs_as_we_do(logits, run(*ROUNDED, "quant.bits=8", f"model.path={model}"), model)


def test_mistral_with_a_window_in_every_layer_runs_up_to_there(logits):
    output = run(
        *ROUNDED,
        f"model.path={mlx_model('mistral', sliding_window=4096, max_position_embeddings=32768)}",
    )
    assert read_json(output / "config.json")["max_position_embeddings"] == 4096
    assert_runs_as_we_do(logits, output, Path("model"))


@pytest.mark.parametrize("name", PUBLISHED_KEYS)
def test_a_config_in_the_published_spelling_loads_in_both(logits, name):
    model = as_published(name)
    output = run(*ROUNDED, "quant.bits=8", f"model.path={model}")
    assert_runs_as_we_do(logits, output, model)
    assert_mlx_vlm_does_as_it_is_said_to(logits, output)


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * (n != "llama3")) for n in FAMILIES]
)
def test_every_key_is_obeyed_or_refused(logits, name):
    wrong, usual = {}, {"sliding_window": 512} if name == "gemma2" else {}
    for key in changes_of(name):
        if changed_model(name, key, **usual) is not None and (
            output := written(*ROUNDED, "quant.bits=8")
        ):
            as_the_source = MlxFolder.align_with_source(opened(output), opened("model"))[0]
            expected = log_probabilities(as_the_source, TOKENS, torch.float32)
            try:
                assert (
                    answers(output)["mlx"] == "departs"
                    or (logits(output).log_softmax(-1) - expected).abs().max() < 2e-3
                )
            except AssertionError as error:
                wrong[key] = str(error)[:100]
    assert not wrong


@pytest.mark.parametrize("name", ["qwen3_moe", "qwen3_5", "qwen3_next"])
def test_we_read_the_float_folder_that_mlx_lm_saves(logits, name):
    ours = run(*ROUNDED, "quant.bits=8", f"model.path={mlx_model(name)}")
    floats = converted(ours, "--dequantize")
    assert "quantization" not in read_json(floats / "config.json")
    assert_runs_as_we_do(logits, floats)
    folder = run("recipe=convert", "export=hf", f"model.path={floats}", output="folder")
    assert relative(pretrained(folder)(TOKENS).logits[0], logits(ours)) < 1e-3


@pytest.mark.parametrize("name", TOWERS)
def test_a_vision_models_language_model_runs(logits, name):
    vision_model(name)
    assert_runs_as_we_do(
        logits, run(*ROUNDED, "export.vision=false", "model.path=model"), Path("model")
    )


@pytest.mark.parametrize("case", [*SEEING, "gemma4, causal"])
def test_a_vision_model_gives_transformers_logits_on_a_picture(ask, case):
    name = case.removesuffix(", causal")
    model = seeing_model(name, **{"use_bidirectional_attention": None} if "causal" in case else {})
    chats = write_rows("chats.jsonl", [{"messages": chat_about(write_picture("a.png"))}])
    output = run(*ROUNDED, "quant.bits=8", "quant.rotate=none", "model.path=model")
    succeeds("verify", output, "--against", "model")
    (sample,) = drawn("model", "recipe=gptq", "quant.group_size=32", f"data.path={chats}")
    inputs = {key: value.contiguous() for key, value in sample.pictures.inputs().items()}
    ids = inputs.pop("input_ids")
    save_file(inputs, "inputs.safetensors")
    expected = logits_on(with_weights_of(output, model), sample)
    found = ask(output, ids, loader="mlx_vlm", pictures=str(Path("inputs.safetensors").absolute()))
    assert answers(output)["mlx_vlm"] == (
        "loads" if relative(found, expected) < 2e-3 else "departs"
    )
    assert (answers(output)["mlx_vlm"] == "departs") == (case == "gemma4")
    assert transformers.AutoConfig.from_pretrained(output).model_type == name
    if answers(output)["mlx"] == "loads":
        assert relative(ask(output, TOKENS), model(TOKENS).logits[0]) < 2e-3
    else:
        with pytest.raises(AssertionError, match="not supported"):
            ask(output, TOKENS)


def with_weights_of(folder, model):
    """transformers' model, with the folder's rounded weights as our reader finds them."""
    store = MlxFolder.align_with_source(opened(folder), opened("model"))[0]
    table = model_of(store).table
    for info in (info for info in table.weights if isinstance(store[info.weight], Quantized)):
        values = store[info.weight].read()
        if info.kind != "expert":
            model.get_parameter(info.live).copy_(values)
        elif info.part == "down":
            model.get_parameter(f"{info.live}.down_proj")[info.expert] = values
        else:
            model.get_parameter(f"{info.live}.gate_up_proj")[info.expert].chunk(2)[
                info.part == "up"
            ].copy_(values)
    return model


@pytest.mark.parametrize(
    "words",
    [
        "bits=2",
        "bits=3 group_size=32",
        "bits=4",
        "bits=5 group_size=128",
        "bits=6",
        "mode=mxfp4",
        "mode=nvfp4",
    ],
)
@pytest.mark.parametrize("name", ["llama3", "qwen3_moe", "deepseek_v3"])
def test_each_width_solved_runs_as_we_run_it(logits, data, name, words):
    model, settings = mlx_model(name, hidden_size=128), [f"quant.{each}" for each in words.split()]
    output = run("recipe=mlx", *settings, "evaluate.enabled=false", f"model.path={model}", *data)
    assert_runs_as_we_do(logits, output, model)


def test_a_budgets_mix_runs(logits, data):
    job = (
        "recipe=fit",
        "export=mlx",
        "budget.bits=7",
        "evaluate.enabled=false",
        f"model.path={mlx_model('mixtral')}",
    )
    output = run(*job, *data)
    assert len(read_json(output / "config.json")["quantization"]) > 3
    assert_runs_as_we_do(logits, output)


def test_gptqs_integers_go_in_as_they_are(logits):
    first = run(
        "recipe=gptq", "quant.effort=round", f"model.path={mlx_model('qwen2')}", output="first"
    )
    output = run("recipe=convert", "export=mlx", f"model.path={first}")
    ours = log_probabilities(opened(first), TOKENS, torch.float32)
    assert (logits(output).log_softmax(-1) - ours).abs().max() < 1e-3


def test_gpt_osss_published_experts_are_carried_over(logits, data):
    folder, model = published_gpt_oss()
    output = run(
        "recipe=mlx", "quant.bits=8", "quant.without=[thrift]", f"model.path={folder}", *data
    )
    assert_runs_as_we_do(logits, output, folder)
    assert relative(logits(output), model(TOKENS).logits[0]) < 0.1


@pytest.mark.parametrize("name", ["qwen3_5_moe", "glm4_moe"])
def test_a_layer_that_drafts_is_left_out(logits, name):
    assert_runs_as_we_do(logits, run(*ROUNDED, f"model.path={with_drafter(mlx_model(name))}"))


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        ("qwen3", "affine"),
        ("lfm2_moe", "affine"),
        ("qwen3_5", "affine"),
        ("qwen3", "mxfp4"),
        ("lfm2_moe", "nvfp4"),
    ],
)
def test_we_read_mlx_lms_own_folder(logits, scored, name, mode):
    model = mlx_model(name)
    if name == "qwen3_5":
        model = vision_model(name, Path("whole")) and Path("whole")
        text = read_json(model / "config.json")["text_config"] | {"full_attention_interval": 2}
        edit_json(model / "config.json", text_config=text)
    theirs = converted(
        model, "-q", "--q-mode", mode, *["--q-group-size", "32"] * (mode == "affine")
    )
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


@pytest.mark.slow
def test_smolvlm_describes_a_picture(logits):
    image = Image.new("RGB", (512, 512), "white")
    ImageDraw.Draw(image).ellipse((96, 96, 416, 416), "red")
    image.save("picture.png")
    job = "recipe=mlx", "data.samples=8", "evaluate.enabled=false"
    output = run(*job, "model.path=HuggingFaceTB/SmolVLM-256M-Instruct")
    edit_json(
        output / "preprocessor_config.json", do_image_splitting=False
    )  # one tile, and not seventeen
    asked = "--image", "picture.png", "--prompt", "Describe this picture.", "--max-tokens", "24"
    printed = subprocess.check_output(
        [BIN / "mlx_vlm.generate", "--model", output.absolute(), *asked], text=True
    )
    assert "red" in printed.lower().split() and "circ" in printed, printed


@pytest.mark.slow
def test_an_instruct_model_answers_a_chat_and_stops(logits):
    job = "recipe=mlx", "data.samples=32", "evaluate.enabled=false"
    output = run(*job, "model.path=HuggingFaceTB/SmolLM2-135M-Instruct")
    prompt = "--prompt", "Hello! Who are you?", "--max-tokens", "150"
    printed = subprocess.check_output(
        [BIN / "mlx_lm", "generate", "--model", output.absolute(), *prompt], text=True
    )
    assert "assistant" in printed
    assert "Generation: 150 tokens" not in printed
