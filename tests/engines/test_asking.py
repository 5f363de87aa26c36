"""`verify --engine`: with programs that stand in for vLLM's python and, in the slow tests, with
vLLM itself.
"""

import json
import sys
from pathlib import Path

import pytest
import torch
from support import ROOT, command, copied, edit_json, ends_soon, opened, run, succeeds
from transformers import AutoModelForCausalLM

from stages.engines.agreement import question_about

VLLM = "--engine", "vllm", "--engine-path", ROOT / ".engines/vllm/bin"
needs_vllm = pytest.mark.skipif(not VLLM[-1].is_dir(), reason="`make test-all` installs it")


@pytest.fixture
def out(tiny):
    return run(
        "recipe=gptq", "quant.effort=round", "export=compressed_tensors", f"model.path={tiny()}"
    )


def verified(out, script, *more):
    """The script gets the asking program and the folder of the question as $1 and $2."""
    Path("bin").mkdir(exist_ok=True)
    Path("bin/python").write_text(f"#!/bin/sh\ncd {Path.cwd()}\n{script}\n")
    Path("bin/python").chmod(0o755)
    return command("verify", out, "--engine", "vllm", "--engine-path", "bin", *more)


def answer_from(folder, out):
    tokens = question_about(opened(out), out, 1)["tokens"]
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([tokens])).logits[0, :-1]
    values, ids = logits.float().log_softmax(-1).topk(10)
    rows = [list(zip(*row, strict=True)) for row in zip(ids.tolist(), values.tolist(), strict=True)]
    Path("answer.json").write_text(json.dumps({"version": "0", "dtype": "bfloat16", "rows": rows}))
    return 'cp answer.json "$2"; env > variables'


@pytest.mark.posix("the engine's stand-in is a shell script")
def test_the_same_weights_in_bfloat16_agree_and_others_do_not(tiny, out):
    assert verified(out, answer_from(out, out)).code == 0
    assert {"VLLM_NO_USAGE_STATS=1", "VLLM_HOST_IP=127.0.0.1"} <= set(
        Path("variables").read_text().splitlines()
    )
    result = verified(out, answer_from(tiny(), out))  # the float model is only one rounding away
    assert result.code == 1 and "from ours, and bfloat16 explains up to" in result.out


@pytest.mark.posix("the engine's stand-in is a shell script")
def test_the_engines_own_message_is_shown(out):
    result = verified(out, """echo '{"error": "ValueError: no such kernel"}' > "$2/answer.json" """)
    assert result.code == 1 and "ValueError: no such kernel" in result.out
    assert "code 139: Segmentation fault" in verified(out, "echo Segmentation fault; exit 139").out


@pytest.mark.posix("the engine's stand-in is a shell script")
def test_a_missing_engine_and_a_wrong_path(out, monkeypatch):
    assert "cannot import vllm" in verified(out, f'exec {sys.executable} "$@"').out
    assert (
        "nowhere has no python"
        in command("verify", out, "--engine", "vllm", "--engine-path", "nowhere").err
    )
    monkeypatch.setenv("PATH", "")
    assert "no vllm on PATH" in command("verify", out, "--engine", "vllm").err


@pytest.mark.posix("the engine's stand-in is a shell script")
def test_an_engine_that_hangs_is_stopped_with_its_children(out):
    result = verified(out, "sleep 600 & echo $! > child; wait", "--engine-timeout", "0.5")
    assert result.code == 1 and "no answer in 0.5 s" in result.out
    assert ends_soon(int(Path("child").read_text()))


@pytest.mark.slow
@needs_vllm
@pytest.mark.parametrize("export", ["gptq", "compressed_tensors", "awq"])
def test_vllm_agrees_on_a_real_model(export):
    scheme = "recipe=gptq", "quant.effort=round", "quant.group_size=64", f"export={export}"
    print(succeeds("verify", run(*scheme, "model.path=HuggingFaceTB/SmolLM2-135M"), *VLLM))


@pytest.mark.slow
@needs_vllm
def test_vllm_finds_what_only_it_misreads(shrunk):
    edit_json(
        copied(shrunk("llama")) / "config.json", logit_scale=0.5
    )  # vLLM's Llama obeys it, and transformers' does not
    out = run("recipe=fp8", "model.path=model")
    succeeds("verify", out, "--against", "model")
    result = command("verify", out, *VLLM)
    assert result.code == 1 and "from ours" in result.out


@pytest.mark.slow
@needs_vllm
def test_vllm_refuses_a_config(shrunk):
    result = command(
        "verify",
        run("recipe=gptq", "quant.effort=round", "quant.bits=3", f"model.path={shrunk('llama')}"),
        *VLLM,
    )
    assert result.code == 1 and "Unsupported quantization config" in result.out
