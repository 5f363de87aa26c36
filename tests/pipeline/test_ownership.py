"""We delete only what we wrote."""

from pathlib import Path

import pytest
from support import command, copied, digests, refusal, run, succeeds

from pipeline import executor


@pytest.fixture
def job(tiny):
    return "recipe=fp8", f"model.path={tiny(num_hidden_layers=1)}", "overwrite=true"


@pytest.mark.parametrize("name", [".git/HEAD", "README.md", "notes/config.json"])
@pytest.mark.parametrize("earlier", [True, False], ids=["in_an_output", "alone"])
def test_overwrite_refuses_a_folder_with_a_file_of_the_users(job, name, earlier):
    if earlier:
        run(*job)
    (own := Path("out", name)).parent.mkdir(parents=True, exist_ok=True)
    own.write_text("mine")
    result = command("run", *job, "output=out")
    assert (
        result.code == 1
        and f"holds {name.partition('/')[0]}, which quantkiln did not write" in result.err
    )
    assert own.read_text() == "mine"


def test_overwrite_replaces_a_checkpoint_without_a_manifest(tiny, job):
    copied(tiny(), "out")
    assert digests(run(*job)) == digests(run(*job, output="fresh"))


def test_clearing_the_cache_leaves_the_users_files(tiny, data):
    own = [
        Path(name)
        for name in (
            "results/table.csv",
            "results/solutions/mine/0.safetensors",
            "digests/list.txt",
        )
    ]
    for path in own:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")
    run(
        "recipe=dbrx_int8kv",
        f"model.path={tiny(num_hidden_layers=1)}",
        *data,
        "cache.dir=.",
        output="../out",
    )
    assert Path("results/statistics").exists() and "solutions" not in succeeds(
        "cache", "cache.dir=."
    )
    succeeds("cache", "clear", "cache.dir=.")
    assert all(path.exists() for path in own) and not Path("results/statistics").exists()


def test_a_file_that_a_user_names_is_replaced_only_by_its_own_kind(tiny, data):
    out = run("recipe=dbrx_int8kv", f"model.path={tiny(num_hidden_layers=1)}", *data)
    in_place = (
        "recipe=extract_kv_scales",
        f"model.path={out}",
        "scales.in_place=true",
        "overwrite=true",
    )
    assert "a part of the export" in refusal(*in_place, "scales.name=tokenizer.json")
    Path("notes.md").write_text("mine")
    assert "is no page" in command("compare", out, "--html", "notes.md").err


def test_a_copied_readme_that_the_user_edited_is_theirs(tiny):
    (copied(tiny(num_hidden_layers=1)) / "README.md").write_text("The float model.")
    job = "recipe=fp8", "model.path=model", "overwrite=true"
    run(*job), run(*job)
    Path("out/README.md").write_text("My FP8 model.")
    assert "holds README.md" in command("run", *job, "output=out").err


def test_a_result_that_is_moved_there_during_the_run_is_kept(tiny, job, monkeypatch):
    earlier, write = run(*job, output="earlier"), executor.write_tensor_files
    monkeypatch.setattr(
        executor, "write_tensor_files", lambda session: earlier.rename("out") and write(session)
    )
    assert "during the run" in command("run", *job[:2], "quant=w8a16", "output=out").err
    assert "float-quantized" in Path("out/config.json").read_text()
