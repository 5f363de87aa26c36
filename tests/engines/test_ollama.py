"""GGUF files in the real Ollama, which `make engines` installs."""

import subprocess

import pytest
from gguf_models import MODELS, TOKENIZER_VOCAB, TOWERS, gguf_model, vision_model, with_drafter, write_tokenizer
from support import ROOT, command, manifest, run

from stages.engines.ollama_server import Ollama

pytestmark = pytest.mark.slow
CASES = [*(name for name in MODELS), *(f"{name}, tower" for name in TOWERS), "qwen3_5, drafter", "glm4_moe, drafter"]


@pytest.fixture(scope="module")
def engine():
    subprocess.run(["make", ".engines/ollama/installed"], cwd=ROOT, check=True, capture_output=True)
    return Ollama.at(ROOT / ".engines/ollama", 120)


@pytest.mark.parametrize("case", CASES)
def test_it_does_what_a_run_says_of_it(engine, case):
    name = case.removesuffix(", tower").removesuffix(", drafter")
    if case.endswith("tower"):
        vision_model(name)
    else:
        sizes = {"vocab_size": TOKENIZER_VOCAB} | (
            {"vocab_size_per_layer_input": TOKENIZER_VOCAB} if "4" in name else {}
        )
        model = write_tokenizer(gguf_model(name, **sizes), "gemma" if "gemma" in name else "qwen2")
        with_drafter(model) if case.endswith("drafter") else None
    output = run("recipe=convert", "export=gguf", "model.path=model")
    result = command("verify", output, "--engine", "ollama", "--engine-path", engine.program)
    said = manifest(output)["checkpoints"]["."]["engines"]["ollama"]["answer"]
    assert (said == "loads") == ("OK" in result.out), result.out


def test_an_instruct_model_answers_a_chat_and_stops(engine):
    job = "recipe=gguf", "quant.effort=round", "evaluate.enabled=false", "engine=ollama"
    output = run(*job, "model.path=HuggingFaceTB/SmolLM2-135M-Instruct")
    with engine.serving(output / "model.gguf") as ask:
        messages = [{"role": "user", "content": "What is the capital of France?"}]
        reply = ask("chat", messages=messages, options={"temperature": 0, "num_predict": 200})
        assert "<|im_start|>" in ask("show")["template"]
    assert "Paris" in reply["message"]["content"] and reply["done_reason"] == "stop"
