"""A sweep on the float model's inputs: one walk, and the bytes of single runs."""

import json
import os
import re
import time
from collections import Counter
from pathlib import Path

import huggingface_hub
import pytest
from support import (
    command,
    digests,
    ended,
    forked_run,
    manifest,
    provenance,
    refusal,
    run,
    succeeds,
)

from pipeline.errors import UserError
from stages.numerics.gptq import Solver
from stages.passes import driver

SMALL = {"num_hidden_layers": 2, "intermediate_size": 256}
FAST = "quant.effort=fast", "evaluate.enabled=false"


def _solves(walk):
    return walk.layer_pass.label == "solve"


@pytest.fixture
def done(monkeypatch):
    """Counts the walks, and each factorization and solution by what it is of."""
    counts = Counter()

    def counting(owner, name, key):
        original = getattr(owner, name)
        monkeypatch.setattr(
            owner, name, lambda *given: counts.update([key(*given)]) or original(*given)
        )

    drive = driver.drive
    monkeypatch.setattr(
        driver, "drive", lambda walk: counts.update(["walk"] * _solves(walk)) or drive(walk)
    )
    counting(
        Solver,
        "factorize",
        lambda solver, problems, _: (
            id(problems[0].moments),
            problems[0].moments,
            solver.factorization,
        ),
    )
    counting(Solver, "solve", lambda solver, problems, *_: (problems[0].name, solver))
    return counts


def weights(folder):
    return {
        name: digest
        for name, digest in digests(folder).items()
        if name.endswith((".gguf", ".safetensors"))
    }


def solutions():
    return list(
        Path(os.environ["XDG_CACHE_HOME"]).glob("quantkiln/results/solutions/*/*.safetensors")
    )


@pytest.mark.parametrize(
    ("family", "job", "key", "values"),
    [
        ("llama", "recipe=ladder", "quant.type", "IQ3_XXS,Q4_K_S,Q4_K_M,Q8_0"),
        ("mixtral", "recipe=gptq export=compressed_tensors", "quant.bits", "3,4"),
        pytest.param(
            "mixtral", "recipe=ladder", "quant.type", "Q8_0,IQ2_M,Q4_K_M", marks=pytest.mark.slow
        ),
        pytest.param("qwen2", "recipe=mlx", "quant.bits", "3,4,8", marks=pytest.mark.slow),
        pytest.param("gpt2", "recipe=gptq", "quant.damping", "0.01,0.5", marks=pytest.mark.slow),
        pytest.param(
            "gpt2",
            "recipe=gguf quant.type=Q4_0",
            "quant.exclude",
            "[*ffn_up],[]",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            "llama",
            "recipe=gguf quant.effort=best quant.without=[sequential]",
            "quant.type",
            "Q2_K,Q5_0",
            marks=pytest.mark.slow,
        ),
    ],
)
@pytest.mark.quick("mixtral-recipe=gptq export=compressed_tensors-quant.bits-3,4")
def test_a_sweep_does_nothing_twice_and_writes_the_bytes_of_single_runs(
    tiny, data, done, family, job, key, values
):
    words = *FAST, *job.split(), f"model.path={tiny(family, **SMALL)}", *data
    sweep = run("-m", *words, f"{key}={values}")
    assert set(done.values()) == {1}
    points = sorted(
        sweep.iterdir(), key=lambda point: (point / "quantkiln.json").stat().st_mtime_ns
    )
    for number, (point, value) in enumerate(zip(points, values.split(","), strict=True)):
        alone = run(*words, f"{key}={value}", "cache.enabled=false", output=f"alone{number}")
        assert weights(point) == weights(next(alone.rglob("quantkiln.json")).parent)
    assert len({str(weights(point)) for point in points}) == len(points)


def test_a_later_rule_solves_only_the_tensors_that_it_changes(tiny, data, done):
    job = "recipe=gguf", *FAST, f"model.path={tiny(**SMALL)}", *data
    run(*job)
    done.clear()
    run(*job, "quant.rules=[{match:blk.0.ffn_up,type:Q3_K}]", output="ruled")
    assert [key[0] for key in done if isinstance(key[0], str) and key != "walk"] == [
        "model.layers.0.mlp.up_proj"
    ]


def test_a_sweep_of_a_hub_model_shares_its_walk(tiny, data, done, monkeypatch):
    def download(name, dry_run=False, **options):
        return [] if dry_run else tiny(**SMALL)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    run("-m", "recipe=gguf", *FAST, "model.path=org/model", *data, "quant.type=Q4_0,Q5_0")
    assert done["walk"] == 1


def test_a_full_cache_keeps_the_walk_until_its_last_point_is_written(tiny, data, done):
    run(
        "-m",
        "recipe=gguf",
        *FAST,
        f"model.path={tiny(**SMALL)}",
        *data,
        "quant.type=Q4_0,Q5_0",
        "cache.max_gb=1e-9",
    )
    assert done["walk"] == 1 and not solutions()


@pytest.mark.parametrize("error", [UserError("Too large."), MemoryError()])
@pytest.mark.further
def test_a_type_that_cannot_be_solved_stops_only_its_own_point(tiny, data, monkeypatch, error):
    solve = Solver.solve

    def refusing_five_bits(solver, *others):
        if solver.rounding.encoding.grid.bits == 5:
            raise error
        return solve(solver, *others)

    monkeypatch.setattr(Solver, "solve", refusing_five_bits)
    result = command(
        "run",
        "-m",
        "recipe=gguf",
        *FAST,
        f"model.path={tiny(**SMALL)}",
        *data,
        "quant.type=Q4_0,Q5_0",
    )
    assert re.search(r"Q4_0\s+done\n.*Q5_0\s+failed: (Too large|Out of memory)", result.out)


@pytest.mark.slow
def test_a_killed_ladder_resumes(tiny, data, done):
    job = (
        "-m",
        "recipe=ladder",
        f"model.path={tiny(num_hidden_layers=5)}",
        *data,
        "evaluate.enabled=false",
    )
    job += ("quant.type=Q4_0,Q5_0",)
    victim = forked_run(*job, "output=out")
    while not any(path.name.startswith("2_") for path in solutions()):
        assert victim.is_alive(), ended(victim)
        time.sleep(0.005)
    victim.kill()
    victim.join()
    assert not list(Path().glob("out/*/model.gguf"))
    run(*job)
    solved = [key[0] for key in done if isinstance(key[0], str) and key != "walk"]
    assert (
        done["walk"] == 1
        and solved
        and not any(re.search(r"layers\.[01]\.", name) for name in solved)
    )
    run(*job, "cache.dir=other", output="unbroken")
    assert all(
        digests(f"out/{name}") == digests(f"unbroken/{name}") for name in os.listdir("unbroken")
    )


@pytest.mark.slow
def test_a_budgets_attempts_share_one_walk(tiny, data, scored, done):
    job = (
        "recipe=fit",
        "export=gguf",
        "quant.effort=fast",
        "budget.kl=0.01",
        f"model.path={tiny(**SMALL)}",
    )
    result = command("run", *job, *data, *scored)
    assert result.code == 0 and result.err.count("scores a KL") > 1
    assert set(done.values()) == {1}


def test_eight_bits_are_rounded_and_still_scored(tiny, data, done):
    job = "recipe=gguf", "quant.type=Q8_0", f"model.path={tiny(**SMALL)}", *data
    rounded = run(*job)
    assert (
        not done
        and manifest(rounded)["metrics"]["kl"] > 0
        and provenance(rounded)["solved"] is False
    )
    assert weights(rounded) == weights(run(*job, "quant.effort=round", output="plain"))
    assert weights(rounded) != weights(run(*job, "quant.without=[thrift]", output="solved"))


def test_a_plan_counts_shared_work_once_and_says_each_warning_once(tiny, data):
    job = (
        "-m",
        "recipe=ladder",
        f"model.path={tiny()}",
        *data,
        "device=cuda",
        "data.samples=1000000",
    )

    def minutes(*more):
        told = succeeds("plan", *job, "quant.type=Q4_K_S,Q4_K_M,Q5_K_M", "memory.ram_gb=1e6", *more)
        assert told.count("get a larger type") == 1
        return float(re.search(r"done once: about ([\d.]+) s", told)[1])

    alone = [
        plan["seconds"]
        for plan in json.loads(succeeds("plan", *job, "quant.type=Q4_K_M", "--json"))
    ]
    assert minutes() < 1.5 * alone[0] and minutes("cache.enabled=false") > 2 * alone[0]


def test_keys_for_one_point_must_name_a_value_of_a_sweep(tiny):
    assert "Did you mean q4_k_m?" in refusal(
        "recipe=ladder", f"model.path={tiny()}", "+only.Q4KM.quant.effort=full"
    )
    assert "this is a single run" in refusal(
        "recipe=gguf", f"model.path={tiny()}", "+only.Q4_K_M.quant.effort=full"
    )


def test_a_recipes_keys_for_one_point_yield_to_the_command_line(tiny, data):
    Path("mine.yaml").write_text(
        "defaults: [ladder, _self_]\nonly: {Q4_K_M: {quant: {effort: full}}}\n"
    )

    def is_solved(*words):
        told = succeeds(
            "plan",
            "-m",
            "recipe=mine.yaml",
            f"model.path={tiny()}",
            "export.imatrix=false",
            "--json",
            *words,
        )
        return json.loads(told)[0]["checkpoints"]["."]["provenance"]["solved"]

    assert not is_solved("quant.type=Q4_K_M", "quant.effort=round")
    assert is_solved("quant.type=Q6_K", "quant.effort=round", "+only.Q6_K.quant.effort=fast")
