"""The same jobs and promises on Linux, a Mac and Windows.

On Linux, the jobs run without what a Mac lacks.
"""

import ctypes
import io
import json
import os
import sys
import time
from contextlib import suppress
from pathlib import Path, PureWindowsPath
from types import SimpleNamespace

import psutil
import pytest
from support import (
    ROOT,
    command,
    copied,
    digests,
    edit_json,
    ends_soon,
    forked,
    manifest,
    process,
    refusal,
    run,
    succeeds,
)

from pipeline import system
from pipeline.digest import stamp
from pipeline.errors import UserError
from pipeline.files import locked
from pipeline.manifest import Manifest
from quantkiln.compose.job import compose
from quantkiln.compose.overrides import parse
from quantkiln.compose.sweeps import points
from quantkiln.publish.privacy import Privacy, model_config
from stages.engines.asking import started
from stages.models.provenance import Provenance

SOURCE = ROOT / "tests/released/source"
MODEL, ROUNDED = f"model.path={SOURCE}", ("quant.effort=round", "evaluate.enabled=false")


def take_what_a_mac_lacks(patch):
    """Gives the descriptors that were flushed in the Mac's way, or None on another system than
    Linux.
    """
    if sys.platform != "linux":
        return None
    import fcntl

    def open_without_proc(file, *arguments, opening=io.open, **options):
        if str(file).startswith("/proc/"):
            raise FileNotFoundError(2, "No such file or directory", file)
        return opening(file, *arguments, **options)

    def control(descriptor, request, *arguments, real=fcntl.fcntl):
        return (
            flushed.append(descriptor)
            if request == fcntl.F_FULLFSYNC
            else real(descriptor, request, *arguments)
        )

    def renamex_np(first, second, flags):
        assert flags == 2  # RENAME_SWAP
        return ctypes.CDLL(None).renameat2(-100, first, -100, second, flags)

    flushed = []
    for name in ("posix_fadvise", "fdatasync", "sched_getaffinity"):
        patch.delattr(os, name)
    patch.setattr(io, "open", open_without_proc)
    patch.setattr("builtins.open", open_without_proc)
    patch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    patch.setattr(fcntl, "fcntl", control)
    patch.setattr(system, "sys", SimpleNamespace(platform="darwin"))
    patch.setattr(
        system, "ctypes", SimpleNamespace(CDLL=lambda _: SimpleNamespace(renamex_np=renamex_np))
    )
    return flushed


@pytest.fixture
def mac(monkeypatch):
    return take_what_a_mac_lacks(monkeypatch)


@pytest.mark.parametrize(
    ("job", "file", "on_linux"),
    [
        ("recipe=fp8", "model.safetensors", "4a7ab73a0ac1341cae766708814e5037"),
        (
            "recipe=gptq quant.group_size=32",
            "model.safetensors",
            "49300b44b0f37755ac5f451e204da67b",
        ),
        ("recipe=gguf quant.type=Q4_0", "model.gguf", "a7164318bfbf95e7884a2aaca6e5582c"),
        ("recipe=mlx quant.group_size=32", "model.safetensors", "658271db429ca3db865bd228abaf002d"),
    ],
    ids=["fp8", "gptq", "gguf", "mlx"],
)
def test_plain_rounding_gives_the_same_bytes_everywhere(mac, job, file, on_linux):
    run(*job.split(), MODEL, *ROUNDED, "dtype=float16")
    output = run(*job.split(), MODEL, *ROUNDED, "overwrite=true")
    assert digests(output)[file] == on_linux and manifest(output)["peak_memory"] > 0
    succeeds("verify", output)
    assert os.listdir() == ["out"] and mac != []


def test_the_demonstration_and_a_ladder_are_made_packaged_and_verified(mac, data, scored):
    succeeds(
        "verify", run("recipe=dbrx_int8kv", "data.samples=4", "data.seq_len=64", output="demo")
    )
    run("recipe=ladder", "-m", "quant.type=Q4_0,Q8_0", MODEL, *data, *scored, output="ladder")
    files = json.loads(succeeds("package", "ladder", "upload", "--name", "tiny", "--json"))["files"]
    assert {"tiny-Q4_0.gguf", "runs/Q8_0/quantkiln.json"} <= set(files)
    assert not any("\\" in name for name in manifest("upload/runs/Q8_0")["files"])
    assert "\\" not in Path("upload/README.md").read_text("utf-8").replace("\\_", "")
    succeeds("verify", "upload")


def run_as_on_a_mac(words):
    take_what_a_mac_lacks(pytest.MonkeyPatch())
    succeeds("run", *words)


def test_a_killed_run_leaves_no_output_and_resumes(tiny, data, monkeypatch):
    job = (
        "recipe=mlx",
        f"model.path={tiny(num_hidden_layers=4)}",
        *data,
        "evaluate.enabled=false",
        "cache.dir=cache",
    )
    victim = forked(run_as_on_a_mac, [*job, "output=out"])
    while not list(Path("cache").glob("results/solutions/*/*.safetensors")):
        assert victim.is_alive()
        time.sleep(0.005)
    victim.kill()
    victim.join()
    assert not Path("out").exists()
    take_what_a_mac_lacks(monkeypatch)
    assert manifest(run(*job))["reused"]["solutions"] and sorted(os.listdir()) == ["cache", "out"]
    succeeds("verify", "out")


def test_shared_locks_admit_each_other_and_no_exclusive_one():
    def is_free(shared):
        with suppress(UserError), locked(Path("lock"), shared, busy="taken"):
            return True
        return False

    with locked(Path("lock"), shared=True):
        assert is_free(shared=True) and not is_free(shared=False)
    with locked(Path("lock")):
        assert not is_free(shared=True) and not is_free(shared=False)
    assert is_free(shared=False)


def test_a_change_is_seen_though_the_modification_time_is_set_back():
    file = Path("file")
    file.write_bytes(b"one")
    before, status = stamp(file), file.stat()
    time.sleep(0.05)
    file.write_bytes(b"two")
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert stamp(file) != before and abs(time.time_ns() - stamp(file)[-1]) < 60e9


def test_an_engines_children_end_with_it():
    sleeper = [sys.executable, "-c", "import time; time.sleep(100)"]
    parent = (
        f"import subprocess; child = subprocess.Popen({sleeper}); print(child.pid, "
        f"flush=True); child.wait()"
    )
    with started([sys.executable, "-c", parent], Path.cwd(), None) as engine:
        while not Path("log").read_bytes().endswith(b"\n"):
            assert engine.poll() is None
            time.sleep(0.01)
        child = psutil.Process(int(Path("log").read_bytes()))
    assert ends_soon(child.pid)


def test_an_output_that_a_program_holds_open_stays_whole(monkeypatch):
    def rename(path, target, real=Path.rename):
        if path.name == "out":
            raise PermissionError(13, "Access is denied")
        return real(path, target)

    before = digests(run("recipe=fp8", MODEL))
    monkeypatch.setattr(system, "exchange", lambda *_: False)
    monkeypatch.setattr(Path, "rename", rename)
    assert (
        "Close any program"
        in command("run", "recipe=fp8", "quant=w8a16", MODEL, "output=out", "overwrite=true").err
    )
    assert digests("out") == before and succeeds("verify", "out")


def test_an_input_under_another_spelling_is_not_overwritten(monkeypatch):
    def stat(path, *, real=os.stat, **options):
        return real(
            os.fspath(path).replace("MODEL", "model") if isinstance(path, str | Path) else path,
            **options,
        )

    copied(SOURCE)
    monkeypatch.setattr(os, "stat", stat)  # as a disk that ignores case
    for output in ("MODEL", "MODEL/inner"):
        result = command(
            "run", "recipe=fp8", "model.path=model", f"output={output}", "overwrite=true"
        )
        assert "Choose an" in result.err and sorted(os.listdir("model")) == sorted(
            os.listdir(SOURCE)
        )


def test_what_a_file_browser_leaves_is_neither_an_input_nor_in_the_way():
    job = "recipe=gguf", "quant.type=Q8_0", MODEL, *ROUNDED
    Path("out").mkdir()
    Path("out/.DS_Store").write_bytes(b"view")
    for name in (".DS_Store", "._model.gguf", "Thumbs.db"):
        (run(*job, "overwrite=true") / name).write_bytes(b"view")
        succeeds("verify", "out")
    for name in ("a", "B", "._a"):
        Path("out", name).touch()
    assert [path.name for path in system.listing(Path("out"), "*[aB]")] == ["B", "a"]


def test_paths_past_the_systems_limit_are_refused_before_the_work(data, monkeypatch):
    monkeypatch.setattr(system, "longest_path", lambda: len(str(Path.cwd())) + 120)
    assert "Shorten output by" in command("run", "recipe=fp8", MODEL, f"output={'x' * 80}").err
    assert (
        "cache.dir" in refusal("recipe=mlx", MODEL, *data, "cache.dir=cache") and not os.listdir()
    )
    run("recipe=fp8", MODEL)


def test_a_name_that_windows_cannot_hold_is_refused_there(monkeypatch):
    monkeypatch.setattr(system, "sys", SimpleNamespace(platform="win32"))
    assert [system.forbidden_in(name) for name in ("a*b", "12:30", "my model")] == ["*", ":", None]
    assert system.split_words(r"fp8 model.path=C:\models\a 'x=b c'") == [
        "fp8",
        r"model.path=C:\models\a",
        "x=b c",
    ]


@pytest.mark.parametrize(
    "path", [r"C:\models\my model", "C:\\temp\\new (2)\\", r"\\server\share\m", r"..\m"]
)
def test_a_windows_path_arrives_as_typed(path):
    Path("own.yaml").write_text(f"defaults: [fp8, _self_]\nmodel:\n  path: {path}\n", "utf-8")
    for words in (["recipe=fp8", f"model.path={path}"], ["recipe=own.yaml"]):
        assert compose(parse(words)).job.config["model"]["path"] == path
    first, second = points(parse(["recipe=fp8", f"model.path={path},D:\\other"], sweeping=True))
    assert [each.job.config["model"]["path"] for each in (first, second)] == [path, "D:\\other"]
    assert second.name.startswith("model.path-other-")


def test_a_sweeps_folders_suit_every_system():
    values = "a,A,'*b:c','d.'"
    swept = points(parse(["recipe=gguf", f"export.model_name={values}"], sweeping=True))
    names = [Path(each.job.config["output"]).name for each in swept]
    assert len({name.lower() for name in names}) == 4 and names == [each.name for each in swept]
    assert not any(set(name) & set("*:") or name.endswith(".") for name in names)


@pytest.mark.parametrize("name", ["C:/x", "C:x", "..\\x", "\\x", "a\\..\\..\\x"])
def test_a_manifest_names_no_file_outside_its_folder_on_any_system(name):
    content = manifest(copied(ROOT / "tests/released/2dae3db/mlx"))
    edit_json("model/quantkiln.json", files={name: content["files"]["config.json"]})
    assert "a file outside its folder" in command("verify", "model").err


def test_the_paths_of_a_run_on_windows_are_not_published():
    output, home = run("recipe=fp8", MODEL), PureWindowsPath(r"C:\Users\someone\secret")
    content = manifest(output)
    inputs = [
        each | {"path": str(home / "m" / Path(each["path"]).name)} for each in content["inputs"]
    ]
    edit_json(output / "quantkiln.json", inputs=inputs, working_dir=str(home))
    privacy = Privacy(Manifest.read(output))
    assert "secret" not in repr(privacy.manifest([])) and privacy.config(
        {"mine": str(home / "m")}
    ) == {"mine": "m"}
    assert model_config({"_name_or_path": str(home / "m"), "sign": "\\n"}) == {
        "_name_or_path": "m",
        "sign": "\\n",
    }
    for path in (r".\secret\m", r"\\?\C:\secret\m", r"\\wsl$\secret\m", r"C:\\secret\\m"):
        assert privacy.config(path) == "m"
    assert Provenance(adapters=(str(home / "lora"), "/secret/other")).for_the_public().adapters == (
        "lora",
        "other",
    )
    assert privacy.finds_place_in(json.dumps({"log": str(home / "log.txt")}).encode())


def test_what_is_printed_is_utf8_whatever_the_code_page():
    with process("窯", env=os.environ | {"PYTHONIOENCODING": "cp1252"}) as refused:
        assert "窯 is no command" in refused.communicate()[1]
