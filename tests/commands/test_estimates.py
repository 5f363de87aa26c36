"""What a plan says of time, disk and the KV cache, and what a run says while it goes."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
import transformers
from rich.filesize import decimal as size
from support import IDS, command, manifest, pretrained, refusal, run, succeeds

import quantkiln
from pipeline.cache import CachedResult
from pipeline.output import Output
from pipeline.progress import Progress
from stages.runtime.hidden_states import MemoryBudget


def plan(*words):
    return json.loads(succeeds("plan", *words, "--json"))


@pytest.mark.parametrize(
    "family",
    [
        "qwen3_next",
        "gemma3_text",
        "llama",
        "gpt_oss",
        "gpt2",
        "phi3",
        "gemma4_text",
        "lfm2",
        "gpt_bigcode",
        "nemotron_h",
        "longcat_flash",
    ],
)
@pytest.mark.quick("qwen3_next", "gemma3_text", "llama")
def test_the_kv_cache_grows_as_transformers_own_does(shrunk, family):
    model, planned = (
        pretrained(shrunk(family)),
        quantkiln.plan("convert", {"model.path": shrunk(family), "export": "hf"}),
    )
    growing = in_windows = 0
    for layer in model(
        IDS[:1, :4] % model.config.vocab_size, use_cache=True
    ).past_key_values.layers:
        if getattr(layer, "keys", None) is not None:
            per_token = 2 * (layer.keys[0, :, 0].numel() + layer.values[0, :, 0].numel())
            growing += per_token * (not layer.is_sliding)
            in_windows += per_token * getattr(layer, "sliding_window", 0)
    assert growing + in_windows
    assert (planned.kv_bytes_per_token, planned.kv_bytes_in_windows) == (growing, in_windows)


def test_latent_attention_and_a_quantized_cache(tiny, data):
    transformers.DeepseekV3Config(num_hidden_layers=2, first_k_dense_replace=2).save_pretrained(
        "latent"
    )
    # DeepSeek gives 70,272 bytes for the 61 layers.
    assert plan("recipe=fp8", "model.path=latent")["kv_bytes_per_token"] == 2 * 70_272 // 61
    assert (
        plan("recipe=fp8", "kv=fp8", f"model.path={tiny()}", *data)["kv_bytes_per_token"]
        == 3 * 2 * 64
    )


@pytest.mark.parametrize(
    "job",
    [
        "recipe=gptq quant.effort=best",
        "recipe=fit export=gguf budget.kl=0.05",
        "recipe=fp8 kv=fp8",
        "recipe=gguf",
    ],
)
@pytest.mark.quick("recipe=gguf")
def test_a_run_takes_no_more_disk_than_its_plan_says(tiny, data, scored, job, monkeypatch):
    words, peaks, spilled = (
        (*job.split(), f"model.path={tiny()}", *data, *scored, "memory.hidden_gb=0.0001"),
        [],
        [],
    )
    monkeypatch.setattr("pipeline.estimates.SPARE_BYTES", 100_000)

    def watched(function):
        def measuring(*arguments):
            result = function(*arguments)
            peaks.append(
                sum(path.stat().st_size for path in Path("..").rglob("*") if path.is_file())
            )
            spilled.append(list(Path().rglob("*.hidden")))
            return result

        return measuring

    planned = plan(*words)["disk"]
    monkeypatch.setattr(MemoryBudget, "_spill", watched(MemoryBudget._spill))
    monkeypatch.setattr(Output, "commit", watched(Output.commit))
    run(*words)
    assert max(peaks) <= planned < 4 * max(peaks)
    assert not spilled[-1], "a finished pass has kept its hidden states"


@pytest.mark.parametrize(("window", "tokens"), [(262144, 8192), (16384, 8192), (2048, 2048)])
def test_a_window_holds_no_more_than_the_tokens(window, tokens):
    sizes = {"num_hidden_layers": 1, "max_position_embeddings": 131072, "sliding_window": window}
    transformers.MistralConfig(**sizes).save_pretrained("model")
    total = plan("recipe=fp8", "model.path=model")["bytes"] + tokens * 2 * 1024 * 2
    assert f": {size(total)} with 8,192 tokens" in succeeds(
        "plan", "recipe=fp8", "model.path=model"
    )


def test_a_stopped_run_is_not_refused_for_the_room_that_its_cache_takes(tiny, data, monkeypatch):
    job = "recipe=gptq", f"model.path={tiny()}", *data, "evaluate.enabled=false"
    free = plan(*job)["disk"] - 100_000
    run(*job)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(0, 0, free))
    assert "The run needs" in refusal(*job)
    Path("stopped.quantkiln.log").touch()
    run(*job, output="stopped")


def test_a_download_that_does_not_fit_is_refused_before_it_starts(tiny, monkeypatch):
    sizes = {
        "model.safetensors": 5e9,
        "pytorch_model.bin": 5e9,
        "onnx/model.onnx": 5e9,
        "figure.png": 1e8,
    }

    def download(name, dry_run=False, **options):
        assert dry_run or "safetensors" not in str(options)
        files = [
            SimpleNamespace(filename=name, file_size=int(size), will_download=True)
            for name, size in sizes.items()
        ]
        return files if dry_run else tiny()

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(0, 0, 10**9))
    assert 5.2e9 < plan("recipe=fp8", "model.path=org/model")["disk"] < 5.4e9
    assert "The run needs 5.3 GB" in refusal("recipe=fp8", "model.path=org/model")


def test_a_plan_for_a_gpu_needs_only_the_config():
    transformers.LlamaConfig(num_hidden_layers=2, dtype="bfloat16").save_pretrained("model")
    job = "recipe=gguf", "model.path=model", "memory.ram_gb=1"
    there, here = (plan(*job, f"device={device}") for device in ("cuda", "cpu"))
    assert (
        there["gpu_memory"] > here["peak_memory"] > there["peak_memory"] and not here["gpu_memory"]
    )
    assert ("sees no GPU" in str(there["warnings"])) != torch.cuda.is_available()


def test_the_time_left_is_the_whole_jobs(monkeypatch, capsys):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr("pipeline.progress.time.monotonic", lambda: clock.now)
    progress = Progress()
    progress.pending = lambda: {"solve": 9999, "evaluate": 50, "write": 10}
    with progress.job(), progress.track("solve", 4) as advance:
        clock.now = 20
        advance(1)
    assert "solve: 25%. The job: 14%, 0:02:00 left" in capsys.readouterr().err


@pytest.mark.further
@pytest.mark.posix("Windows has no pseudo-terminals")
def test_a_terminal_gets_one_bar(tiny, data):
    ours, theirs = os.openpty()
    words = sys.executable, "-m", "quantkiln", "run", "recipe=gptq", f"model.path={tiny()}", *data
    shown = ""
    with subprocess.Popen(
        words, stderr=theirs, stdout=subprocess.DEVNULL, env=os.environ | {"TERM": "xterm"}
    ):
        os.close(theirs)
        with suppress(OSError):  # which ends a terminal's output
            while True:
                shown += os.read(ours, 4096).decode(errors="replace")
    assert shown.count("\x1b[?25l") == 1 and re.search(
        r"solve .*\d:\d\d:\d\d left", shown
    )  # which hides the cursor


def test_an_interrupted_run_says_what_is_kept_and_goes_on_from_there(
    tiny, data, monkeypatch, request
):
    inherited = signal.signal(
        signal.SIGINT, signal.default_int_handler
    )  # a background job ignores the signal
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    job, put = ("recipe=gptq", f"model.path={tiny()}", *data), CachedResult.put

    def interrupting(cached, *arguments):
        part = put(cached, *arguments)
        signal.raise_signal(signal.SIGINT)
        return part

    with monkeypatch.context() as patch:
        patch.setattr(CachedResult, "put", interrupting)
        stopped = command("run", *job, "output=out")
    kept = re.search(r"finished work, in (\d) parts.* Run the same command", stopped.err)
    assert stopped.code == 130 and manifest(run(*job))["reused"]["solutions"] == int(kept[1])
