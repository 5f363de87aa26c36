"""A sweep as one repository."""

import json
import re
import shutil
from pathlib import Path

import gguf
import pytest
from gguf_models import TOWERS, vision_model
from huggingface_hub import ModelCard
from rich.filesize import decimal as size
from support import IDS, command, copied, digests, manifest, run, succeeds, write_ids

from pipeline.manifest import Manifest
from quantkiln.publish import sweep_card

MIXES = ("Q3_K_M", "Q4_K_M", "Q6_K")
ROUNDED = "-m", "recipe=gguf", "quant.effort=round"


def rows(card, first):
    """Of the table that has a row which starts so."""
    without_links = re.sub(r"\[(.*?)\]\(\1\)", r"\1", card.text)
    table = next(each for each in without_links.split("\n\n") if f"\n| {first}" in each)
    return [line.strip("| ").split(" | ") for line in table.splitlines()[2:]]


@pytest.mark.further
def test_a_ladder_is_named_described_verified_and_replayed(tiny, data, scored, monkeypatch):
    model = copied(tiny(num_hidden_layers=1, intermediate_size=256), "my-tune")
    job = "recipe=gguf", f"quant.type={','.join(MIXES)}", "quant.effort=fast", "quant.rotate=values"
    sweep = run("-m", *job, f"model.path={model}", *data, *scored)
    points = [manifest(sweep / f"quant.type-{mix}") for mix in MIXES]
    assert ["references" in each["reused"] for each in points] == [False, True, True]
    sizes, cache = [each["files"]["model.gguf"]["size"] for each in points], 256 * 2 * 64 * 2
    monkeypatch.setattr(
        sweep_card, "MEMORIES", [1 + (size + cache - 1) / 1e9 for size in (*sizes, 10**9)]
    )
    told = succeeds("package", sweep, "repo", "--repo", "me/tune", "--license", "MIT")
    assert f"{sum(path.is_file() for path in Path('repo').rglob('*'))} files" in told
    files = [f"my-tune-{mix}.gguf" for mix in MIXES]
    assert sorted(path.name for path in Path("repo").rglob("*.gguf")) == files
    card = ModelCard.load("repo/README.md")
    for file, mix, point, row in zip(files, MIXES, points, rows(card, "my-tune-Q3"), strict=True):
        label = gguf.GGUFReader(f"repo/{file}").fields["general.file_type"].contents()
        assert gguf.GGUFReader(f"repo/{file}").fields["general.name"].contents() == "my-tune"
        assert gguf.LlamaFileType(label).name == f"MOSTLY_{mix}"
        assert (row[0], row[3]) == (file, f"{point['metrics']['kl']:.3g}")
        modelfile = Path(f"repo/runs/{mix}/Modelfile")
        assert (modelfile.parent / modelfile.read_text().split()[1]).samefile(f"repo/{file}")
    assert [row[1].partition(",")[0] for row in rows(card, "1.0")] == ["none fits", *files]
    assert "Calibration: up to 8 samples of ids.jsonl" in card.text
    assert "llama-server -hf me/tune:Q3_K_M" in card.text and card.data.license == "mit"
    assert all(
        Path("repo", name).is_file()
        for name in re.findall(r"(?:--model |--file |recipe=|\]\()([\w./-]+)", card.text)
    )
    assert str(Path.cwd()) not in "".join(
        path.read_text() for path in Path("repo/runs").glob("*/*")
    )
    assert succeeds("verify", "repo", "--against", model).count("are rotated") == 3
    assert len(json.loads(succeeds("compare", "repo", "--json"))) == 3
    places = f"model.path={model}", data[0], scored[0]
    assert succeeds("replay", "repo", *places).count("Identical") == 3
    again = run("recipe=repo/runs/Q6_K/recipe.yaml", *places, output="again")
    assert digests(again)["model.gguf"] == digests("repo/runs/Q6_K")[files[2]]
    assert (
        json.loads(succeeds("inspect", f"repo/{files[0]}", "--json"))["provenance"]["rotation"]
        == "values"
    )
    shutil.copy(f"repo/{files[0]}", f"repo/{files[1]}")
    Path(f"repo/{files[2]}").unlink()
    Path("repo/stale.gguf").touch()
    results = json.loads(command("verify", "repo", "--json").out)["outputs"]
    assert [each["ok"] for each in results.values()] == [True, False, False, False]


def test_a_tower_is_published_once_and_parts_keep_their_numbers():
    vision_model(next(iter(TOWERS)))
    run(*ROUNDED, "model.path=model", "quant.type=Q4_0,Q8_0", "export.max_shard_gb=0.00005")
    succeeds("package", "out", "repo", "--name", "sees")
    names = sorted(path.name for path in Path("repo").glob("*.gguf"))
    assert re.fullmatch(r"mmproj-sees-B?F(16|32)\.gguf", names[0])
    assert all(re.fullmatch(r"sees-Q[48]_0-\d{5}-of-\d{5}\.gguf", name) for name in names[1:])
    assert f"--mmproj ./{names[0]}" in Path("repo/README.md").read_text()
    assert succeeds("verify", "repo").count("OK") == 2


def test_points_of_one_type_get_names_of_their_own(tiny):
    run(*ROUNDED, f"model.path={tiny(num_hidden_layers=1)}", "quant.rotate=none,values")
    Path("out/quant.rotate-stream.quantkiln.log").touch()
    assert "quant.rotate-stream did not finish" in succeeds("package", "out", "repo", "--name", "a")
    assert (
        Path("repo/a-quant.rotate-none-Q4_K_M.gguf").exists()
        and len(list(Path("repo").glob("*.gguf"))) == 2
    )


def test_other_formats_get_a_folder_for_each_point(tiny):
    model = f"model.path={tiny(num_hidden_layers=1)}"
    run("-m", "recipe=gptq", "quant.effort=round", model, "quant.bits=4,8")
    succeeds("package", "out", "repo")
    assert [row[0] for row in rows(ModelCard.load("repo/README.md"), "quant")] == [
        "quant.bits-4",
        "quant.bits-8",
    ]
    assert (
        digests("repo/quant.bits-8")["model.safetensors"]
        == digests("out/quant.bits-8")["model.safetensors"]
    )
    assert (
        succeeds("verify", "repo").count("OK")
        == succeeds("replay", "repo", model).count("Identical")
        == 2
    )


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--repo", "a b"], "--repo takes a Hub id"),
        (["--name", "../x"], "--name takes"),
        ([], "different models"),
    ],
)
@pytest.mark.further
def test_what_makes_no_repository_is_refused(tiny, words, message):
    run(*ROUNDED, f"model.path={tiny(num_hidden_layers=1)},{tiny()}")
    assert message in command("package", "out", "repo", *words).err and not Path("repo").exists()


def test_damaged_weights_are_found_as_they_are_copied(tiny):
    file = run(*ROUNDED[1:], f"model.path={tiny(num_hidden_layers=1)}") / "model.gguf"
    file.write_bytes(file.read_bytes()[:-64] + bytes(64))
    assert "digest differs" in command("package", "out", "repo").err and not Path("repo").exists()


def test_points_that_were_scored_against_other_models_are_refused(tiny, scored):
    model, other = tiny(num_hidden_layers=1), tiny("mistral", num_hidden_layers=1)
    run(*ROUNDED, f"model.path={model}", *scored, f"evaluate.reference={model},{other}")
    assert "scored in different ways" in command("package", "out", "repo").err


@pytest.mark.further
def test_a_card_does_not_pass_a_budget_off_as_a_mix_and_replays_with_each_points_own_text(
    tiny, data
):
    model, other = copied(tiny(num_hidden_layers=1)), write_ids(Path("other.jsonl"), IDS.flip(1))
    job = "-m", "recipe=fit", "export=gguf", "budget.bits=6", f"model.path={model}", *data[1:]
    run(*job, f"data.path={write_ids(Path('ids.jsonl'))},{other}")
    succeeds("package", "out", "repo")
    card = Path("repo/README.md").read_text()
    assert "chosen by a budget" in card and all(
        "bpw-" in path.name for path in Path("repo").glob("*.gguf")
    )
    place, *inputs = re.search("quantkiln replay (.*)", card)[1].split()
    assert "Identical" in succeeds("replay", f"repo/{place}", *inputs)


@pytest.mark.further
def test_the_ladders_recipe_gives_a_repository_with_two_efforts_and_one_imatrix(tiny, scored):
    model = tiny(num_hidden_layers=1, intermediate_size=256)
    job = "recipe=ladder", f"model.path={model}", "data.seq_len=16", *scored
    run("-m", *job, "quant.type=Q4_K_M,Q8_0", "+only.q4_k_m.quant.effort=full")
    run(*job, "quant.type=Q6_K")
    succeeds("package", "out", "repo", "--name", "a")
    files = ["a-Q4_K_M.gguf", "a-Q6_K.gguf", "a-Q8_0.gguf"]
    assert sorted(path.name for path in Path("repo").glob("*.gguf")) == [*files, "imatrix.gguf"]
    card = ModelCard.load("repo/README.md")
    told = [
        re.findall(r"up to (\d+) samples.*effort (\w+)", line)
        for line in card.text.splitlines()
        if " matrices)" in line
    ]
    assert told[:3] == [[("160", "full")], [("160", "fast")], []]
    assert [row[1] for row in rows(card, "a-Q4")] == [
        size(Path("repo", file).stat().st_size) for file in files
    ]
    assert succeeds("verify", "repo", "--against", model).count("OK") == 3
    assert succeeds("verify", "out/quant.type-Q6_K", "--against", model).count("OK") == 1


def test_points_with_other_samples_each_keep_their_imatrix(tiny, data):
    job = (
        "-m",
        "recipe=ladder",
        "quant.effort=round",
        f"model.path={tiny(num_hidden_layers=1)}",
        *data,
    )
    run(*job, "quant.type=Q4_0,Q8_0", "+only.Q4_0.data.samples=4")
    succeeds("package", "out", "repo")
    assert sorted(Path("repo").rglob("imatrix.gguf")) == [
        Path(f"repo/runs/Q{n}_0/imatrix.gguf") for n in (4, 8)
    ]
    assert succeeds("verify", "repo").count("OK") == 2


@pytest.mark.parametrize("loss", ["its manifest", "all of it"])
@pytest.mark.parametrize("job", ["recipe=gptq quant.bits=4,8", "recipe=gguf quant.type=Q4_0,Q8_0"])
@pytest.mark.quick("recipe=gptq quant.bits=4,8-its manifest")
def test_a_repository_that_lacks_what_its_card_lists_fails(tiny, job, loss):
    succeeds(
        "package",
        run("-m", *job.split(), "quant.effort=round", f"model.path={tiny(num_hidden_layers=1)}"),
        "repo",
    )
    point = Path("repo/runs/Q8_0" if "gguf" in job else "repo/quant.bits-8")
    (point / "quantkiln.json").unlink()
    if loss == "all of it":
        shutil.rmtree(point)
        for file in Path("repo").glob("*Q8_0.gguf"):
            file.unlink()
    result = command("verify", "repo")
    assert result.code == 1 and f"{point.name} is missing, or has no manifest" in result.out


@pytest.mark.further
def test_a_ladder_reads_each_manifest_a_few_times(tiny, monkeypatch):
    model = tiny(num_hidden_layers=1, hidden_size=64, intermediate_size=64)
    succeeds("package", run(*ROUNDED, f"model.path={model}", "seed=range(10,22)"), "repo")
    reads, read = [], Manifest.read
    monkeypatch.setattr(Manifest, "read", lambda folder: reads.append(folder) or read(folder))
    for verb in ("verify", "compare"):
        reads.clear()
        succeeds(verb, "repo")
        assert 12 <= len(reads) < 12 * 12


def test_each_command_that_downloads_gets_the_file_that_it_names(tiny, data):
    job = (
        f"model.path={tiny(num_hidden_layers=1, intermediate_size=256)}",
        "quant.effort=round",
        *data,
    )
    run(
        "recipe=fit",
        "export=gguf",
        "budget.bits=8.3",
        *job,
        "evaluate.enabled=false",
        output="out/budget",
    )
    run("recipe=gguf", "quant.type=Q8_0", *job, output="out/mix")
    succeeds("package", "out", "repo", "--name", "a", "--repo", "me/a")
    card, files = (
        Path("repo/README.md").read_text(),
        sorted(path.name for path in Path("repo").glob("*.gguf")),
    )
    assert (
        re.fullmatch(r"a-[\d.]+bpw-Q8_0.gguf", files[0])
        and "These commands take a-Q8_0.gguf" in card
    )
    assert (
        "llama-server --hf-repo me/a --hf-file a-Q8_0.gguf" in card
        and "hf.co/me/a:a-Q8_0.gguf" in card
    )
