"""Chats with pictures: how they are read, and that a model runs on them as in transformers."""

import base64
import io
from pathlib import Path

import pytest
import torch
from gguf_models import seeing
from PIL import Image
from seeing_models import (
    SEEING,
    chat_about,
    logits_on,
    seeing_model,
    write_chats,
    write_picture,
    write_rows,
)
from support import command, digests, manifest, planned, provenance, refusal, run, succeeds

from stages.data import shipped
from stages.data.drawings import drawn_chat
from stages.runtime.runner import Runner

SOLVED = "recipe=gptq", "quant.group_size=32", "quant.effort=fast", "export=compressed_tensors"
FEW = "data.samples=4", "data.seq_len=64", "evaluate.seq_len=64"
QUESTION, ANSWER = (
    {"type": "text", "text": "What is it?"},
    {"role": "assistant", "content": "Blocks of many colors."},
)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    seeing_model("qwen3_vl", folder := tmp_path_factory.mktemp("seeing"))
    return folder


def samples_of(model, *words, key="data"):
    plan = planned(model, *SOLVED, *words)
    return next(work for work in plan.work if work.label == f"read {key}").result()


@pytest.mark.parametrize("name", SEEING)
@pytest.mark.quick("qwen3_vl")
@pytest.mark.in_ci("qwen3_vl", "idefics3", "gemma3", "gemma4", "mistral3")
def test_the_score_on_pictures_is_the_one_that_transformers_gives(name):
    exact, chats = seeing_model(name), write_chats()
    job = "model.path=model", f"data.path={chats}", f"evaluate.path={chats}"
    output = run(*SOLVED, *job)
    rounded = seeing(
        run(
            "recipe=convert",
            "export=hf",
            "model.dequantize=true",
            f"model.path={output}",
            output="floats",
        )
    )
    divergences = []
    for sample in samples_of("model", *job[1:], key="evaluate"):
        p, q = (
            logits_on(each, sample)[torch.tensor(sample.scored)].log_softmax(-1)
            for each in (exact, rounded)
        )
        divergences += (p.exp() * (p - q)).sum(-1).tolist()
    assert len(divergences) == 3 * (len(ANSWER["content"]) + 1)
    assert manifest(output)["metrics"]["kl"] == pytest.approx(
        sum(divergences) / len(divergences), rel=2e-3
    )
    assert provenance(output)["pictures"] == 3 and "flatters it" in " ".join(
        manifest(output)["warnings"]
    )
    succeeds("package", output, "upload", "--license", "mit")
    assert "0.png" not in Path("upload/quantkiln.json").read_text()


@pytest.mark.parametrize(
    "words", ["quant.effort=best", "recipe=w8a8 quant.effort=plain", "recipe=fp8 kv=fp8"]
)
@pytest.mark.quick("quant.effort=best")
def test_each_pass_takes_pictures_and_the_tower_runs_once_for_each(model, monkeypatch, words):
    looks, look_at = [], Runner.look_at
    monkeypatch.setattr(Runner, "look_at", lambda *given: looks.append(1) or look_at(*given))
    chats = write_chats()
    job = words.split() if "recipe" in words else [*SOLVED, words, "quant.rotate=none"]
    output = run(*job, f"model.path={model}", f"data.path={chats}", f"evaluate.path={chats}")
    assert len(looks) == 3 and manifest(output)["metrics"]["kl"] > 0


def test_by_default_drawn_pictures_join_the_text_and_are_a_kind_of_their_own(model):
    job = *SOLVED, f"model.path={model}", *FEW, "evaluate.pictures=2"
    assert "Calibrated on pictures: up to 2 chats" in succeeds("plan", *job)
    output, without = run(*job), run(*job, "data.pictures=0", output="without")
    assert manifest(output)["metrics"]["kinds"].keys() == {*shipped.SHARES, "pictures"}
    assert digests(output)["model.safetensors"] != digests(without)["model.safetensors"]
    succeeds("package", output, "upload", "--license", "mit")
    assert "up to 2 chats with pictures" in Path("upload/README.md").read_text()


def test_a_model_that_is_written_blind_says_so_and_sees_no_picture(model):
    output = run(
        "recipe=mlx", "quant.effort=fast", "export.vision=false", f"model.path={model}", *FEW
    )
    assert "it can no longer see pictures" in " ".join(manifest(output)["warnings"])
    assert (
        "pictures" not in manifest(output)["metrics"]["kinds"]
        and not provenance(output)["pictures"]
    )
    succeeds("package", output, "upload", "--license", "mit")
    assert "it can no longer see pictures" in Path("upload/README.md").read_text()


def test_text_of_ones_own_is_said_to_leave_pictures_out(model, data):
    job = *SOLVED, f"model.path={model}", *data, "evaluate.enabled=false"
    assert "is calibrated on text alone" in command("run", *job, "output=out").out
    assert "text alone" not in command("run", *job, "data.pictures=0", "output=quiet").out


def test_drawings_follow_their_seed_and_those_for_scoring_are_others():
    def pictures(part, seed):
        return [drawn_chat(part, seed, number).pictures[0].content for number in range(10)]

    first = pictures(shipped.CALIBRATION, 0)
    assert first == pictures(shipped.CALIBRATION, 0)
    assert len({*first, *pictures(shipped.HELD_OUT, 0)}) == 20


def forms(picture):
    inline = "data:image/png;base64," + base64.b64encode(picture.read_bytes()).decode()

    def asked(*content, **columns):
        return {"messages": [{"role": "user", "content": list(content)}, ANSWER], **columns}

    turns = [
        {"from": "human", "value": "<image>\nWhat is it?"},
        {"from": "gpt", "value": ANSWER["content"]},
    ]
    return [
        asked({"type": "image", "image": "../a.png"}, QUESTION),
        asked({"image": str(picture.absolute())}, QUESTION),
        asked({"type": "image_url", "image_url": {"url": inline}}, QUESTION),
        asked({"type": "image", "text": None, "index": 0}, QUESTION, images=["..\\a.png"]),
        asked(QUESTION, Image="../a.png"),
        {"conversations": turns, "image": "../a.png"},
        chat_about("../a.png"),
    ]


def test_each_form_of_a_chat_gives_the_same_sample(model):
    import pyarrow.parquet

    picture = write_picture("a.png")
    files = [
        write_rows(f"rows/{number}.jsonl", [row, row]) for number, row in enumerate(forms(picture))
    ]
    held = forms(picture)[3] | {
        "images": [{"bytes": picture.read_bytes(), "path": "elsewhere.png"}]
    }
    held["messages"] = [
        held["messages"][0],
        ANSWER | {"content": [{"type": "text", "text": ANSWER["content"]}]},
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([held, held]), "rows/held.parquet")
    paths = ",".join(map(str, [*files, "rows/held.parquet"]))
    samples = samples_of(model, f"data.path=[{paths}]")
    assert len(samples) == 16 and len({str(sample.content) for sample in samples}) == 1


def test_a_file_may_mix_text_and_pictures(model):
    plain = [{"role": "user", "content": "Who?"}, ANSWER]
    rows = write_rows(
        "rows.jsonl",
        [{"messages": chat} for chat in (plain, chat_about(write_picture("a.png"))) * 3],
    )
    with_pictures = [
        bool(sample.pictures)
        for sample in samples_of(model, f"data.path={rows}", "data.pictures=2")
    ]
    assert with_pictures == [False, True, True]


def test_without_pictures_a_chat_keeps_its_text_or_is_refused(model):
    write_rows(
        "rows.jsonl",
        [{"messages": [{"role": "user", "content": "Who?"}, ANSWER], "image": "gone.png"}],
    )
    (sample,) = samples_of(model, "data.path=rows.jsonl", "data.pictures=0")
    assert not sample.pictures
    assert "pictures=0" in refusal(
        *SOLVED, f"model.path={model}", f"data.path={write_chats()}", "data.pictures=0"
    )


@pytest.mark.further
def test_a_folder_that_is_converted_without_its_tower_says_so(model):
    first = run("recipe=mlx", "quant.effort=round", f"model.path={model}", output="first")
    assert not provenance(first)["is_blind"]
    again = provenance(run("recipe=convert", "export=mlx", f"model.path={first}"))
    assert again["is_blind"] and "visual" not in str(again["floats"])


def damaged():
    Path("bad.png").write_bytes(write_picture("bad.png").read_bytes()[:200])
    return "bad.png"


def huge():
    Image.new("1", (9000, 8000)).save("huge.png")
    return "huge.png"


@pytest.mark.parametrize(
    ("picture", "message"),
    [
        (lambda: "gone.png", "gone.png, which is not there"),
        (damaged, "cannot be read"),
        (lambda: write_rows("text.png", [1]), "its format is not known"),
        (huge, "over the limit of 64,000,000 pixels"),
        (lambda: "http://127.0.0.1:9/a.png", "quantkiln fetches none"),
    ],
)
def test_a_bad_picture_is_refused_by_its_row_before_any_work(model, picture, message):
    write_rows(
        "rows.jsonl",
        [{"messages": chat_about(each)} for each in (write_picture("a.png"), picture())],
    )
    refused = command("plan", *SOLVED, f"model.path={model}", "data.path=rows.jsonl").err
    assert "Row 2 of rows.jsonl" in refused and message in refused


def test_a_picture_that_no_user_asks_about_is_refused(model):
    write_rows(
        "rows.jsonl",
        [{"messages": [{"role": "usr", "content": "What?"}], "image": str(write_picture("a.png"))}],
    )
    assert (
        "no message with the role user"
        in command("plan", *SOLVED, f"model.path={model}", "data.path=rows.jsonl").err
    )


@pytest.mark.further
def test_a_datasets_images_are_read_and_its_urls_are_not(model, monkeypatch):
    import datasets

    def served(image):
        rows = {
            "messages": [[{"role": "user", "content": "What is it?"}, ANSWER]],
            "images": [[image]],
        }
        dataset = datasets.Dataset.from_dict(rows).cast_column(
            "images", datasets.List(datasets.Image())
        )
        monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: dataset)

    monkeypatch.setattr(datasets.Image, "decode_example", None)
    served({"bytes": write_picture("a.png").read_bytes(), "path": None})
    (sample,) = samples_of(model, "data.path=some/photos")
    assert sample.pictures
    served({"bytes": None, "path": "http://127.0.0.1:9/a.png"})
    assert "fetches none" in refusal(*SOLVED, f"model.path={model}", "data.path=some/links")


def test_a_model_without_a_tower_refuses_pictures(tiny):
    assert "no vision tower" in refusal(
        *SOLVED, f"model.path={tiny()}", f"data.path={write_chats()}"
    )
    assert "no vision tower" in refusal(*SOLVED, f"model.path={tiny()}", "data.pictures=4")


@pytest.mark.further
def test_a_changed_picture_changes_the_job_and_its_result(model):
    job = *SOLVED, f"model.path={model}", f"data.path={write_chats()}", "evaluate.enabled=false"
    first = digests(run(*job))
    write_picture("pictures/1.png", 9, (80, 64))
    assert command("run", *job, "output=out").code == 1
    assert digests(run(*job, output="again")) != first


def test_a_picture_is_upright_and_on_white():
    from stages.data.pictures import Picture

    turned = Image.Exif()
    turned[0x0112] = 6
    Image.new("RGBA", (4, 2), (0, 0, 0, 0)).save(file := io.BytesIO(), "PNG", exif=turned)
    image = Picture(file.getvalue(), "").open()
    assert image.size == (2, 4) and image.getpixel((0, 0)) == (255, 255, 255)
