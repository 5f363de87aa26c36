"""Scores for each kind of text, which a run that calibrates takes of its own accord."""

import csv
import json
import statistics
from pathlib import Path

import pytest
import torch
import transformers
from support import (
    IDS,
    MANY,
    command,
    copied,
    drawn,
    manifest,
    pretrained,
    refusal,
    run,
    succeeds,
    write_ids,
)

from quantkiln.showing.scores import meaning
from stages.data.shipped import SHARES
from stages.passes.scores import Against, Score, ScoredText, standard_error

SMALL = {"num_hidden_layers": 1, "hidden_size": 128, "intermediate_size": 128}
PACKED = "recipe=gptq", "export=compressed_tensors"
BRIEF = "evaluate.samples=2", "evaluate.seq_len=64"


def by_token(folder, source, ids):
    p, q = (pretrained(each)(ids).logits.log_softmax(-1) for each in (source, folder))
    return (p.exp() * (p - q)).sum(-1), p.argmax(-1) == q.argmax(-1)


@pytest.fixture
def texts():
    Path("texts").mkdir()
    kinds = {"long": MANY, "unit_test": IDS[:3, :20] % 7}
    for name, ids in kinds.items():
        write_ids(Path(f"texts/{name}.jsonl"), ids)
    return kinds


@pytest.mark.parametrize("path", ["texts", "[texts/long.jsonl,texts/unit_test.jsonl]"])
def test_each_file_is_a_kind_with_transformers_figures(tiny, texts, path):
    model = tiny(**SMALL, dtype=torch.float32)
    out = run(*PACKED, "quant.effort=round", f"model.path={model}", f"evaluate.path={path}")
    metrics = manifest(out)["metrics"]
    assert list(metrics["kinds"]) == list(texts)
    for name, ids in texts.items():
        (kls, agreed), found = by_token(out, model, ids), metrics["kinds"][name]
        assert found["kl"] == pytest.approx(float(kls.mean()), rel=1e-3)
        assert found["kl_error"] == pytest.approx(
            float(kls.mean(1).std()) / len(ids) ** 0.5, rel=1e-2
        )
        assert found["kl_p999"] == pytest.approx(
            float(kls.quantile(0.999, interpolation="higher")), rel=1e-3
        )
        assert found["top1"] == pytest.approx(float(agreed.float().mean()), abs=1e-3)
    assert metrics["kl"] == pytest.approx(
        statistics.mean(each["kl"] for each in metrics["kinds"].values())
    )


def test_the_bound_is_on_the_worst_kind(tiny, texts):
    job = *PACKED, "quant.effort=round", f"model.path={tiny(**SMALL)}", "evaluate.path=texts"
    metrics = manifest(run(*job))["metrics"]
    name, worst = max(
        ((name, each["kl"]) for name, each in metrics["kinds"].items()), key=lambda item: item[1]
    )
    result = command(
        "run", *job, f"evaluate.max_kl={(metrics['kl'] + worst) / 2}", "output=between"
    )
    assert result.code == 1 and f"on {name} is" in result.err
    assert f"on {name} is" in succeeds("inspect", "between")
    run(*job, f"evaluate.max_kl={1.01 * worst}", output="above")


def test_a_file_that_is_flattered_or_not_scored_is_named(tiny, texts):
    Path("texts/notes.md").write_text("word")
    job = (
        *PACKED,
        f"model.path={tiny(**SMALL)}",
        "data.path=texts/long.jsonl",
        "data.samples=8",
        "evaluate.path=texts",
    )
    warnings = " ".join(manifest(run(*job))["warnings"])
    assert "25% of the scored windows overlap the calibration samples in long," in warnings
    assert "in unit_test" not in warnings and "notes.md" in warnings


# transformers marks the assistant's tokens itself if a template says where they are.
MARKED = (
    "{% for m in messages %}<{{ m.role }}>{% if m.role == 'assistant' %}{% generation %}{{ "
    "m.content | trim }}$"
    "{% endgeneration %}{% else %}{{ m.content }}${% endif %}\n{% endfor %}"
)
CHATS = [
    [
        ("system", "a"),
        ("user", "Say a."),
        ("assistant", "a"),
        ("user", "More."),
        ("assistant", " assistant é "),
    ],
    [("user", "Is it hot? " * 9), ("assistant", "Is it hot? Yes."), ("user", "Thanks.")],
]


def test_chats_are_scored_on_the_assistants_tokens(tiny):
    model = copied(tiny(**SMALL, dtype=torch.float32))
    (model / "chat_template.jinja").write_text(MARKED)
    chats = [[{"role": role, "content": text} for role, text in chat] for chat in CHATS]
    Path("chat.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    out = run(*PACKED, "quant.effort=round", "model.path=model", "evaluate.path=chat.jsonl")
    marked, by_chat = tokenizer.apply_chat_template(chats, return_assistant_tokens_mask=True), []
    for ids, mask in zip(marked["input_ids"], marked["assistant_masks"], strict=True):
        by_chat.append(
            by_token(out, model, torch.tensor([ids]))[0][0, :-1][torch.tensor(mask[1:]).bool()]
        )
    metrics, expected = manifest(out)["metrics"], torch.cat(by_chat)
    assert (metrics["tokens"], metrics["kl"]) == (
        len(expected),
        pytest.approx(float(expected.mean()), rel=1e-3),
    )
    samples = drawn(model, "evaluate.path=chat.jsonl", "evaluate.seq_len=32", key="evaluate")
    assert [sample.ids for sample in samples] == [
        ids for ids, kls in zip(marked["input_ids"], by_chat, strict=True) if len(kls)
    ]


def test_a_tool_call_is_the_assistants_from_its_start_to_the_end_of_the_turn(tiny):
    calls = "{% for c in m.tool_calls or [] %}call {{ c.function | tojson }};{% endfor %}"
    model = copied(tiny(**SMALL))
    (model / "chat_template.jinja").write_text(
        "{% for m in messages %}<{{ m.role }}>{{ m.content }}" + calls + "${% endfor %}"
    )
    call = {"function": {"name": "heat", "arguments": {"to": 900}}}
    chat = [
        {"role": "user", "content": "Go."},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "content": "ok"},
    ]
    Path("chat.jsonl").write_text(json.dumps({"messages": chat}))
    (sample,) = drawn(model, "evaluate.path=chat.jsonl", key="evaluate")
    predicted = [
        token for token, is_scored in zip(sample.ids[1:], sample.scored, strict=False) if is_scored
    ]
    assert (
        transformers.AutoTokenizer.from_pretrained(model).decode(predicted)
        == f"call {json.dumps(call['function'])};$"
    )


def test_one_short_text_does_not_hide_the_noise():
    assert standard_error([[(8, 1), (8, 3)], [(8, 0.5)]]) == pytest.approx((1 + 0.25) ** 0.5 / 2)


def test_a_run_on_the_users_text_is_scored_on_the_shipped_kinds_and_shows_them_everywhere(
    tiny, data
):
    job = *PACKED, f"model.path={tiny(**SMALL)}", *data, *BRIEF
    summary = succeeds("run", *job, "output=out")
    run(*job, "quant.bits=8", "seed=1", output="fine")
    succeeds("package", "out", "upload")
    metrics = manifest("out")["metrics"]
    assert (
        list(metrics["kinds"]) == list(SHARES)
        and metrics["text"] == manifest("fine")["metrics"]["text"]
    )
    pages = [
        succeeds("compare", "out", "fine", *flags)
        for flags in ((), ("--markdown", "--html", "page.html"))
    ]
    for page in (
        summary,
        *pages,
        succeeds("inspect", "out"),
        *map(Path.read_text, map(Path, ("page.html", "upload/README.md"))),
    ):
        assert meaning(Score.of(metrics)) in " ".join(page.split())
        for kind, each in metrics["kinds"].items():
            cells = (
                kind,
                f"{each['kl']:.3g} ± {each['kl_error']:.2g}",
                f"{each['kl_p999']:.3g}",
                f"{each['top1']:.1%}",
            )
            assert any(all(cell in line for cell in cells) for line in page.splitlines())
    first, _ = csv.DictReader(succeeds("compare", "out", "fine", "--csv").splitlines())
    assert float(first["code.kl"]) == metrics["kinds"]["code"]["kl"]


def test_the_sentence_speaks_of_the_worst_kind():
    kinds = {"prose": {"kl": 0.001, "top1": 0.99}, "code": {"kl": 0.3, "top1": 0.75}}
    sentence = meaning(Score(Against("", True, None), ScoredText("", 1, ()), {"kinds": kinds}))
    assert (
        sentence.startswith("On code") and "25.0% of the time" in sentence and "large" in sentence
    )


@pytest.mark.parametrize(
    ("words", "is_scored"),
    [
        ("recipe=fp8", False),
        ("recipe=fp8 evaluate.enabled=true", True),
        ("recipe=fp8 evaluate.max_kl=9", True),
        ("recipe=fp8 kv=fp8", True),
        ("recipe=gptq quant.effort=round", False),
        ("recipe=gptq", True),
        ("recipe=gptq evaluate.enabled=false evaluate.path=mixed", False),
        ("recipe=fit quant.effort=round budget.bits=9", True),
        ("recipe=evaluate quant=w8a8", True),
    ],
)
def test_which_runs_are_scored(tiny, words, is_scored):
    plan = json.loads(succeeds("plan", *words.split(), f"model.path={tiny(**SMALL)}", "--json"))
    runs = {stage["name"]: stage["runs"] for stage in plan["stages"]}
    assert ("evaluate" in plan["work"]) == is_scored == bool(runs["evaluate"])


def test_a_score_that_nobody_asked_for_never_costs_the_checkpoint(tiny, data):
    for path in copied(tiny(**SMALL)).glob("tokenizer*"):
        path.unlink()
    result = manifest(run(*PACKED, "model.path=model", *data))
    assert not result["metrics"] and any(
        "not scored" in each and "tokenizer" in each for each in result["warnings"]
    )
    assert "tokenizer" in refusal(*PACKED, "model.path=model", *data, "evaluate.max_kl=1")
    run("recipe=fp8", f"model.path={tiny(**SMALL)}", output="fp8")
    result = manifest(run("recipe=convert", "model.path=fp8", "kv=fp8", *data, output="kv"))
    assert not result["metrics"] and any("quantized already" in each for each in result["warnings"])


def test_a_score_does_not_vouch_for_a_later_stage_nor_excuse_a_lost_one(tiny, data):
    Path("halving.py").write_text(
        "from pipeline import Stage\n\nclass Halve(Stage):\n    def run(self, store, ctx):\n"
        "        store['model.norm.weight'] = store['model.norm.weight'].map(lambda weight: "
        "weight / 2)\n"
    )
    job = f"model.path={tiny(**SMALL)}", *data, *BRIEF
    stages = (
        "stages: {halve: {_target_: halving.Halve, needs: [quantize]}, shard: {needs: [halve]}}"
    )
    Path("later.yaml").write_text(f"defaults: [gptq, _self_]\n{stages}\n")
    result = command("run", "recipe=later.yaml", *job, "evaluate.max_kl=99")
    assert result.code == 1 and "leaves out what stages.halve changes" in result.err
    run("recipe=dbrx_int8kv", "parallel.tp=2", *job, "evaluate.max_kl=99", output="split")
    assert "no output uses" in refusal(
        "recipe=gptq", "export=hf", "stages.shard.needs=[load]", *job
    )


def test_models_with_other_tokens_are_listed_together_and_ranked_apart(tiny, data):
    job = *PACKED, *data, *BRIEF
    (copied(tiny(**SMALL)) / "chat_template.jinja").write_text(MARKED)
    (
        run(*job, f"model.path={tiny(**SMALL)}", output="one"),
        run(
            *job,
            "model.path=model",
            "quant.bits=2",
            "quant.group_size=32",
            "quant.exclude=[*down_proj]",
            output="two",
        ),
    )
    assert [each["best"] for each in json.loads(succeeds("compare", "one", "two", "--json"))] == [
        True,
        True,
    ]
    run(*job, f"model.path={tiny(**SMALL)}", "evaluate.seq_len=32", output="shorter")
    assert "different text" in command("compare", "one", "shorter").err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("evaluate.path=[texts,texts/long.jsonl]", "two texts named long"),
        ("evaluate.path=[mixed,code.txt]", "two texts named code"),
        ("evaluate.path=many", "at most 64"),
        ("evaluate.path=questions.jsonl", "in a chat is the assistant's"),
        ("evaluate.enabled=false evaluate.max_kl=1", "needs a score"),
    ],
)
def test_refusals(tiny, texts, words, message):
    Path("many").mkdir()
    for name in ("code", *(f"many/{number}" for number in range(65))):
        Path(f"{name}.txt").write_text("word")
    Path("questions.jsonl").write_text(
        json.dumps({"messages": [{"role": "user", "content": "Hot?"}]})
    )
    assert message in refusal("recipe=fp8", f"model.path={tiny(**SMALL)}", *words.split())
