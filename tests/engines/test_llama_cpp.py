"""GGUF files in the real llama.cpp, which `make engines` installs."""

import subprocess
from pathlib import Path
from typing import get_args

import gguf
import pytest
import torch
import transformers
from gguf_models import MODELS, TOKENIZER_VOCAB, TOKENIZERS, gguf_model, write_tokenizer
from huggingface_hub import snapshot_download
from support import ROOT, command, pretrained, run, succeeds
from tokenizers import Tokenizer

from stages.data.shipped import some_prose
from stages.engines.llama_cpp_programs import AWKWARD_TEXT, LlamaCpp
from stages.schemes.gguf_mixes import Mix

pytestmark = pytest.mark.slow
FLOAT = "recipe=convert", "export=gguf"
INSTRUCT = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def engine():
    subprocess.run(["make", ".engines/llama_cpp/installed"], cwd=ROOT, check=True, capture_output=True)
    return LlamaCpp.at(ROOT / ".engines/llama_cpp", 600)


def in_engine(engine):
    return "--engine", "llama_cpp", "--engine-path", engine.folder


def call(engine, program, *words):
    arguments = [engine.folder / program, *map(str, words)]
    return subprocess.run(arguments, check=True, capture_output=True, text=True, stdin=subprocess.DEVNULL).stdout


def types_in(file):
    return {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(file).tensors}


@pytest.mark.parametrize("name", MODELS)
def test_a_float_file_gives_transformers_log_probabilities(engine, name):
    model = gguf_model(name)
    answer = engine.answer(run(*FLOAT, f"model.path={model}") / "model.gguf", 96, 20)
    for module in (reference := pretrained(model)).modules():
        if "GELU" in type(module).__name__:  # which llama.cpp looks up in a table of float16
            module.forward = lambda values, exact=module.forward: exact(values.half().float()).half().float()
    expected = reference(torch.tensor([answer["tokens"]])).logits[0, answer["first"] :].log_softmax(-1)
    gaps = [abs(value - expected[at, token]) for at, row in enumerate(answer["rows"]) for token, value in row]
    assert len(gaps) == 47 * 20
    assert max(gaps) < 2e-3
    assert sorted(gaps)[len(gaps) // 2] < 2e-4


@pytest.mark.parametrize("name", MODELS)
def test_a_solved_file_runs_as_we_run_it(engine, data, name):
    model = gguf_model(name)
    succeeds("verify", run("recipe=gguf", f"model.path={model}", *data), "--against", model, *in_engine(engine))


@pytest.mark.parametrize("mix", get_args(Mix))
@pytest.mark.parametrize(("family", "experts"), [("llama", {}), ("gpt2", {}), ("mixtral", {"num_local_experts": 8})])
def test_each_mix_has_llama_quantizes_types_and_we_read_its_file(engine, tiny, mix, family, experts):
    model = tiny(family, num_hidden_layers=2 if experts else 16, **experts)
    floats = run(*FLOAT, f"model.path={model}", output="floats") / "model.gguf"
    call(engine, "llama-quantize", floats, "theirs.gguf", mix, 1)
    ours = run("recipe=gguf", "quant.effort=round", f"quant.type={mix}", f"model.path={model}") / "model.gguf"
    assert types_in(ours) == types_in("theirs.gguf")
    if family == "llama":
        succeeds("verify", "theirs.gguf", "--against", model)
        succeeds("verify", ours, "--against", model, *in_engine(engine))


def test_verify_sees_a_file_that_llama_cpp_computes_or_cuts_otherwise(engine, monkeypatch):
    model = write_tokenizer(gguf_model("granite", vocab_size=TOKENIZER_VOCAB), "qwen2")
    file = run(*FLOAT, f"model.path={model}") / "model.gguf"
    Path("bad.gguf").write_bytes(file.read_bytes().replace(b"qwen2", b"gpt-2"))
    assert "gives other token ids" in command("verify", "bad.gguf", "--against", model, *in_engine(engine)).out
    monkeypatch.setattr("stages.formats.gguf.tensors._paired", lambda place, model, rows, back=False: rows)
    assert "Problem: The log-probabilities" in command("verify", file, *in_engine(engine)).out


@pytest.mark.parametrize("kind", TOKENIZERS)
def test_each_kind_of_tokenizer_gives_transformers_ids(engine, kind):
    model = write_tokenizer(gguf_model("mistral", vocab_size=TOKENIZER_VOCAB), kind)
    file, text = (
        run(*FLOAT, f"model.path={model}") / "model.gguf",
        f"{some_prose()}<|end|>a <think> b{AWKWARD_TEXT}</s>",
    )
    expected = transformers.PreTrainedTokenizerFast.from_pretrained(model)(text).input_ids
    assert engine.token_ids(file, text) == expected


@pytest.mark.parametrize("name", [INSTRUCT, "openai-community/gpt2", "ibm-granite/granite-3.1-1b-a400m-instruct"])
def test_real_tokenizers_give_transformers_ids(engine, name):
    folder = snapshot_download(name, allow_patterns=["config.json", "tokenizer*", "vocab.json", "merges.txt"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = gguf_model("granite", vocab_size=len(tokenizer))
    for path in Path(folder).glob("tokenizer*"):
        (model / path.name).write_bytes(path.read_bytes())
    file = run(*FLOAT, f"model.path={model}") / "model.gguf"
    text = some_prose() + AWKWARD_TEXT + " ".join(tokenizer.all_special_tokens)
    assert engine.token_ids(file, text) == Tokenizer.from_file(f"{folder}/tokenizer.json").encode(text).ids
    # transformers leaves out SmolLM2's cut before digits, which shows after two spaces and in other scripts.
    text = text.replace("  1", " 1").replace(" \u0661", "\u0661")
    assert engine.token_ids(file, text) == tokenizer(text).input_ids


def test_an_instruct_model_answers_a_chat_and_stops(engine):
    output = run("recipe=gguf", "quant.effort=round", f"model.path={INSTRUCT}")
    chat = "--jinja", "--single-turn", "--conversation", "--special", "--temp", 0, "--predict", 200
    answer = call(
        engine, "llama-completion", "-m", output / "model.gguf", *chat, "-p", "What is the capital of France?"
    )
    assert "Paris" in answer
    assert answer.rpartition("assistant")[2].count("<|im_end|>") == 1
