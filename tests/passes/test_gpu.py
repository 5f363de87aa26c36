"""The passes on a GPU if there is one, and else on a stand-in for it."""

from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from mock_gpu import CUDA, mock_gpu
from support import VOCAB, digests, manifest, refusal, run, write_ids

from pipeline.precision import full_precision
from stages.numerics.device_check import checked
from stages.numerics.hessian import Moments
from stages.numerics.products import add_gram, mirrored
from stages.numerics.sweep import sweep

SLOW = pytest.mark.slow


def test_the_stand_in_refuses_mixed_devices_and_counts_waits():
    with mock_gpu() as waits:
        there = torch.ones(3, device=CUDA) * torch.tensor(2)
        with pytest.raises(AssertionError, match="both devices"):
            there + torch.ones(3)
        assert there.is_cuda and not waits
        assert (float(there.sum()), there.cpu().is_cuda, waits.total()) == (6, False, 2)


@pytest.mark.parametrize(
    ("family", "scheme"),
    [
        ("gpt2", "quant=gptq quant.effort=best quant.symmetric=false quant.head=true"),
        pytest.param("granitemoe", "quant=fp8_static quant.effort=full kv=fp8", marks=SLOW),
        pytest.param("granitemoe", "quant=gptq quant.effort=best", marks=SLOW),
        pytest.param("granitemoe", "quant=nvfp4", marks=SLOW),
        pytest.param("qwen2", "quant=gguf quant.type=IQ3_XXS", marks=SLOW),
        pytest.param("llama", "quant=mxfp4 quant.effort=fast", marks=SLOW),
        pytest.param("llama", "quant=gptq quant.desc_act=true kv=int8", marks=SLOW),
    ],
)
def test_a_gpu_scores_what_the_cpu_does(tiny, data, family, scheme):
    # The devices may multiply in different dtypes. On the few calibration tokens, that alone moves a KL by a sixth.
    # With experts, the few tokens whose routing flips decide the KL, so it takes many to settle.
    held_out = torch.randint(VOCAB, (96, 64), generator=torch.Generator().manual_seed(2))
    scored = f"evaluate.path={write_ids(Path('held_out.jsonl'), held_out)}", "evaluate.samples=96"
    job = "recipe=evaluate", f"model.path={tiny(family, num_hidden_layers=2)}", *data, *scored, *scheme.split()
    with nullcontext() if torch.cuda.is_available() else mock_gpu():
        spilling = manifest(run(*job, "device=cuda", "memory.hidden_gb=0.0003", output="gpu"))
    assert spilling["machine"]["device"] == "cuda"
    assert spilling["metrics"]["kl"] == pytest.approx(manifest(run(*job, "device=cpu"))["metrics"]["kl"], rel=0.1)


@pytest.mark.skipif(torch.cuda.is_available(), reason="only the stand-in counts waits")
def test_the_solver_waits_no_more_often_for_more_batches_or_experts(tiny, data):
    def waits(samples, experts):
        model = tiny("mixtral", num_hidden_layers=2, hidden_size=64, intermediate_size=64, num_local_experts=experts)
        job = "recipe=gptq", "quant.group_size=32", "export=compressed_tensors", f"model.path={model}", *data
        with mock_gpu() as counts:
            run(*job, f"data.samples={samples}", "device=cuda", "evaluate.enabled=false", output=f"out{samples}")
        # Reading weights, embedding samples, and running transformers' own experts once.
        needed = ("Runner.", "OuterModel.", "LazyWeight.", "bytes_of", "check_layer")
        return {name: count for name, count in counts.items() if not name.startswith(needed)}

    waits(1, 2)  # which makes what is made only once
    few, many = waits(2, 2), waits(4, 6)
    # The number of each expert's tokens is a shape. It is fetched once for each batch, layer and stream.
    assert many.pop("Routing.by_expert") - few.pop("Routing.by_expert") <= 2 * 2 * 2
    assert few == many and "Factors.of.<locals>.failures" in few


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_gpu_sums_a_wide_hessian_in_strips(dtype):
    rows = torch.randn(16, 2100, generator=torch.Generator().manual_seed(0)).bfloat16().float()
    with nullcontext() if torch.cuda.is_available() else mock_gpu():
        device = "cuda" if torch.cuda.is_available() else CUDA
        add_gram(total := torch.zeros(2100, 2100, device=device), rows.to(device), dtype)
        assert not total[2048:, :2048].any()
        assert torch.allclose(mirrored(total).cpu(), rows.T @ rows, atol=1e-4)


@pytest.mark.skipif(torch.cuda.is_available(), reason="the faults are put into the stand-in")
@pytest.mark.parametrize("fault", ["float32 sums", "a solved layer"])
def test_a_gpu_that_computes_otherwise_stops_the_run(tiny, data, monkeypatch, fault):
    def like_tf32(total, left, right, _):
        total.addmm_(*((each.half().float() if each.is_cuda else each) for each in (left.T, right)))

    def without_feedback(weights, feedback, *rest):
        return sweep(weights, feedback * (not feedback.is_cuda), *rest)

    checked.cache_clear()
    faults = {"float32 sums": ("products.add_product", like_tf32), "a solved layer": ("gptq.sweep", without_feedback)}
    monkeypatch.setattr(f"stages.numerics.{faults[fault][0]}", faults[fault][1])
    with mock_gpu():
        assert f"In a trial of {fault}, cuda:99" in refusal("recipe=gptq", f"model.path={tiny()}", *data, "device=cuda")


@pytest.mark.skipif(torch.cuda.is_available(), reason="only the stand-in counts waits")
def test_scales_are_searched_on_the_gpu_and_plain_rounding_is_not(tiny):
    job = "quant.effort=round", f"model.path={tiny(num_hidden_layers=1)}", "workers=1"
    for recipe, is_there in (("gguf", True), ("gptq", False)):
        with mock_gpu() as waits:
            there = digests(run(f"recipe={recipe}", *job, "device=cuda", output=recipe))
        assert any(name.startswith("rounded") for name in waits) == is_there
        assert there == digests(run(f"recipe={recipe}", *job, "device=cpu", output=f"{recipe}-cpu"))


@pytest.mark.parametrize("setting", ["torch.set_float32_matmul_precision('medium')", "cuda.fp32_precision = 'tf32'"])
def test_a_run_computes_in_full_precision_and_restores_the_callers(tiny, data, monkeypatch, setting):
    cuda, cpu, seen, add = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul, set(), Moments.add

    def state():
        return cuda.fp32_precision, cpu.fp32_precision, torch.is_autocast_enabled("cpu")

    monkeypatch.setattr(Moments, "add", lambda *arguments: seen.add((*state(), cuda.allow_tf32)) or add(*arguments))
    with full_precision(), torch.autocast("cpu"):
        exec(setting)
        before = state()
        run("recipe=gptq", f"model.path={tiny(num_hidden_layers=1)}", *data, "evaluate.enabled=false")
        assert state() == before and before[0] == "tf32" and seen == {("ieee", "ieee", False, False)}
