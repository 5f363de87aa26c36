"""The Python API."""

import logging
import os
import random
import subprocess
import sys
from pathlib import Path

import hydra
import pytest
import torch
from hydra.core.config_store import ConfigStore
from support import digests, run, succeeds

import quantkiln


def test_runs_leave_the_process_as_it_was(tiny, ids_file):
    def state():
        root = logging.getLogger()
        return os.getcwd(), root.level, list(root.handlers), random.getstate(), torch.get_rng_state().tolist()

    keys = {"model.path": tiny(), "quant.exclude": ["*down_proj"], "quant.effort": "round", "quant.group_size": None}
    keys |= {"evaluate.path": ids_file, "evaluate.seq_len": 64, "evaluate.samples": 2}
    before = state()
    planned = quantkiln.plan("gptq", keys)
    first, second = (quantkiln.run("gptq", keys | {"output": name}) for name in ("it's, [one]", Path("two")))
    assert state() == before
    assert first.output == Path("it's, [one]").resolve() and first.metrics == second.metrics and first.metrics["kl"] > 0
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
    check = "import sys, quantkiln; quantkiln.run, quantkiln.Result; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)


def test_hydras_own_help():
    assert "--multirun" in succeeds("run", "recipe=fp8", "--hydra-help")


@pytest.mark.parametrize("name", ["a${seed}", r"b\${seed}", "c${"])
def test_a_path_is_literal(tiny, name):
    Path(f"{name}.model").symlink_to(tiny())
    assert quantkiln.run("fp8", {"model.path": Path(f"{name}.model"), "output": Path(name)}).output.name == name
    assert "Identical" in succeeds("replay", name, f"model.path={name}.model")
    assert quantkiln.plan("fp8", {"model.path": tiny(), "output": "text${seed}"}).output.name == "text0"


def test_a_program_keeps_its_own_modules_and_is_told_of_a_clash():
    Path("pipeline.py").write_text("MINE = True")
    program = "import quantkiln, pipeline; print(pipeline.MINE); quantkiln.run"
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert ended.stdout == "True\n" and f"needs the name pipeline, which {Path.cwd()}/pipeline.py has" in ended.stderr
