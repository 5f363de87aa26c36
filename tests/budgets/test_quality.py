"""budget.kl: the smallest checkpoint that scores under a bound."""

import re
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import (
    IDS,
    MANY,
    command,
    copied,
    digests,
    divergence,
    manifest,
    pretrained,
    refusal,
    run,
    write_ids,
)

from stages.budgets.quality import attempts_at

SMALL = {"num_hidden_layers": 2, "hidden_size": 128, "intermediate_size": 128}


@given(st.floats(0.2, 8), st.floats(0.7, 1.3), st.floats(0.003, 0.3))
def test_three_solves_come_near_the_bound_from_below_however_wrong_the_prediction(
    ratio, power, bound
):
    attempts = attempts_at(
        bound, lambda kl: (kl, kl), lambda predicted: ratio * bound * (predicted / bound) ** power
    )
    assert len(attempts) <= 3
    assert max(each.scored for each in attempts if each.scored <= bound) > 0.65 * bound


def test_a_miss_by_a_hair_goes_on_to_the_next_choice_and_the_last_choice_ends_the_search():
    def choose(kl):
        step = next((each for each in (0.6, 0.3) if each <= kl), 0.3)
        return step, step

    assert [each.scored for each in attempts_at(1, choose, {0.6: 1.001, 0.3: 0.5}.get)] == [
        1.001,
        0.5,
    ]
    assert [each.scored for each in attempts_at(0.01, choose, {0.3: 0.5}.get)] == [0.5]


def test_an_error_that_no_choice_removes_does_not_hide_a_bound_that_can_be_met():
    attempts = attempts_at(
        1, lambda kl: (max(kl, 0.01),) * 2, lambda predicted: 0.95 + 1.5 * predicted
    )
    assert attempts[-1].scored <= 1


@pytest.fixture
def job(tiny, data):
    (
        Path("texts").mkdir(),
        write_ids(Path("texts/any.jsonl"), MANY[:8]),
        write_ids(Path("texts/few.jsonl"), IDS % 9),
    )
    words = (
        "recipe=fit",
        "quant.effort=fast",
        "engine=transformers",
        "evaluate.path=texts",
        "evaluate.samples=8",
    )
    return *words, f"model.path={tiny(**SMALL)}", *data


@pytest.mark.further
def test_what_is_written_scores_under_the_bound_and_a_looser_one_is_smaller(tiny, job):
    sizes, source = [], pretrained(tiny(**SMALL))
    for bound in (0.001, 0.01):
        # In float32, so that every processor makes the same attempts.
        result = command(
            "run", *job, "quant.without=[bfloat16]", f"budget.kl={bound}", f"output={bound}"
        )
        assert (
            result.code == 0
            and result.err.count("solve: started") <= 1 <= result.err.count("budget: ") <= 3
        )
        model = pretrained(str(bound))
        worst = max(
            divergence(model(ids).logits, source(ids).logits) for ids in (MANY[:8], IDS % 9)
        )
        assert 0.5 * bound < worst <= 1.01 * bound
        sizes.append(manifest(str(bound))["files"]["model.safetensors"]["size"])
    assert sizes[0] > sizes[1] and manifest("0.01")["reused"]["costs"]
    assert (
        digests(run("recipe=0.01/recipe.yaml", "cache.enabled=false")).items()
        <= digests("0.01").items()
    )


@pytest.mark.further
def test_a_bound_that_nothing_meets_gives_the_best_figure(job):
    best = float(re.search(r"scores (\S+) on its worst kind", refusal(*job, "budget.kl=1e-12"))[1])
    metrics = manifest(run(*job, f"budget.kl={1.01 * best}", "cache.enabled=false"))["metrics"]
    assert max(each["kl"] for each in metrics["kinds"].values()) <= 1.01 * best
    assert "needs a score" in refusal(*job, "budget.kl=1", "evaluate.enabled=false")


@pytest.mark.further
def test_the_text_that_decides_is_part_of_the_result_and_a_float_source_is_the_reference(tiny, job):
    run("recipe=convert", "export=hf", f"model.path={copied(tiny(**SMALL))}", output="floats")
    shutil.rmtree("model")
    words = *job, "model.path=floats", "budget.kl=0.01", "stages.evaluate=null"
    run(*words)
    write_ids(Path("texts/few.jsonl"), IDS)
    assert "the result of another run" in command("run", *words, "output=out").err
