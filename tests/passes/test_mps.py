"""The passes on a stand-in for a Mac's GPU."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import mean

import pytest
import torch
from mock_gpu import MPS, mock_gpu
from support import command, digests, manifest, refusal, run, succeeds

from pipeline.entry import Entry
from pipeline.work import Work
from stages.numerics.device_check import checked
from stages.numerics.grids import FP8, Encoding, Grid
from stages.numerics.lazy_rounding import rounded
from stages.numerics.rounding import Rounding

pytestmark = pytest.mark.skipif(
    torch.cuda.is_available(), reason="device=auto would take the real GPU"
)
SLOW = pytest.mark.slow


def test_the_stand_in_refuses_what_mps_lacks():
    with mock_gpu(MPS):
        there = torch.eye(3, device=MPS)
        assert torch.linalg.cholesky_ex(there)[0].device == MPS
        for dtype in (torch.float64, torch.float8_e4m3fn):
            with pytest.raises(TypeError):
                there.to(dtype)
        with pytest.raises(NotImplementedError, match="take"):
            there.take(there[0].long())


def test_fp8_is_rounded_without_the_dtype_as_with_it():
    every_bfloat16 = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16).float()
    values = every_bfloat16[every_bfloat16.isfinite()]
    expected = values.clamp(-448, 448).to(torch.float8_e4m3fn).float()
    with mock_gpu(MPS):
        assert torch.equal(FP8.snap_(values.to(MPS)).cpu(), expected)


@pytest.mark.parametrize(
    ("family", "job"),
    [
        pytest.param("llama", "recipe=mlx quant.effort=fast", id="mlx"),
        pytest.param("mixtral", "recipe=fp8 quant=fp8_static quant.effort=fast kv=fp8", id="fp8"),
        pytest.param(
            "llama",
            "recipe=fit export=gguf budget.bits=4.5 quant.effort=best",
            id="fit",
            marks=SLOW,
        ),
        pytest.param("llama", "recipe=gguf quant.type=IQ4_NL", id="nonlinear", marks=SLOW),
        pytest.param("qwen2", "recipe=gguf quant.type=IQ3_XXS", id="vectors", marks=SLOW),
        pytest.param("granitemoe", "recipe=evaluate quant=gptq", id="experts", marks=SLOW),
        pytest.param("llama", "recipe=evaluate quant=nvfp4", id="nvfp4", marks=SLOW),
        pytest.param(
            "llama", "recipe=evaluate quant=mxfp4 quant.effort=fast", id="mxfp4", marks=SLOW
        ),
        pytest.param("llama", "recipe=w8a8", id="smoothing", marks=SLOW),
    ],
)
@pytest.mark.further
def test_auto_takes_it_and_scores_what_the_cpu_does(tiny, data, scored, family, job):
    words = (
        *job.split(),
        f"model.path={tiny(family, num_hidden_layers=1)}",
        *data,
        *scored,
        "evaluate.enabled=true",
    )
    with mock_gpu(MPS):
        there = manifest(run(*words, "workers=1", "memory.hidden_gb=0.0001", output="mps"))
    here = manifest(run(*words))
    assert (there["machine"]["device"], here["machine"]["device"]) == ("mps", "cpu")
    assert there["metrics"]["kl"] == pytest.approx(here["metrics"]["kl"], rel=0.2)
    assert there["warnings"] == here["warnings"]


@SLOW
def test_experts_at_the_best_effort_score_there_what_they_do_on_the_cpu(tiny, data, scored):
    """One run's score varies by a fifth with the seed, so this compares means."""
    model = tiny("granitemoe", num_hidden_layers=1)
    job = (
        "recipe=evaluate",
        "quant=gptq",
        "quant.effort=best",
        f"model.path={model}",
        *data,
        *scored,
    )

    def mean_score(folder, *words):
        outputs = [run(*job, *words, f"seed={seed}", output=f"{folder}{seed}") for seed in range(5)]
        return mean(manifest(output)["metrics"]["kl"] for output in outputs)

    with mock_gpu(MPS):
        there = mean_score("mps", "device=mps", "workers=1", "memory.hidden_gb=0.0001")
    here = mean_score("cpu", "device=cpu")
    assert there == pytest.approx(here, rel=0.2)


@pytest.mark.parametrize("fault", ["wrong", "missing"])
@pytest.mark.quick("missing")
def test_a_failed_trial_sends_auto_to_the_cpu_and_stops_mps(tiny, data, monkeypatch, fault):
    def add_product(total, left, right, _):
        if not left.is_cpu and fault == "missing":
            raise NotImplementedError("no kernel")
        total.addmm_(left.T if left.is_cpu else left.T.half().float(), right)

    checked.cache_clear()
    monkeypatch.setattr("stages.numerics.products.add_product", add_product)
    job = (
        "recipe=fp8",
        "kv=fp8",
        f"model.path={tiny(num_hidden_layers=1)}",
        *data,
        "evaluate.enabled=false",
    )
    with mock_gpu(MPS):
        assert "Use device=cpu" in refusal(*job, "device=mps")
        result = command("run", *job, "output=out")
        assert "already holds this result" in succeeds("run", *job, "output=out")
    assert (
        not result.code and "So this run uses the CPU" in result.out and "stopped" not in result.err
    )
    assert (
        manifest("out")["machine"]["device"] == "cpu"
        and "uses the CPU" in manifest("out")["warnings"][0]
    )
    assert digests("out") == digests(run(*job, "device=cpu", output="cpu")) and not list(
        Path().glob("*.log")
    )


def test_the_writers_threads_take_turns_on_it(monkeypatch):
    inside, crowds = [], []

    def fit(self, weight):
        inside.append(weight)
        time.sleep(0.02)
        crowds.append(len(inside))
        inside.pop()
        return torch.ones(1, 4, 1)

    monkeypatch.setattr(Rounding, "fit", fit)
    monkeypatch.setattr(torch.Tensor, "to", lambda self, *_: self)
    weights = [Entry.of(torch.ones(4, 32)) for _ in range(4)]
    members = rounded(
        weights, Rounding(Encoding(Grid("int", 4), (1, 32))), Work("round", lambda: MPS)
    )
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda member: member.parts["scales"].read(), members))
    assert crowds == [1, 1, 1, 1]


def test_a_plan_counts_the_gpus_memory_as_ram(tiny, data):
    job = "recipe=gptq", f"model.path={tiny()}", *data
    planned = json.loads(succeeds("plan", *job, "device=mps", "--json"))
    on_cpu = json.loads(succeeds("plan", *job, "device=cpu", "--json"))
    assert (
        planned["gpu_memory"]
        and planned["peak_memory"] > planned["gpu_memory"] + 0.5 * on_cpu["peak_memory"]
    )
    assert "a Mac with Apple silicon" in refusal(*job, "device=mps")
