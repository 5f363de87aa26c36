"""What planning predicts of each engine."""

import json
import re

import pytest
from engine_cases import ENGINES, FAMILIES, ON_EVERY_FAMILY, ON_LLAMA, keys_for
from support import ROOT, command, manifest, run, succeeds
from tiny_models import tiny_config

from pipeline.plan import make_plan
from quantkiln.compose.job import compose
from quantkiln.compose.overrides import parse

ROUNDED = "recipe=gptq", "quant.effort=round"


@pytest.mark.parametrize(
    ("family", "words", "message"),
    [
        (
            "llama",
            "engine=vllm quant.symmetric=false",
            "zero points in GPTQ files. Use export=compressed_tensors or export=awq",
        ),
        ("llama", "engine=vllm quant.effort=full quant.desc_act=true", "Use quant.desc_act=false"),
        (
            "llama",
            "engine=sglang quant.group_size=64 parallel.tp=2",
            "a multiple of 128 inputs and 64 outputs. Use export=",
        ),
        ("mixtral", "engine=sglang quant.exclude=[*experts*]", "float experts in GPTQ files"),
        ("llama", "engine=transformers", "further packages (gptqmodel and optimum). Use export=compressed_tensors."),
        ("gpt2", "engine=transformers export=compressed_tensors", "transformers misreads"),
        ("llama", "engine=trtllm", "TensorRT-LLM refuses export=gptq"),
        ("llama", "engine=llama_cpp", "llama.cpp refuses export=gptq"),
        ("llama", "engine=vllm export=trtllm export.gpu_arch=sm80", "vLLM refuses export=trtllm"),
        ("llama", "engine=tgi", "engine must be vllm"),
    ],
)
def test_a_named_engine_refuses_while_planning(tiny, family, words, message):
    assert message in command("plan", *ROUNDED, f"model.path={tiny(family)}", *words.split()).err


def test_the_summary_says_who_takes_it_and_how_to_serve_it(tiny):
    summary = succeeds("run", *ROUNDED, f"model.path={tiny()}", "output=out")
    assert "Loads in: vLLM and SGLang" in summary and "Next: vllm serve out --tensor-parallel-size 1" in summary
    assert "further packages" in summary and "export=compressed_tensors" in summary and "Warning" not in summary
    chosen = run(*ROUNDED, f"model.path={tiny()}", "engine=sglang", output="chosen")
    assert manifest(chosen)["commands"] == ["python -m sglang.launch_server --model-path chosen --tp 1"]


def test_an_output_that_no_engine_takes_is_warned_of_and_gets_no_command(tiny):
    written = manifest(run(*ROUNDED, f"model.path={tiny()}", "quant.bits=3"))
    assert "vLLM refuses GPTQ files of 2 or 3 bits" in written["warnings"][0] and not written["commands"]


def seen():
    """The cells of the table in docs/engines.md, by family and keys."""
    table = (ROOT / "docs/engines.md").read_text().partition("<!-- make engines -->")[2].partition("<!-- end -->")[0]
    rows = {
        name.strip("`"): rest.split(" | ") for name, rest in re.findall(r"^\| (.+?) \| (.+) \|$", table, re.MULTILINE)
    }
    found = {("llama", keys): rows[keys] for keys in ON_LLAMA}
    for family in FAMILIES:
        cells = zip(ON_EVERY_FAMILY, rows[family], strict=True)
        found |= {(family, keys_for(family, column)): cell.split(" / ") for column, cell in cells}
    return found


@pytest.mark.parametrize("family", FAMILIES)
def test_predictions_are_what_the_engines_were_seen_to_do(family):
    config = tiny_config(family, **FAMILIES[family][1])
    config.dtype = "bfloat16"
    config.save_pretrained("model")
    for keys, cells in ((keys, cells) for (own, keys), cells in seen().items() if own == family):
        job = compose(parse(["recipe=base", "model.path=model", "data.seq_len=48", *keys.split()])).job
        verdicts = make_plan(job).session.report.checkpoints["."]["engines"]
        for engine, cell in zip(ENGINES, cells, strict=True):
            assert cell in ("right", "stand-in", "predicted", "not here")
            assert bool(verdicts.get(engine, True)) == (cell == "predicted"), (keys, engine, json.dumps(verdicts))
