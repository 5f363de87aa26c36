"""The Python API."""

import json
import logging
import os
import random
import shutil
import signal
import subprocess
import sys
import textwrap
from contextlib import contextmanager
from pathlib import Path

import hydra
import pytest
import torch
from datasets import Dataset
from hydra.core.config_store import ConfigStore
from peft.helpers import rescale_adapter_scale
from support import IDS, command, digests, pretrained, relative, run, succeeds, write_adapter
from transformers import AutoTokenizer

import quantkiln
from stages.data.shipped import some_prose


def test_runs_leave_the_process_as_it_was(tiny, ids_file):
    def state():
        root = logging.getLogger()
        return (
            os.getcwd(),
            root.level,
            list(root.handlers),
            random.getstate(),
            torch.get_rng_state().tolist(),
        )

    keys = {
        "model.path": tiny(),
        "quant.exclude": ["*down_proj"],
        "quant.effort": "round",
        "quant.group_size": None,
    }
    keys |= {"evaluate.path": ids_file, "evaluate.seq_len": 64, "evaluate.samples": 2}
    before = state()
    planned = quantkiln.plan("gptq", keys)
    first, second = (
        quantkiln.run("gptq", keys | {"output": name}) for name in ("it's, [one]", Path("two"))
    )
    assert state() == before
    assert (
        first.output == Path("it's, [one]").resolve()
        and first.metrics == second.metrics
        and first.metrics["kl"] > 0
    )
    assert 0 < first.manifest.files["model.safetensors"].size - planned.bytes < 20_000
    words = (
        "recipe=gptq",
        f"model.path={tiny()}",
        "quant.exclude=[*down_proj]",
        "quant.effort=round",
        "quant.group_size=null",
    )
    assert digests(run(*words)) == digests(first.output)
    with pytest.raises(quantkiln.BoundMissed, match="above evaluate") as missed:
        quantkiln.run("gptq", keys | {"evaluate.max_kl": 1e-9})
    assert (missed.value.result.output / "model.safetensors").exists()
    with pytest.raises(quantkiln.UserError, match=r"Did you mean quant\.bits"):
        quantkiln.plan("gptq", {"quant.bit": 3})


def test_it_works_inside_another_hydra_application(tiny, monkeypatch):
    store = ConfigStore.instance()
    monkeypatch.setattr(store, "repo", dict(store.repo))
    store.store("config", {"defaults": [{"model": "theirs"}, "_self_"]})
    store.store("theirs", {"depth": 3}, group="model")
    with hydra.initialize(version_base="1.3", job_name="theirs"):
        assert quantkiln.run("fp8", {"model.path": tiny()}, quiet=True).is_fresh
        config = hydra.compose("config", return_hydra_config=True)
    assert (config.model, config.hydra.job.name) == ({"depth": 3}, "theirs")


def test_importing_it_brings_no_torch():
    check = (
        "import sys, quantkiln; quantkiln.run, quantkiln.Result; sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", check], check=True)


def test_hydras_own_help():
    assert "--multirun" in succeeds("run", "recipe=fp8", "--hydra-help")


@pytest.mark.parametrize(
    "name",
    [
        "a${seed}",
        pytest.param(r"b\${seed}", marks=pytest.mark.posix("a backslash parts folders")),
        "c${",
    ],
)
def test_a_path_is_literal(tiny, name):
    shutil.copytree(tiny(), f"{name}.model")
    assert (
        quantkiln.run(
            "fp8", {"model.path": Path(f"{name}.model"), "output": Path(name)}
        ).output.name
        == name
    )
    assert "Identical" in succeeds("replay", name, f"model.path={name}.model")
    assert (
        quantkiln.plan("fp8", {"model.path": tiny(), "output": "text${seed}"}).output.name
        == "text0"
    )


def test_a_program_keeps_its_own_modules_and_is_told_of_a_clash():
    Path("pipeline.py").write_text("MINE = True")
    program = "import quantkiln, pipeline; print(pipeline.MINE); quantkiln.run"
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert ended.stdout == "True\n"
    assert f"needs the name pipeline, which {Path('pipeline.py').absolute()} has" in ended.stderr


CHAT = [
    {"role": "user", "content": "Why?"},
    {"role": "assistant", "content": "Because it is so. " * 9},
]
QUICK = {"data.samples": 4, "data.seq_len": 64, "evaluate.enabled": False, "quant.effort": "fast"}


def state_of(model):
    tensors = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    return tensors, (
        str(model),
        model.config.to_dict(),
        [each.training for each in model.modules()],
    )


def assert_unchanged(model, state):
    torch.testing.assert_close(state_of(model)[0], state[0], rtol=0, atol=0)
    assert state_of(model)[1] == state[1]


def test_a_model_and_rows_in_memory_give_the_tensors_of_their_files(tiny):
    folder, texts = tiny(num_hidden_layers=1), textwrap.wrap(some_prose(), 30)[:40]
    model, tokenizer = pretrained(folder).bfloat16().train(), AutoTokenizer.from_pretrained(folder)
    state, table = state_of(model), Dataset.from_dict({"id": range(40), "text": texts[::-1]})
    for name, rows, data in (
        ("texts", [{"text": text} for text in texts], texts),
        ("table", [{"text": text} for text in texts[:30]], table.select(range(39, 9, -1))),
        ("chats", [{"messages": CHAT}] * 3, [CHAT] * 3),
    ):
        Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        files = quantkiln.run(
            "gptq", QUICK | {"model.path": folder, "data.path": "rows.jsonl", "output": f"f/{name}"}
        )
        keys = QUICK | {"output": f"memory/{name}", "cache.enabled": False}
        result = quantkiln.run("gptq", keys, model=model, tokenizer=tokenizer, data=data)
        assert (
            digests(result.output)["model.safetensors"]
            == digests(files.output)["model.safetensors"]
        )
    assert len({digests(each)["model.safetensors"] for each in Path("memory").iterdir()}) == 3
    assert_unchanged(model, state)


def test_a_peft_model_in_memory_is_merged_as_its_saved_adapter_is(tiny):
    folder = tiny(num_hidden_layers=1, dtype=torch.float32)
    state = state_of(model := write_adapter(folder, modules_to_save=["norm"]))
    files = quantkiln.run(
        "fp8", {"model.path": folder, "model.adapter": "adapter", "output": "files"}
    )
    result = quantkiln.run("fp8", model=model)
    assert digests(result.output)["model.safetensors"] == digests(files.output)["model.safetensors"]
    assert "without tokenizer=" in str(result.warnings)
    assert_unchanged(model, state)
    model.merge_adapter()
    with pytest.raises(quantkiln.UserError, match="unmerged"):
        quantkiln.run("fp8", {"output": "twice"}, model=model)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"model": "org/name"}, "Name files in model.path"),
        ({"tokenizer": object()}, "goes with model="),
        ({"data": "text.txt"}, "name a file in data.path"),
        ({"data": iter(["a"])}, "not a list_iterator"),
        ({"data": [object()]}, r"data\[0\] is no text"),
    ],
)
def test_what_is_no_model_or_data_is_refused(given, message):
    with pytest.raises(quantkiln.UserError, match=message):
        quantkiln.run("gptq", **given)
    assert not list(Path("outputs").glob(".*"))


@pytest.mark.posix("a name cannot hold < on Windows")
def test_a_plan_and_a_result_show_as_tables(tiny, ids_file):
    keys = {
        "model.path": tiny(),
        "evaluate.path": ids_file,
        "evaluate.seq_len": 64,
        "output": "<b>",
    }
    plan, result = quantkiln.plan("fp8", keys)._repr_html_(), quantkiln.run("fp8", keys)
    assert (
        "<td>Disk</td>" in plan and f"<td>{result.metrics['top1']:.1%}</td>" in result._repr_html_()
    )
    assert "&lt;b&gt;" in plan and "<b>" not in plan + result._repr_html_()


@pytest.mark.parametrize(
    "options", [{}, {"use_rslora": True}, {"target_parameters": ["experts.down_proj"]}], ids=str
)
def test_a_peft_model_keeps_the_scale_that_it_has_at_the_time(tiny, options):
    model = write_adapter(tiny("mixtral", num_hidden_layers=1), **options)
    usual = model(IDS).logits
    with rescale_adapter_scale(model, 0.25):
        expected, result = (
            model(IDS).logits,
            quantkiln.run("convert", {"export": "hf"}, model=model),
        )
    assert (
        relative(pretrained(result.output)(IDS).logits, expected) < 1e-4 < relative(usual, expected)
    )
    assert not model.peft_config["default"].alpha_pattern


def test_a_temperature_without_do_sample_is_taken(tiny):
    model = pretrained(tiny())
    model.generation_config.temperature = 0.25
    result = quantkiln.run("fp8", model=model)
    assert json.loads((result.output / "generation_config.json").read_text())["temperature"] == 0.25


def test_the_shipped_text_as_a_preset_joins_the_rows_that_are_given(tiny):
    keys = {
        "model.path": tiny(num_hidden_layers=1),
        "data": "mixed",
        "data.samples": 2,
        "data.seq_len": 16,
    }
    result = quantkiln.run("w8a8", keys | {"evaluate.enabled": False}, data=[some_prose()])
    assert result.manifest.checkpoints["."]["provenance"]["texts"] == ("mixed", "data.jsonl")


@contextmanager
def full_disk():
    resource = pytest.importorskip(
        "resource", reason="Windows has no limit on a file's size to stand for a full disk"
    )
    before, handler = (
        resource.getrlimit(resource.RLIMIT_FSIZE),
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN),
    )
    resource.setrlimit(resource.RLIMIT_FSIZE, (200, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
        signal.signal(signal.SIGXFSZ, handler)


def test_a_full_disk_is_told_alike_by_all_that_writes(tiny, scored):
    model, output = pretrained(tiny()), run("recipe=fp8", f"model.path={tiny()}", *scored)
    for given in (
        {"model": model},
        {"data": [some_prose()]},
        {"data": Dataset.from_dict({"text": [some_prose()]})},
    ):
        with pytest.raises(quantkiln.UserError, match="The disk is full"), full_disk():
            quantkiln.run("fp8", **given)
    for words in (
        ("package", output, "package"),
        ("compare", output, "--html", "a.html"),
        ("copy", "fit"),
    ):
        with full_disk():
            result = command(*words)
        assert "The disk is full" in result.err, words
    assert not [path for path in Path().rglob("*") if path.is_file() and output not in path.parents]
