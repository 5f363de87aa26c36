import csv
import gzip
import io
import json
import tracemalloc
from pathlib import Path

import datasets
import pytest
import transformers
import zstandard
from support import VOCAB, command, copied, drawn, manifest, refusal, run, succeeds

ROWS = [
    f'Row {n}, with a comma; a semicolon, "quotes" and é: ' + "word " * (n % 7) + "end."
    for n in range(40)
]
CHATS = [
    [{"role": "user", "content": row}, {"role": "assistant", "content": "Yes."}] for row in ROWS
]


@pytest.fixture
def samples(tiny):
    def read(*words, model=None):
        return [
            each.ids for each in drawn(model or tiny(), "data.samples=6", "data.seq_len=32", *words)
        ]

    return read


def table(separator=",", header="text", before="", rows=ROWS):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator="\n").writerows(
        [["id", header], *enumerate(rows)]
    )
    return before + text.getvalue()


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


JSONL = lines({"text": row} for row in ROWS)
SAVED = {
    "bom.jsonl": "\ufeff" + JSONL,
    "crlf.jsonl": JSONL.replace("\n", "\r\n"),
    "blank.jsonl": JSONL.replace("\n", '\n\n{"text": null}\n{"text": " "}\nnull\n{}\n'),
    "UPPER.JSONL": JSONL,
    "packed.jsonl.gz": JSONL,
    "array.json": json.dumps([{"Text": row, "id": 1} for row in ROWS], indent=1),
    "strings.json": json.dumps(ROWS),
    "lines.json": JSONL,
    "plain.txt": "\ufeff" + "\r\n\r\n".join(ROWS),
    "plain.csv": table(),
    "excel.csv": "\ufeff" + table(";", "Text").replace("\n", "\r\n") + ";\r\n\r\n",
    "tabs.tsv": table("\t"),
    "tabs.csv.GZ": table("\t"),
    "title.csv": table(before="Calibration text, second draft\n\n"),
    "one_column.csv": "A title\nTEXT\n"
    + "".join('"' + row.replace('"', '""') + '"\n' for row in ROWS),
}


@pytest.mark.parametrize("name", SAVED)
@pytest.mark.quick("crlf.jsonl", "plain.txt", "excel.csv", "title.csv")
def test_the_same_rows_give_the_same_samples(samples, name):
    Path("clean.jsonl").write_text(JSONL)
    Path(name).write_bytes(
        (gzip.compress if name.lower().endswith("gz") else bytes)(SAVED[name].encode())
    )
    assert (
        samples(f"data.path={name}")
        == samples("data.path=clean.jsonl")
        != samples("data.path=clean.jsonl", "seed=1")
    )


def test_parquet_folders_and_saved_datasets(samples):
    Path("clean.jsonl").write_text(JSONL)
    rows = datasets.Dataset.from_dict({"text": ROWS})
    (
        rows.to_parquet("folder/train-0.parquet"),
        rows.select([0]).to_parquet("folder/test-0.parquet"),
        rows.save_to_disk("saved"),
    )
    assert (
        samples("data.path=folder")
        == samples("data.path=saved")
        == samples("data.path=clean.jsonl")
    )


SCHEMAS = {
    "cnn_dailymail": {"article": ROWS, "highlights": ROWS[::-1], "id": ROWS[::-1]},
    "wikitext2": {"text": ROWS},
    "c4": {"text": ROWS, "timestamp": ROWS[::-1], "url": ROWS[::-1]},
    "ptb": {"sentence": ROWS},
    "pileval": {"text": ROWS, "meta": [{"pile_set_name": "x"}] * 40},
    "ultrachat": {"prompt": ROWS, "prompt_id": ROWS, "messages": CHATS},
}


@pytest.mark.parametrize("preset", SCHEMAS)
def test_presets_on_their_schema_from_a_file_and_from_the_hub(tiny, samples, preset, monkeypatch):
    (copied(tiny()) / "chat_template.jinja").write_text(
        "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"
    )
    rows, asked = datasets.Dataset.from_dict(SCHEMAS[preset]), {}
    rows.to_parquet("rows.parquet")
    monkeypatch.setattr(
        datasets, "load_dataset", lambda *_, **options: asked.update(options) or rows
    )
    found = samples(
        f"data={preset}", "data.shuffle=false", "data.cache_dir=downloads", model="model"
    )
    assert found == samples(
        f"data={preset}", "data.path=rows.parquet", "data.shuffle=false", model="model"
    )
    text = transformers.AutoTokenizer.from_pretrained("model").decode(found[0])
    assert (
        text == ("<user>" * (preset == "ultrachat") + ROWS[0])[:32]
        and asked["cache_dir"] == "downloads"
    )


def test_without_shuffle_a_text_file_is_cut_into_consecutive_windows(tiny, samples):
    Path("text.txt").write_text(" \n\n".join(ROWS))
    ids = transformers.AutoTokenizer.from_pretrained(tiny())(" \n\n".join(ROWS)).input_ids
    assert samples("data.path=text.txt", "data.shuffle=false") == [
        ids[32 * n : 32 * n + 32] for n in range(6)
    ]


def test_planning_fetches_no_dataset(tiny, monkeypatch):
    def offline(path, *_, **__):
        raise ConnectionError(f"cannot reach {path}")

    monkeypatch.setattr(datasets, "load_dataset", offline)
    job = f"model.path={tiny()}", "data=cnn_dailymail"
    succeeds("plan", "recipe=dbrx_int8kv", *job)
    run("recipe=trtllm", *job)
    message = refusal("recipe=dbrx_int8kv", *job)
    assert "abisee/cnn_dailymail" in message and "data.path=my_text.txt" in message


def test_too_little_text_is_said_with_the_counts(tiny):
    Path("short.txt").write_text("x" * 70)
    out = run(
        "recipe=dbrx_int8kv",
        f"model.path={tiny()}",
        "data.path=short.txt",
        "data.seq_len=32",
        "data.samples=5",
    )
    assert "only 3 of the 5 samples asked for: 72 tokens of 160" in manifest(out)["warnings"][0]


@pytest.mark.parametrize("shuffle", ["true", "false"])
def test_one_huge_row_costs_no_more_than_its_windows(samples, shuffle):
    Path("warm.txt").write_text("word " * 100), Path("huge.txt").write_text("word " * 4_000_000)
    samples("data.path=warm.txt")
    tracemalloc.start()
    found, peak = (
        samples("data.path=huge.txt", f"data.shuffle={shuffle}"),
        tracemalloc.get_traced_memory()[1],
    )
    tracemalloc.stop()
    assert len(found) == 6 and peak < 10_000_000


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("empty.txt", " \n\n", "holds no text"),
        ("empty.csv", "", "holds no text"),
        ("empty.jsonl", "\n", "holds no text"),
        (
            "ids.jsonl",
            lines([{"input_ids": [1, VOCAB]}] * 2),
            f"token id {VOCAB}, outside the vocabulary",
        ),
        ("ids.json", "[[1, -100]]", "token id -100"),
        ("two.csv", "question,answer\na,b\n", "Set data.column to 'question' or 'answer'"),
        (
            "two.jsonl",
            lines([{"text": "a", "article": "b"}] * 2),
            "Set data.column to 'text' or 'article'",
        ),
        (
            "either.csv",
            "text,a;text\nx,y;z\n",
            "separated by ',' or ';'. Choose with data.separator",
        ),
        ("ragged.csv", "id,text\n1,one, two\n", "Row 1 of"),
        ("cut.jsonl", JSONL[:-9], "line 40 is not JSON"),
        ("numbers.jsonl", lines([{"text": 1.5}] * 2), "is not text, chat messages or token ids"),
        ("chat.jsonl", lines([{"messages": [{"content": "Hot?"}]}]), "without a role"),
        ("latin.txt", "é".encode("latin-1") * 99, "UTF-8"),
        ("sheet.xlsx", "x", "Give a file of type"),
    ],
)
def test_bad_data(tiny, name, content, message):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    assert message in refusal(
        "recipe=dbrx_int8kv", f"model.path={tiny()}", f"data.path={name}", "data.seq_len=32"
    )


def test_what_can_be_known_is_refused_while_planning(tiny, ids_file):
    job = "plan", "recipe=dbrx_int8kv", f"model.path={tiny()}"
    assert "missing.txt does not exist" in command(*job, "data.path=missing.txt").err
    assert (
        "more than the model's 256 positions"
        in command(*job, f"data.path={ids_file}", "data.seq_len=300").err
    )


def test_a_folder_is_narrowed_by_whole_words_and_by_a_pattern(samples):
    Path("texts").mkdir()
    for number, name in enumerate(["constraints.jsonl", "other.jsonl"]):
        Path("texts", name).write_text(json.dumps({"input_ids": [number, number]}))
    assert samples("data.path=texts", "data.shuffle=false") == [[0, 0], [1, 1]]
    assert samples("data.path=texts", "data.files=o*") == [[1, 1]]
    Path("texts/train-00.jsonl").write_text(json.dumps({"input_ids": [2, 2]}))
    assert samples("data.path=texts") == [[2, 2]]


@pytest.mark.parametrize("name", ["long.jsonl", "long.csv"])
def test_a_line_past_the_limit(tiny, name, monkeypatch):
    monkeypatch.setattr("stages.data.files.ROW_LIMIT", 200_000)
    Path(name).write_text('"text"\n"' + "word " * 50_000 + '"\n')
    assert "over the limit of 200,000" in refusal(
        "recipe=dbrx_int8kv", f"model.path={tiny()}", f"data.path={name}"
    )


def test_a_hub_dataset_that_changes_misses_the_cache(tiny, scored, monkeypatch):
    def scored_on(name, rows, output):
        monkeypatch.setattr(
            datasets, "load_dataset", lambda *_, **__: datasets.Dataset.from_dict({"text": rows})
        )
        job = (
            "recipe=dbrx_int8kv",
            f"model.path={tiny(num_hidden_layers=1)}",
            "data.seq_len=16",
            "data.samples=2",
        )
        return manifest(run(*job, *scored, f"data.path={name}", output=output))

    first, edited = scored_on("org/a", ROWS, "first"), scored_on("org/a", ["z" * 99], "edited")
    assert (
        list(edited["reused"]) == ["references"]
        and edited["metrics"]["kl"] != first["metrics"]["kl"]
    )
    assert scored_on("org/b", ROWS, "other")["identity"] != first["identity"]


def decoded(tiny, found):
    return transformers.AutoTokenizer.from_pretrained(tiny()).batch_decode(found)


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.parquet", "rows.csv"])
def test_padding_is_left_out(samples, name):
    rows = {
        "input_ids": [[0, 0, 5, 6], [7, 8, 9, 0]],
        "attention_mask": [[0, 0, 1, 1], [1, 1, 1, 0]],
    }
    if name.endswith("csv"):
        Path(name).write_text(
            "input_ids;attention_mask\n"
            + "".join(f"{a};{b}\n" for a, b in zip(*rows.values(), strict=True))
        )
    else:
        getattr(datasets.Dataset.from_dict(rows), "to_json" if "json" in name else "to_parquet")(
            name
        )
    assert samples(f"data.path={name}", "data.shuffle=false") == [[5, 6], [7, 8, 9]]


TEMPLATE = (
    "{{ strftime_now('%Y') }}{% for t in tools or [] %}[{{ t.function.name }}]{% endfor %}{% for "
    "m in messages %}"
    "{{ m.content }}{% for c in m.tool_calls or [] %}{% for k, v in c.function.arguments.items() "
    "%}{{ k }}={{ v }}"
    "{% endfor %}{% endfor %}{% endfor %}"
)


@pytest.mark.parametrize("as_text", [True, False])
def test_text_parts_tools_and_their_calls_reach_the_template_on_a_fixed_date(
    tiny, samples, as_text
):
    (copied(tiny()) / "chat_template.jinja").write_text(TEMPLATE)
    stored = json.dumps if as_text else lambda value: value
    messages = [
        {
            "role": "user",
            "content": [{"type": "text", "text": "Hot"}, {"type": "text", "text": "?"}],
        },
        {
            "role": "assistant",
            "content": None,
            "tool_calls": [{"function": {"name": "f", "arguments": stored({"at": 9})}}],
        },
    ]
    Path("chat.jsonl").write_text(
        lines([{"messages": messages, "tools": stored([{"function": {"name": "f"}}])}])
    )
    assert decoded(tiny, samples("data.path=chat.jsonl", model="model")) == ["2025[f]Hot?at=9"]


def test_a_shortened_opening_and_samples_that_are_alike_are_warned_of(tiny):
    (copied(tiny(num_hidden_layers=1)) / "chat_template.jinja").write_text(TEMPLATE)
    prompt = {"role": "system", "content": "Be good." * 99}  # longer than what is kept of a chat
    Path("chat.jsonl").write_text(lines({"messages": [prompt, *chat]} for chat in CHATS))
    out = run(
        "recipe=dbrx_int8kv",
        "model.path=model",
        "data.path=chat.jsonl",
        "data.seq_len=32",
        "data.samples=8",
    )
    assert "share a long opening" in manifest(out)["warnings"][0]
    Path("ids.jsonl").write_text(lines([{"input_ids": [1, 2, 3]}] * 8))
    out = run(
        "recipe=dbrx_int8kv",
        "model.path=model",
        "data.path=ids.jsonl",
        "data.samples=8",
        output="alike",
    )
    assert "are alike" in manifest(out)["warnings"][0]


@pytest.mark.parametrize(
    ("record", "words"),
    [
        ({"instruction": "Say it.", "input": "", "output": "It."}, []),
        ({"completion": "It.", "prompt": "Say it."}, []),
        ({"b": "It.", "a": "Say it."}, ["data.column=[a,b]"]),
    ],
)
def test_columns_are_joined(tiny, samples, record, words):
    Path("rows.jsonl").write_text(lines([record]))
    assert decoded(tiny, samples("data.path=rows.jsonl", *words)) == ["Say it.\n\nIt.\n\n"]


def test_several_sources_are_drawn_from_equally(tiny, samples):
    (
        Path("a.txt").write_text("a" * 9999),
        Path("b.jsonl").write_text(lines([{"body": "b" * 200, "id": 1}])),
    )
    assert [
        text[0] for text in decoded(tiny, samples("data.path=[a.txt,b.jsonl]", "data.column=body"))
    ] == list("ababab")


@pytest.mark.parametrize("shuffle", ["true", "false"])
@pytest.mark.parametrize("name", ["long.jsonl", "long.txt"])
def test_a_long_row_is_the_text_as_it_is(tiny, samples, name, shuffle, monkeypatch):
    monkeypatch.setattr("stages.data.files.LINE", 700)
    text = " ".join(f"word{number}" for number in range(600))
    Path(name).write_text(text if name.endswith("txt") else lines([{"text": text}]))
    found = decoded(
        tiny, samples(f"data.path={name}", f"data.shuffle={shuffle}", "data.samples=100")
    )
    assert len(found) == 100 and all(each in text + "\n\n" for each in found)


def test_a_clear_first_row_is_the_header(tiny):
    Path("rows.csv").write_text("id,body,kind\n1,Hot.,word\n2,It is hot.,sentence\n3,Cold.,word\n")
    assert "to 'id', 'body' or 'kind'" in refusal(
        "recipe=dbrx_int8kv", f"model.path={tiny()}", "data.path=rows.csv"
    )


def test_an_unclosed_quote_in_a_tsv_is_text(tiny, samples):
    Path("rows.tsv").write_text('id\ttext\n1\t"Hot\n2\tCold\n')
    assert decoded(tiny, samples("data.path=rows.tsv", "data.shuffle=false")) == [
        '"Hot\n\nCold\n\n'
    ]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("data.path=texts data.split=dev", "No file in texts is named for data.split=dev"),
        ("data.path=texts/a.txt evaluate.path=splits", "named for train, and none for test"),
        ("data.path=texts data.files=z*", "matches no data file"),
        ("data.path=texts/a.txt data.files=z*", "selects nothing within a file"),
        ("data.path=texts/a.txt data.split=dev", "selects nothing within a file"),
        ("data.path=texts/a.txt data.column=body", "have no columns"),
    ],
)
def test_a_key_that_selects_no_data_is_refused(tiny, words, message):
    Path("texts").mkdir(), Path("texts/a.txt").write_text("word " * 99)
    Path("splits").mkdir(), Path("splits/train.txt").write_text("word " * 99)
    assert message in refusal("recipe=dbrx_int8kv", f"model.path={tiny()}", *words.split())


def test_the_piles_compression_can_be_read(tiny, samples):
    Path("val.jsonl.zst").write_bytes(zstandard.compress(JSONL.encode()))
    found = samples(
        "data.path=json",
        "data.files=val.jsonl.zst",
        "data.shuffle=false",
        "data.cache_dir=../downloads",
    )
    assert decoded(tiny, found)[0] == ROWS[0][:32]
