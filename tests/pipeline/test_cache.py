import errno
import json
import os
import random
import re
import sys
import time
from collections import Counter
from pathlib import Path

import pytest
import torch
from support import (
    command,
    copied,
    digests,
    edit_json,
    edit_tensors,
    ended,
    forked_run,
    manifest,
    misses,
    refusal,
    run,
    succeeds,
)
from tiny_models import build_tiny

from pipeline.cache import CachedResult
from stages.passes import driver, solver_steps
from stages.runtime.runner import Runner

PARTS = 5  # of a solved layer: its four steps, and the record of what was seen in it
STAGE = """
from pipeline import Stage

class Scale(Stage):
    def run(self, store, ctx):
        name = "model.layers.0.input_layernorm.weight"
        store[name] = store[name].map(lambda w: w * 2)
"""


@pytest.fixture
def counted(monkeypatch):
    counts = Counter()

    embed, drive = Runner.embed, driver.drive
    monkeypatch.setattr(Runner, "embed", lambda *given: counts.update(["embed"]) or embed(*given))
    monkeypatch.setattr(
        driver, "drive", lambda walk: counts.update([walk.layer_pass.label]) or drive(walk)
    )
    return counts


def parts():
    return sorted(Path(os.environ["XDG_CACHE_HOME"]).glob("quantkiln/results/*/*/*.safetensors"))


@pytest.mark.further
def test_a_sweep_over_tp_calibrates_once(tiny, data, counted):
    out = succeeds(
        "run",
        "-m",
        "recipe=dbrx_int8kv",
        f"model.path={tiny()}",
        *data,
        "parallel.tp=1,2,4",
        "output=sweep",
    )
    assert [counted[label] for label in ("calibrate", "reference", "evaluate")] == [1, 1, 1]
    assert out.count("Reused from the cache: evaluations (4), statistics (3)") == 2
    assert sorted(os.listdir("sweep")) == ["parallel.tp-1", "parallel.tp-2", "parallel.tp-4"]


def test_a_sweep_over_exports_solves_and_scores_once(tiny, data, scored, counted):
    run(
        "-m",
        "recipe=gptq",
        f"model.path={tiny()}",
        *data,
        *scored,
        "export=gptq,compressed_tensors",
    )
    assert (counted["solve"], counted["evaluate"]) == (1, 1)


def test_two_sinks_solve_once_even_with_the_cache_off(tiny, data, scored, counted):
    second = (
        "+stages.second={_target_:stages.Export,needs:[quantize],folder:ct,"
        "format:{_target_:stages.CompressedTensors}}"
    )
    run(
        "recipe=gptq",
        f"model.path={tiny()}",
        *data,
        *scored,
        second,
        "+stages.export.folder=gptq",
        "cache.enabled=false",
    )
    assert counted["solve"] == 1 and not parts()
    for folder in ("out", "out/ct", "out/gptq"):
        succeeds("verify", folder)


@pytest.mark.further
def test_bytes_do_not_depend_on_workers_or_the_cache_and_random_state_is_kept(tiny, data):
    job = (
        "recipe=gptq",
        f"model.path={tiny('granitemoe')}",
        *data,
        "kv=fp8",
        "export=compressed_tensors",
    )
    state = random.getstate(), torch.get_rng_state()
    cold = digests(run(*job))
    assert random.getstate() == state[0] and torch.equal(torch.get_rng_state(), state[1])
    assert digests(run(*job, "workers=1", output="warm")) == cold
    assert digests(run(*job, "workers=5", "cache.enabled=false", output="off")) == cold
    for part in (each for each in parts() if re.match("1|forward1", each.name)):
        part.write_bytes(part.read_bytes()[:-4] + b"oops")
    assert digests(run(*job, output="damaged")) == cold
    assert manifest("damaged")["reused"] == {
        "solutions": 2 * PARTS,
        "statistics": 2,
        "evaluations": 3,
        "references": 5,
    }


def flip_last_byte(path):
    before, content = path.stat(), bytearray(path.read_bytes())
    content[-2] ^= 1
    with path.open("r+b") as file:
        file.write(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize(
    "name", ["model/model.safetensors", "text.txt", "model/tokenizer_config.json"]
)
@pytest.mark.quick("model/model.safetensors")
def test_an_edit_in_place_misses_the_cache_and_fails_replay(tiny, name):
    Path("text.txt").write_text("some words " * 50)
    (copied(tiny()) / "tokenizer_config.json").write_text(
        '{"tokenizer_class": "PreTrainedTokenizerFast"}\t\n'
    )
    job = (
        "recipe=dbrx_int8kv",
        "model.path=model",
        "data.path=text.txt",
        "data.seq_len=32",
        "data.samples=4",
    )
    assert "Identical" in succeeds("replay", run(*job))
    if name.endswith("json"):
        Path(name).write_text(Path(name).read_text().replace("\t", " "))
    else:
        flip_last_byte(Path(name))
    result = command("replay", "out")
    assert result.code == 1 and f"{Path(name)} has changed" in result.out
    assert misses(run(*job, output="again")) and bool(manifest("again")["reused"]) == (
        name == "text.txt"
    )


def test_a_large_files_remembered_digest_is_dropped_when_it_changes(monkeypatch):
    from pipeline import digest

    monkeypatch.setattr(digest, "SETTLED_NS", 0)
    path = Path("large")
    path.write_bytes(bytes(1 << 24))
    first = digest.remembered_digest(path, Path("memory"))
    time.sleep(0.02)
    flip_last_byte(path)
    assert os.listdir("memory") and first != digest.remembered_digest(path, Path("memory"))


def test_a_changed_option_or_stage_source_misses(tiny, data):
    Path("scaling.py").write_text(STAGE)
    stage = "+stages.scale={_target_:scaling.Scale,needs:[load]}", "stages.calibrate.needs=[scale]"
    job = "recipe=dbrx_int8kv", f"model.path={tiny()}", *data, *stage
    run(*job)
    assert manifest(run(*job, output="same"))["reused"]
    assert misses(run(*job, "data.samples=4", output="option"))
    Path("scaling.py").write_text(STAGE.replace("* 2", "* 4"))
    assert misses(run(*job, output="source"))
    assert "add --trust" in command("replay", "source").err
    succeeds("replay", "source", "--trust")


def test_replay_names_a_library_and_an_output(tiny):
    out = run("recipe=fp8", f"model.path={tiny()}")
    recorded = manifest(out)
    recorded["files"]["config.json"]["digest"] = "0"
    edit_json(
        out / "quantkiln.json",
        files=recorded["files"],
        libraries=recorded["libraries"] | {"torch": "1.0"},
    )
    result = command("replay", out)
    assert (
        result.code == 1
        and "The output config.json differs" in result.out
        and "torch was 1.0" in result.out
    )


@pytest.mark.further
def test_a_killed_solve_resumes_at_the_next_layer(tiny, data):
    job = "recipe=gptq", f"model.path={tiny(num_hidden_layers=6)}", *data
    victim = forked_run(*job, "output=out")
    while len(parts()) < 2.5 * PARTS:
        assert victim.is_alive(), ended(victim)
        time.sleep(0.005)
    victim.kill()
    victim.join()
    done = len(parts())
    assert done < 6 * PARTS and not Path("out").exists() and Path("out.quantkiln.log").exists()
    assert manifest(run(*job))["reused"] == {"solutions": done}
    assert digests("out") == digests(run(*job, "cache.enabled=false", output="unbroken"))
    assert sorted(os.listdir()) == ["out", "unbroken"]


@pytest.mark.further
def test_runs_at_the_same_time_share_the_work(tiny, data):
    runs = [
        forked_run("recipe=gptq", f"model.path={tiny()}", *data, f"output={name}") for name in "ab"
    ]
    assert [ended(each).code for each in runs] == [0, 0]
    assert (
        digests("a") == digests("b")
        and [bool(manifest(name)["reused"]) for name in "ab"].count(True) == 1
    )


def test_showing_and_clearing(tiny, data):
    run("recipe=dbrx_int8kv", f"model.path={tiny()}", *data, "cache.dir=kept")
    Path("kept/mine.txt").write_text("not the cache's")
    assert (
        json.loads(succeeds("cache", "cache.dir=kept", "--json"))["contents"]["statistics"]["parts"]
        == 3
    )
    succeeds("cache", "clear", "cache.dir=kept")
    assert "holds 0 bytes" in succeeds("cache", "cache.dir=kept") and Path("kept/mine.txt").exists()


def test_nothing_is_kept_from_weights_that_change_during_a_run(tiny, data, monkeypatch):
    file, solve_layer = copied(tiny()) / "model.safetensors", solver_steps.solve_layer
    before, job = (
        file.read_bytes(),
        ("recipe=gptq", "quant.effort=plain", "model.path=model", *data),
    )

    def rewriting(layer, *rest):
        if layer.index == 1:
            file.write_bytes(before[:-200_000] + bytes(200_000))
        solve_layer(layer, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(solver_steps, "solve_layer", rewriting)
        assert "changed during the run" in refusal(*job)
    assert [part.name[0] for part in parts()] == ["0"] * PARTS


@pytest.mark.parametrize("stage", ["lone.py", "package/stage.py"])
@pytest.mark.parametrize("helper", ["factors.py", "elsewhere/factors.py"])
@pytest.mark.further
def test_editing_a_helper_of_a_users_stage_is_a_miss(tiny, data, stage, helper, monkeypatch):
    for name in ("package", "elsewhere"):
        Path(name).mkdir()
    monkeypatch.setattr(sys, "path", [*sys.path, str(Path("elsewhere").absolute())])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    Path(stage).write_text("import factors\n" + STAGE.replace("* 2", "* factors.FACTOR"))
    target = (
        f"+stages.own={{_target_:{stage.removesuffix('.py').replace('/', '.')}.Scale,needs:[load]}}"
    )
    job = (
        "recipe=dbrx_int8kv",
        f"model.path={tiny(num_hidden_layers=1)}",
        *data,
        target,
        "stages.calibrate.needs=[own]",
    )
    for factor in (2, 16):
        Path(helper).write_text(f"FACTOR = {factor}")
        assert misses(run(*job, output=str(factor)))
        for name in ("factors", "lone", "package", "package.stage"):
            sys.modules.pop(name, None)


@pytest.mark.parametrize("failing", ["0", "2"])
def test_a_layer_that_cannot_be_stored_stops_the_run(tiny, data, monkeypatch, failing):
    write = CachedResult._write

    def on_a_full_disk(self, name, *rest):
        if name[0] == failing:
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(self, name, *rest)

    monkeypatch.setattr(CachedResult, "_write", on_a_full_disk)
    assert "The disk is full" in refusal(
        "recipe=gptq", "quant.effort=plain", f"model.path={tiny()}", *data
    )
    assert len(parts()) == int(failing) * PARTS


def test_a_file_under_another_name_is_another_input(tiny):
    Path("t.txt").write_text(
        "".join(f'{{"text": "{index} pots were fired"}}\n' for index in range(40))
    )
    job = (
        "recipe=fp8",
        "quant=fp8_static",
        f"model.path={tiny()}",
        "data.seq_len=16",
        "evaluate.enabled=false",
    )
    run(*job, "data.path=t.txt")
    Path("t.txt").rename("t.jsonl")
    assert (
        "the result of another run" in command("run", *job, "data.path=t.jsonl", "output=out").err
    )


@pytest.mark.parametrize("layer", [2, 1])
@pytest.mark.quick("2")
def test_a_changed_rule_reuses_the_layers_before_it(tiny, data, layer):
    job = (
        "recipe=gptq",
        "export=compressed_tensors",
        f"model.path={tiny()}",
        *data,
        "evaluate.enabled=false",
    )
    rule = f"quant.rules=[{{match:'*.{layer}.mlp.*',bits:8}}]"
    run(*job)
    assert manifest(run(*job, rule, output="changed"))["reused"] == {"solutions": layer * PARTS}
    assert (
        digests("changed")
        == digests(run(*job, rule, "cache.enabled=false", output="fresh"))
        != digests("out")
    )


@pytest.mark.parametrize(
    ("family", "effort", "is_kept"),
    [("llama", "full", True), ("llama", "fast", True), ("gemma4_text", "full", False)],
)
@pytest.mark.quick("llama-full-True")
def test_a_rule_for_a_late_layer_starts_from_kept_hidden_states(
    tiny, data, monkeypatch, family, effort, is_kept
):
    sizes = {"num_hidden_layers": 8, "hidden_size": 64, "intermediate_size": 64}
    shares = {"num_kv_shared_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 4}
    model = (
        tiny(**sizes)
        if is_kept
        else build_tiny(Path("model"), family, num_hidden_layers=8, **shares)
    )
    job = (
        "recipe=gptq",
        "export=compressed_tensors",
        f"model.path={model}",
        *data,
        "evaluate.enabled=false",
    )
    job += (f"quant.effort={effort}",)
    rule, walked, solve_layer = (
        "quant.rules=[{match:'*.7.mlp.*',bits:8}]",
        [],
        solver_steps.solve_layer,
    )
    fresh = digests(run(*job, rule, "cache.enabled=false", output="fresh"))
    run(*job)
    monkeypatch.setattr(
        solver_steps,
        "solve_layer",
        lambda *given: walked.append(given[0].index) or solve_layer(*given),
    )
    assert digests(run(*job, rule, output="changed")) == fresh
    assert walked == list(range(6 if is_kept else 0, 8))


def test_what_the_reference_computes_is_shared_only_by_its_own_scores(tiny, scored):
    job = (
        "recipe=evaluate",
        f"model.path={copied(tiny(num_hidden_layers=1))}",
        *scored,
        "overwrite=true",
    )
    run(*job, "quant=w8a16")
    shared = manifest(run(*job, "quant=fp8_dynamic"))
    assert list(shared["reused"]) == ["references"]
    assert (
        shared["metrics"]
        == manifest(run(*job, "quant=fp8_dynamic", "cache.enabled=false"))["metrics"]
    )
    edit_tensors("model/model.safetensors", lambda tensors: tensors["model.norm.weight"].mul_(2))
    assert not manifest(run(*job, "quant=fp8_dynamic"))["reused"]
    assert not manifest(run(*job, f"evaluate.reference={tiny(num_hidden_layers=1)}"))["reused"]


def test_a_rotation_is_probed_once(tiny, monkeypatch):
    job = "recipe=rotate", f"model.path={tiny(num_hidden_layers=1)}"
    first = digests(run(*job))
    monkeypatch.setattr("stages.passes.sameness.logit_gap", None)
    assert digests(run(*job, output="again")) == first
