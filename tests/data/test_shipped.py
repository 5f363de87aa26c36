"""The shipped corpus, and its chats under any template."""

import json
import re
import socket
import unicodedata
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
import transformers
from support import copied, drawn, manifest, planned, refusal, run, write_ids

from pipeline.work import Work
from stages.data.samples import Sample, Samples
from stages.data.sampling import Sampler
from stages.data.shipped import CALIBRATION, HELD_OUT, SHARES
from stages.data.variations import variations, without_variations
from stages.numerics.hessian import Damping

SMALL = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 64}


def records(part):
    return [
        json.loads(line) for file in part.glob("*.jsonl") for line in file.read_bytes().splitlines()
    ]


def text_of(record):
    return record.get("text") or "\n".join(message["content"] for message in record["messages"])


def test_no_two_pieces_are_alike_and_the_held_out_ones_are_apart():
    def phrases(record):
        words = text_of(record).split()
        return {" ".join(words[at : at + 12]) for at in range(len(words) - 11)}

    pieces = records(CALIBRATION) + records(HELD_OUT)
    assert (
        len({piece["topic"] for piece in pieces})
        == len({text_of(piece)[:80] for piece in pieces})
        == len(pieces)
    )
    assert max(Counter(phrase for piece in pieces for phrase in phrases(piece)).values()) == 1


@pytest.mark.parametrize("part", [CALIBRATION, HELD_OUT], ids=lambda part: part.name)
def test_each_part_has_every_kind_and_many_languages(part):
    pieces = records(part)
    assert {piece["kind"] for piece in pieces} == set(SHARES)
    for kind in ("code", "languages"):
        assert (
            len({piece["topic"].partition(":")[0] for piece in pieces if piece["kind"] == kind})
            >= 12
        )
    scripts = Counter(
        unicodedata.name(letter).split()[0]
        for p in pieces
        for letter in text_of(p)
        if letter.isalpha()
    )
    assert all(
        scripts[name] > 50
        for name in ("CJK", "CYRILLIC", "ARABIC", "HIRAGANA", "HANGUL", "DEVANAGARI")
    )
    assert {message["role"] for p in pieces for message in p.get("messages", [])} == {
        "system",
        "user",
        "assistant",
        "tool",
    }


def kinds_of(model, samples):
    """By finding bits of each window in the corpus."""
    whole = {
        kind: "\n\n".join(text_of(p) for p in records(CALIBRATION) if p["kind"] == kind)
        for kind in SHARES
    }
    texts = transformers.AutoTokenizer.from_pretrained(model).batch_decode(
        [sample.ids for sample in samples]
    )
    found = []
    for text in texts:
        bits = [text[at : at + 16] for at in range(0, len(text) - 16, 16)]
        found.append(max(whole, key=lambda kind: sum(bit in whole[kind] for bit in bits)))
    return found


def test_the_default_is_full_windows_of_each_kind_in_its_share(tiny, monkeypatch):
    monkeypatch.setattr(socket, "socket", None)
    samples = drawn(tiny(), "data.samples=100")
    assert {len(sample.ids) for sample in samples} == {256}
    kinds = kinds_of(tiny(), samples)
    assert Counter(kinds) == {
        kind: pytest.approx(100 * share, abs=1) for kind, share in SHARES.items()
    }
    assert set(kinds[:12]) == set(SHARES)
    assert (
        samples
        == drawn(tiny(), "data.samples=100", "data=mixed")
        != drawn(tiny(), "data.samples=100", "seed=1")
    )


def test_a_job_that_asks_for_more_gets_all_then_variations_and_is_told_once(tiny):
    letters = sum(len(text_of(piece).encode()) for piece in records(CALIBRATION))
    plan = planned(tiny(), "data.samples=2500")
    (samples,) = (work.result() for work in plan.work if work.label == "read data")
    (warning,) = plan.session.report.warnings
    count = int(re.search(r"All of it is used, as (\d+) samples", warning)[1])
    written, varied = samples[:count], samples[count:]
    assert (
        len(samples) == 2500
        and letters < sum(len(sample.ids) for sample in written) < 1.1 * letters
    )
    pairs = [
        pair
        for own, first in zip(varied, written, strict=False)
        for pair in zip(own.ids, first.ids, strict=True)
    ]
    assert sum(own != first for own, first in pairs) / len(pairs) == pytest.approx(0.35, abs=0.02)
    assert (
        without_variations(Samples(Work("all", lambda: samples), 0, 256)).drawn.result() == written
    )


def test_the_guard_counts_a_variation_as_a_tenth_of_a_sample(tiny, monkeypatch):
    counted, added_to = set(), Damping.added_to
    monkeypatch.setattr(
        Damping, "added_to", lambda *arguments: counted.add(arguments[-1]) or added_to(*arguments)
    )
    monkeypatch.setattr(
        "stages.data.shipped.calibration_samples", lambda _: [Sample.of(list(range(64)))]
    )
    job = "recipe=gptq", "data.samples=5", "data.seq_len=64", "evaluate.enabled=false"
    run(*job, f"model.path={tiny(**SMALL)}")
    assert list(counted) == [pytest.approx(1.4 * 64)]


def test_variations_keep_a_chats_turns_and_follow_the_seed(tiny):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny())
    tokenizer.add_tokens(["<turn>"])
    turn, sampler = len(tokenizer) - 1, Sampler(lambda: tokenizer, len(tokenizer), 1, 4000, seed=0)
    sample = Sample.of([turn, 100] * 2000)
    varied = variations([sample], 99, sampler)
    assert len({tuple(own.ids) for own in varied}) == len(varied) == 4
    for own in varied:
        assert own.ids[::2] == sample.ids[::2] and {turn, *tokenizer.all_special_ids}.isdisjoint(
            own.ids[1::2]
        )
    assert (
        varied
        == variations([sample], 99, sampler)
        != variations([sample], 99, replace(sampler, seed=1))
    )


def test_a_small_draw_has_a_little_of_many_languages(tiny):
    samples = drawn(tiny(), "data.samples=64")
    text = transformers.AutoTokenizer.from_pretrained(tiny()).decode(
        [n for sample in samples for n in sample.ids]
    )
    pieces = [piece["text"] for piece in records(CALIBRATION) if piece["kind"] == "languages"]
    assert sum(piece[:20] in text for piece in pieces) >= 12 and not any(
        piece in text for piece in pieces
    )


def test_a_score_takes_as_many_tokens_of_each_kind_whatever_the_context(tiny, default_scores):
    for length in (64, 256):
        samples = drawn(tiny(), f"evaluate.seq_len={length}", key="evaluate")
        assert Counter(sample.kind for sample in samples) == dict.fromkeys(SHARES, 2560 // length)


def test_the_users_text_joins_it(tiny):
    Path("mine.jsonl").write_text(json.dumps({"body": "z" * 9999, "id": 1}))
    samples = drawn(tiny(), "data.path=[mixed,mine.jsonl]", "data.column=body", "data.samples=8")
    assert samples[::2] == drawn(tiny(), "data.samples=4")
    assert len({token for sample in samples[1::2] for token in sample.ids}) == 1


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("data.split=validation", "data=cnn_dailymail"),
        ("data.column=article", "selects nothing in the shipped text"),
        ("evaluate.column=body", "selects nothing in the shipped text"),
        ("data.path=mixed", "Write ./mixed"),
    ],
)
def test_what_cannot_mean_the_shipped_text_is_refused(tiny, words, message):
    Path("mixed").mkdir(), write_ids(Path("mixed/ids.jsonl"))
    assert message in refusal("recipe=dbrx_int8kv", f"model.path={tiny()}", *words.split())


TURNS = "{% for m in messages %}CHECK<{{ m.role }}>{{ m.content }}</>{% endfor %}"
TEMPLATES = {
    "none": None,
    "refuses a system prompt": "{% if m.role not in ['user', 'assistant'] %}{{ "
    "raise_exception('No.') }}{% endif %}",
    "refuses tools": "{% if tools or m.tool_calls or m.role == 'tool' %}{{ "
    "raise_exception('No.') }}{% endif %}",
    "wants turns": "{% if (m.role == 'user') != (loop.index0 % 2 == 0) %}{{ "
    "raise_exception('No.') }}{% endif %}",
    "passes over tools": "",
    "passes over a system prompt": "{% if m.role == 'system' %}{% continue %}{% endif %}",
    "refuses all": "{{ raise_exception('No.') }}",
}


def template_of(name):
    return None if TEMPLATES[name] is None else TURNS.replace("CHECK", TEMPLATES[name])


def with_template(model, template):
    if template is not None:
        (model / "chat_template.jinja").write_text(template)
    return model


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.quick("refuses tools", "passes over a system prompt")
def test_any_template_shows_all_of_every_chat(tiny, name):
    model = with_template(copied(tiny(**SMALL, max_position_embeddings=1 << 18)), template_of(name))
    chats = [piece for piece in records(CALIBRATION) if piece["kind"] == "chat"]
    Path("chats.jsonl").write_text("".join(json.dumps(chat) + "\n" for chat in chats))
    samples = drawn(model, "data.path=chats.jsonl", f"data.seq_len={1 << 18}")
    text = transformers.AutoTokenizer.from_pretrained(model).decode(
        [t for sample in samples for t in sample.ids]
    )
    for chat in chats:
        assert all(message["content"] in text for message in chat["messages"])
        calls = (
            call["function"]
            for message in chat["messages"]
            for call in message.get("tool_calls", [])
        )
        assert all(json.dumps(call, ensure_ascii=False) in text for call in calls)
    assert ("<assistant>" in text) == (name not in ("none", "refuses all"))


@pytest.mark.parametrize(
    "name", ["none", "refuses a system prompt", "refuses tools", "refuses all"]
)
@pytest.mark.quick("refuses all")
def test_any_template_and_a_short_context_run_on_the_default_text(tiny, name):
    with_template(copied(tiny(**SMALL, max_position_embeddings=128)), template_of(name))
    result = manifest(run("recipe=gptq", "model.path=model"))
    assert list(result["metrics"]["kinds"]) == list(SHARES)
    assert any("refuses them" in warning for warning in result["warnings"]) == (
        name == "refuses all"
    )


def test_a_window_begins_where_a_chat_does_and_with_one_bos(tiny):
    model = with_template(
        copied(tiny(**SMALL)), "{{ bos_token }}" + template_of("passes over tools")
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(model, bos_token="^", add_bos_token=True)
    tokenizer.save_pretrained(model)
    chat = {
        "messages": [{"role": "user", "content": "Hot?"}, {"role": "assistant", "content": "Yes."}]
    }
    Path("chat.jsonl").write_text((json.dumps(chat) + "\n") * 4)
    one = "^<user>Hot?</><assistant>Yes.</>"
    samples = drawn(model, "data.path=chat.jsonl", "data.seq_len=48")
    cut = one[48 - len(one) :]
    assert tokenizer.batch_decode([each.ids for each in samples]) == [(one * 2)[:48]] * 2 + [
        f"^{cut}^{cut}"
    ]


def test_a_users_chats_that_are_changed_are_warned_of(tiny):
    Path("chat.jsonl").write_text(json.dumps({"messages": [{"role": "user", "content": "Hot?"}]}))
    out = run(
        "recipe=dbrx_int8kv",
        f"model.path={tiny(**SMALL)}",
        "data.path=chat.jsonl",
        "data.samples=1",
    )
    assert "no chat template, so they became plain text" in manifest(out)["warnings"][0]


def test_a_template_that_reads_only_parts(tiny):
    parts = (
        "{% for m in messages %}<{{ m.role }}>{% for p in m.content %}{{ p.text }}{% "
        "endfor %}{% endfor %}"
    )
    model = with_template(copied(tiny(**SMALL)), parts)
    Path("chat.jsonl").write_text(json.dumps({"messages": [{"role": "user", "content": "Hot?"}]}))
    (sample,) = drawn(model, "data.path=chat.jsonl")
    assert transformers.AutoTokenizer.from_pretrained(model).decode(sample.ids) == "<user>Hot?"


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"]
)
def test_its_size_in_a_real_tokenizer(name):
    assert (
        90_000
        < sum(len(sample.ids) for sample in drawn(name, "data.samples=9999") if not sample.kind)
        < 130_000
    )
    assert (
        22_000
        < sum(len(each.ids) for each in drawn(name, "evaluate.samples=999", key="evaluate"))
        < 33_000
    )
