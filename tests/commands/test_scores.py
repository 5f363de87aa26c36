"""A score says what it was measured against and on, and cards, `compare` and bounds go by that."""

import json
import shlex
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from gguf_models import gguf_model
from support import (
    IDS,
    command,
    copied,
    divergence,
    drawn,
    edit_json,
    manifest,
    pretrained,
    run,
    succeeds,
    write_adapter,
)

from stages.data.shipped import some_prose

SMALL = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 64}
THREE_BITS = (
    "recipe=gptq",
    "quant.effort=round",
    "quant.bits=3",
    "quant.group_size=32",
    "export=compressed_tensors",
)
TO_Q8 = "recipe=gguf", "quant.type=Q8_0", "model.dequantize=true"
TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}\n{% endfor %}"


def card_of(output):
    succeeds("package", output, f"{output}-package")
    return Path(f"{output}-package/README.md").read_text()


@pytest.fixture
def coarse(tiny):
    return run(*THREE_BITS, f"model.path={copied(tiny(**SMALL)).absolute()}", output="coarse")


@pytest.mark.parametrize("route", ["directly", "through floats"])
def test_weights_that_are_quantized_twice_are_scored_against_the_original(coarse, scored, route):
    expected = divergence(pretrained(coarse)(IDS).logits, pretrained("model")(IDS).logits)
    job = *TO_Q8, f"model.path={coarse}"
    if route == "through floats":
        job = (
            *TO_Q8[:2],
            f"model.path={run('recipe=convert', 'export=hf', *job[2:], output='floats')}",
        )
    result = command("run", *job, *scored, f"evaluate.max_kl={expected / 2}", "output=out")
    assert (
        result.code == 1
        and "above evaluate.max_kl" in result.err
        and "against the original" in result.out
    )
    assert manifest("out")["metrics"]["kl"] == pytest.approx(expected, rel=0.05)
    unasked = run(*job, output="unasked")
    assert manifest(unasked)["metrics"]["reference"] == manifest("out")["metrics"]["reference"]
    assert "made from weights that were quantized before" in card_of(unasked)


@pytest.mark.parametrize("lost", ["model", "coarse/quantkiln.json"])
def test_without_the_original_all_say_that_the_reference_was_quantized(coarse, scored, lost):
    shutil.move(lost, "elsewhere")
    job = *TO_Q8, f"model.path={coarse}"
    summary = succeeds("run", *job, "output=out")
    assert "against its source, which was quantized before" in summary
    for text in (summary, card_of("out"), succeeds("compare", "out", "--markdown")):
        assert "does not say how far it is from the original" in " ".join(text.split())
        assert "float source" not in text and "very small" not in text
    bounded = command("run", *job, *scored, "evaluate.max_kl=1", "output=bounded")
    assert bounded.code == 1 and "cannot vouch" in bounded.err
    assert "quantized before" in command("plan", "recipe=fit", "budget.kl=0.1", *job[2:]).err


def test_a_packages_bare_name_for_its_source_is_not_followed(coarse, scored):
    succeeds("package", coarse, "package")
    output = run(*TO_Q8, "model.path=package", *scored)
    assert not manifest(output)["metrics"]["reference"]["is_original"]


def test_a_quantized_reference_that_is_named_is_called_so(coarse, scored):
    output = run("recipe=fp8", "model.path=model", f"evaluate.reference={coarse}", *scored)
    assert "Measured against coarse, which was quantized before" in card_of(output)


def test_runs_are_ranked_only_among_those_with_their_reference(tiny, scored):
    job, first, second = (
        ("recipe=gptq", "quant.effort=round", *scored),
        tiny(),
        tiny("mistral", rms_norm_eps=0.1),
    )
    run(*job, f"model.path={first}", output="near")
    run(*job, f"model.path={first}", f"evaluate.reference={second}", output="far")
    run(
        *job,
        f"model.path={first}",
        f"evaluate.reference={copied(first)}",
        "quant.negative_scales=false",
        output="same",
    )
    runs = json.loads(succeeds("compare", "near", "far", "same", "--baseline", "near", "--json"))
    assert runs[1]["kl"] > 2 * runs[0]["kl"] and runs[1]["best"]
    assert [each["kl_change"] is None for each in runs] == [False, True, False]
    assert "different models, so each is ranked by itself: near and same; far" in succeeds(
        "compare", "near", "far", "same", "--markdown"
    )
    assert "against different models" in command("diff", "near", "far").out


def write_chats(*answers):
    chats = [
        [{"role": "user", "content": "Tell me."}, {"role": "assistant", "content": text}]
        for text in answers
    ]
    Path("chats.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    return chats


def test_each_chat_is_scored_whole_and_by_itself(tiny):
    model = copied(tiny(**SMALL, max_position_embeddings=2048))
    (model / "chat_template.jinja").write_text(TEMPLATE)
    prose = some_prose().encode("ascii", "ignore").decode()
    chats = write_chats("Short.", (prose * 2)[:1500])
    output = run(*THREE_BITS, "model.path=model", "evaluate.path=chats.jsonl", "evaluate.samples=3")
    tokenizer, sums, count = transformers.AutoTokenizer.from_pretrained(model), 0, 0
    for chat in chats:
        ids = torch.tensor(
            [tokenizer(tokenizer.apply_chat_template(chat, tokenize=False)).input_ids]
        )
        answer = slice(-len(chat[1]["content"]) - 2, -1)
        ours, exact = (pretrained(folder)(ids).logits[0, answer] for folder in (output, model))
        sums, count = sums + divergence(ours, exact) * len(ours), count + len(ours)
    metrics = manifest(output)["metrics"]
    assert metrics["tokens"] == count > 1500 and metrics["kl"] == pytest.approx(
        sums / count, rel=0.01
    )
    assert not manifest(output)["warnings"]


def test_what_is_cut_from_a_chat_is_counted(tiny):
    (copied(tiny(**SMALL)) / "chat_template.jinja").write_text(TEMPLATE)
    write_chats("Short.", "a" * 1000)
    told = succeeds(
        "run", *THREE_BITS, "model.path=model", "evaluate.path=chats.jsonl", "output=out"
    )
    lost = len("<user>Tell me.\n<assistant>\n") + 1000 - 256
    assert f"at least {lost} tokens unscored. A chat is scored up to 256 tokens" in told


@pytest.mark.parametrize("whose", ["the template's", "the chats'"])
def test_the_turns_behind_a_long_system_prompt_are_calibrated_on(tiny, whose):
    model, prompt, words = copied(tiny(**SMALL)), "Be kind. " * 300, ()
    (model / "chat_template.jinja").write_text(
        prompt + TEMPLATE if whose == "the template's" else TEMPLATE
    )
    if whose == "the chats'":
        chats = write_chats(*(f"Answer {number}. " * 12 for number in range(80)))
        rows = (json.dumps([{"role": "system", "content": prompt}, *chat]) + "\n" for chat in chats)
        Path("chats.jsonl").write_text("".join(rows))
        words = ("data.path=chats.jsonl",)
    samples = drawn(model, "data.samples=40", "data.seq_len=128", *words)
    texts = transformers.AutoTokenizer.from_pretrained(model).batch_decode(
        [each.ids for each in samples]
    )
    assert sum(text.count("Be kind.") > 8 for text in texts) <= 1
    turn = "<assistant>Answer" if words else "<user>"
    assert len(set(texts)) == 40 and sum(turn in text for text in texts) >= (35 if words else 8)


@pytest.mark.parametrize("words", ["recipe=mlx", "recipe=gptq export=mlx quant.group_size=32"])
def test_the_score_is_that_of_the_norms_that_an_mlx_folder_stores(scored, words):
    model = gguf_model("qwen3_5")
    pretrained(model).bfloat16().save_pretrained(model)
    output = run(
        *words.split(), "quant.effort=round", "quant.bits=8", f"model.path={model}", *scored
    )
    of_files = run("recipe=evaluate", f"model.path={output}", *scored, output="again")
    assert manifest(output)["metrics"]["kl"] == pytest.approx(
        manifest(of_files)["metrics"]["kl"], rel=1e-3
    )


@pytest.mark.parametrize(
    "words",
    [
        "recipe=w8a8",
        "recipe=fp8 kv=fp8",
        "recipe=fp8 quant=fp8_static",
        "recipe=dbrx_int8kv",
        "recipe=fit budget.bits=9 quant.effort=round",
        "recipe=gguf quant.effort=round export.imatrix=true",
    ],
)
@pytest.mark.quick("recipe=w8a8", "recipe=fp8 kv=fp8")
def test_a_card_names_the_text_that_the_output_depends_on(tiny, data, words):
    output = run(*words.split(), f"model.path={tiny(**SMALL)}", *data, "evaluate.enabled=false")
    assert [
        line
        for line in card_of(output).splitlines()
        if line.startswith("|") and "ids.jsonl" in line
    ]


def test_the_text_stays_with_the_weights_and_is_not_claimed_where_it_had_no_part(tiny, data):
    job = (
        "recipe=gptq",
        "quant.group_size=32",
        f"model.path={tiny(**SMALL)}",
        *data,
        "evaluate.enabled=false",
    )
    converted = run("recipe=convert", "export=awq", f"model.path={run(*job)}", output="converted")
    assert "| Calibration | up to 8 samples of ids.jsonl |" in card_of(converted)
    assert "Calibration" not in card_of(run(*job, "quant.effort=round", output="rounded"))


def test_a_card_speaks_of_variations_only_if_some_were_drawn(tiny, monkeypatch):
    job = (
        "recipe=gptq",
        "quant.group_size=32",
        f"model.path={tiny(**SMALL)}",
        "evaluate.enabled=false",
    )
    assert "variations" not in card_of(run(*job, "data.samples=168", "data.seq_len=16"))
    monkeypatch.setattr(
        "stages.data.shipped.rows", lambda part, kind: ["A few words that fill two windows."]
    )
    assert "with variations" in card_of(
        run(*job, "data.samples=24", "data.seq_len=16", output="varied")
    )


def test_another_tools_fine_tune_is_held_against_its_base_and_its_adapter(tiny, scored):
    base = tiny(**SMALL)
    write_adapter(base, target_modules=["down_proj"])
    ours = run(
        *TO_Q8[:2], "quant.effort=round", f"model.path={base}", "model.adapter=adapter", *scored
    )
    shutil.copy(ours / "model.gguf", "theirs.gguf")
    advice = command("compare", ours, "theirs.gguf").err
    succeeds(*shlex.split(advice.rpartition(": ")[2]))
    own, theirs = json.loads(succeeds("compare", ours, "theirs-scored", "--json"))
    assert (
        theirs["kl"] == pytest.approx(own["kl"], rel=0.01)
        and theirs["reference"]["digest"] == own["reference"]["digest"]
    )
    assert command("verify", "theirs.gguf", "--against", base).code == 1
    succeeds("verify", "theirs.gguf", "--against", base, "--adapter", "adapter")
    assert "Name its base" in command("plan", "recipe=evaluate", "evaluate.adapter=adapter").err


def test_replay_compares_each_layers_error(tiny, scored):
    output = run("recipe=fp8", f"model.path={tiny(**SMALL)}", *scored)
    metrics = manifest(output)["metrics"]
    edit_json(
        output / "quantkiln.json",
        metrics=metrics | {"layer_error": [2 * metrics["layer_error"][0]]},
    )
    assert "The metrics differ" in command("replay", output).out
