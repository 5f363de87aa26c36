import errno
import os
import random
import shutil
import signal
import socket
import time
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
from support import (
    child_processes,
    command,
    copied,
    digests,
    ended,
    forked,
    forked_run,
    manifest,
    opened,
    process,
    read_json,
    refusal,
    run,
    succeeds,
)

from pipeline import system
from pipeline.executor import execute
from pipeline.manifest import Manifest
from pipeline.peers import Peers
from pipeline.progress import Progress
from quantkiln.compose.job import compose
from quantkiln.compose.overrides import parse

WAITING = """
import pathlib, time
from pipeline import Stage

class Wait(Stage):
    def run(self, store, ctx):
        name = "lm_head.weight"
        store[name] = store[name].map(lambda w: [pathlib.Path("waiting").touch(), time.sleep(60)])
"""


@pytest.fixture
def job(tiny):
    return "recipe=trtllm", f"model.path={tiny()}"


def test_a_folder_that_holds_other_things_is_refused(job):
    Path("out").mkdir()
    Path("out/notes.txt").write_text("mine")
    assert "already holds notes.txt" in command("run", *job, "output=out").err and os.listdir(
        "out"
    ) == ["notes.txt"]
    Path("out/notes.txt").unlink()
    run(*job)
    assert "already holds this result" in succeeds("run", *job, "output=out")
    assert "the result of another run" in command("run", *job, "parallel.tp=2", "output=out").err


@pytest.mark.parametrize(
    "target", ["models/model", "models", "link", "models/model/inner", "data", "."]
)
@pytest.mark.posix("a symbolic link needs a privilege on Windows")
def test_an_output_never_is_or_holds_an_input(tiny, ids_file, target):
    copied(tiny(), "models/model")
    Path("link").symlink_to("models")
    Path("data").mkdir()
    Path("ids.jsonl").symlink_to(Path(shutil.copy(ids_file, "data")))
    result = command(
        "run",
        "recipe=trtllm",
        "model.path=models/model",
        "data.path=ids.jsonl",
        f"output={target}",
        "overwrite=true",
    )
    assert result.code == 1 and "Choose an" in result.err
    assert (
        sorted(os.listdir("models/model")) == sorted(os.listdir(tiny()))
        and Path("ids.jsonl").exists()
    )


def test_free_disk_is_checked_before_the_work(job, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(10, 9, 1000))
    assert "which has 1.0 kB free" in refusal(*job) and "1.0 kB free" in succeeds("plan", *job)


@pytest.mark.further
@pytest.mark.posix("Windows has no limit on a file's size to stand for a full disk")
def test_a_full_disk_keeps_the_old_output_and_the_log(job):
    before = digests(run(*job))

    def limit():
        import resource

        resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, 500_000))

    with process(
        "run", *job, "parallel.tp=2", "output=out", "overwrite=true", preexec_fn=limit
    ) as failing:
        assert "The disk is full" in failing.stderr.read()
    succeeds("verify", "out")
    assert digests("out") == before and sorted(os.listdir()) == ["out", "out.quantkiln.log"]
    assert os.strerror(errno.EFBIG) in Path("out.quantkiln.log").read_text()


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM], ids=["SIGINT", "SIGTERM"])
@pytest.mark.quick("SIGTERM")
@pytest.mark.posix("Windows cannot send a process this signal")
def test_a_second_run_is_kept_away_and_an_interruption_keeps_the_old_output(job, how):
    before = digests(run(*job))
    Path("waiter.py").write_text(WAITING)
    stage = (
        "+stages.wait={_target_:waiter.Wait,needs:[load]}",
        "stages.calibrate.needs=[wait]",
        "workers=1",
    )
    with process(
        "run",
        *job,
        *stage,
        "output=out",
        "overwrite=true",
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as slow:
        while not Path("waiting").exists():
            assert slow.poll() is None, slow.stderr.read()
            time.sleep(0.02)
        assert "Another run is writing" in command("run", *job, "output=out", "overwrite=true").err
        slow.send_signal(how)
        message = slow.stderr.read()
    assert slow.returncode == 130 and "Interrupted" in message and "Traceback" not in message
    assert digests("out") == before and not list(Path().glob(".out*"))


def rewrite_for_ever(jobs, started, atomic):
    if not atomic:
        system.exchange = lambda *_: False
    for job in jobs * 1000:
        execute(job, Progress(quiet=True))
        started.set()


@pytest.mark.parametrize("atomic", [True, False], ids=["with_exchange", "as_on_nfs"])
@pytest.mark.further
def test_twenty_kills_leave_the_old_output_or_the_new(job, atomic):
    context, moments = child_processes(), random.Random(0)
    words = *job, "output=out", "overwrite=true", "cache.enabled=false"
    jobs = [compose(parse([*words, f"parallel.tp={tp}"])).job for tp in (1, 2)]
    for _ in range(20):
        started = context.Event()
        victim = forked(rewrite_for_ever, jobs, started, atomic)
        assert started.wait(120)
        time.sleep(moments.random() * 0.2)
        victim.kill()
        victim.join()
        complete = [path.parent for path in Path().rglob("config.json")]
        assert Path("out") in complete or (not atomic and Path(".out.quantkiln/old") in complete)
        for folder in complete:
            ranks = read_json(folder / "config.json")["mapping"]["world_size"]
            assert all(
                opened(folder)[name].read().any()
                for name in ("lm_head.weight", "model.layers.2.mlp.down_proj.weight")
            ), ranks
        assert not Path("out").exists() or not Manifest.read(Path("out")).damage(Path("out"))
    run(*job, "overwrite=true")
    assert os.listdir() == ["out"]


def test_a_kill_within_a_write_leaves_no_part_of_a_description(job, monkeypatch):
    write, named_too_early = Path.write_bytes, []

    def in_two_steps(path, content):
        write(path, b"")
        named_too_early.extend(
            each.name for each in Path().rglob("*.json") if not each.stat().st_size
        )
        return write(path, content)

    monkeypatch.setattr(Path, "write_bytes", in_two_steps)
    assert (run(*job) / "config.json").exists() and not named_too_early


@pytest.mark.parametrize("name", ["rank0.safetensors", "tokenizer.json", "quantkiln.json"])
def test_verify_finds_one_flipped_byte(job, name):
    path = run(*job) / name
    content = bytearray(path.read_bytes())
    content[
        content.index(b"bfloat16")
        if b"bfloat16" in content
        else content.index(b"auto")
        if b"auto" in content
        else len(content) // 2
    ] ^= 1
    path.write_bytes(content)
    result = command("verify", "out")
    assert result.code == 1 and f"{name} has changed" in result.out


def test_running_out_of_memory_names_the_keys(job, data, monkeypatch):
    def exhausted(*_):
        torch.empty(1 << 60, dtype=torch.uint8)

    monkeypatch.setattr("stages.runtime.layer.Layer.run", exhausted)
    assert "Lower memory.hidden_gb" in refusal(*job, *data, "kv=int8")


FAULTY = """
import os
from dataclasses import dataclass

@dataclass
class Faulty:
    when: str

    def fail(self, moment, value=None):
        if (self.when, os.environ["RANK"]) == (moment, "1"):
            raise ValueError("only here")
        return value

    def run(self, store, ctx):
        self.fail("planning")
        name = "model.layers.0.input_layernorm.weight"
        store[name] = store[name].map(lambda value: self.fail("running", value))
"""


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.mark.slow
class TestLaunchers:
    @pytest.fixture
    def job(self, tiny, data, scored, monkeypatch):
        monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
        return (
            "run",
            "recipe=gptq",
            f"model.path={tiny(num_hidden_layers=12)}",
            *data,
            *scored,
            "device=cpu",
        )

    def nodes(self, *words):
        launcher = (
            "-m",
            "torch.distributed.run",
            "--nnodes=2",
            "--master-addr=127.0.0.1",
            f"--master-port={free_port()}",
        )
        return [process(*words, launcher=(*launcher, f"--node-rank={rank}")) for rank in range(2)]

    def finish(self, launchers):
        for each in launchers:
            errors = each.communicate(timeout=240)[1]
            assert each.returncode == 0, errors

    @pytest.mark.parametrize("victim", [0, 1])
    def test_when_a_node_is_killed_the_other_ends_and_the_rerun_resumes(self, job, victim):
        both = self.nodes(*job, "output=out", "cache.dir=cache")

        def parts(kind):
            assert both[0].poll() is None, both[0].stderr.read()
            time.sleep(0.005)
            return len(list(Path("cache").glob(f"results/{kind}/*/*.safetensors")))

        while not parts("streams"):
            pass
        solved = parts("solutions")
        while (
            parts("solutions") == solved
        ):  # the next one comes when all those hidden states are kept
            pass
        node = psutil.Process(both[victim].pid)
        for each in (*node.children(recursive=True), node):
            each.kill()
        errors = [each.communicate(timeout=120)[1] for each in both]
        assert (
            both[1 - victim].returncode
            and "Lost another process" in errors[1 - victim]
            and not Path("out").exists()
        )
        self.finish(self.nodes(*job, "output=out", "cache.dir=cache"))
        assert manifest("out")["machine"]["processes"] == 2 and manifest("out")["reused"]["streams"]
        self.finish(self.nodes(*job, "output=unbroken", "cache.enabled=false"))
        assert digests("out") == digests("unbroken")

    def test_accelerate(self, job):
        options = [
            "--multi_gpu",
            "--num_processes",
            "2",
            "--main_process_ip",
            "127.0.0.1",
            "--main_process_port",
        ]
        launcher = "-m", "accelerate.commands.launch", *options, str(free_port())
        self.finish([process(*job, "output=two", launcher=launcher)])
        assert manifest("two")["machine"]["processes"] == 2
        assert manifest("two")["metrics"]["kl"] == pytest.approx(
            manifest(run(*job[1:]))["metrics"]["kl"], rel=0.03
        )


@pytest.mark.parametrize("fails", [True, False])
def test_a_failed_process_aborts_nccl_and_does_not_wait_for_it(monkeypatch, fails):
    calls = []
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "set_device", id)
    group = SimpleNamespace(abort=lambda: calls.append("abort"))
    monkeypatch.setattr(torch.distributed, "new_group", lambda **_: group)
    monkeypatch.setattr(
        torch.distributed, "destroy_process_group", lambda _: calls.append("destroy")
    )
    monkeypatch.setattr(
        torch.distributed, "all_reduce", lambda tensor, **_: calls.append(tensor.is_cuda)
    )
    with suppress(ZeroDivisionError), (peers := Peers(0, 2)).connected(torch.device("cuda")):
        peers.reduce(SimpleNamespace(is_cuda=True, device=torch.device("cuda")))
        assert 1 / (not fails)
    assert calls == [False, True, *["abort"] * fails, "destroy"] and hasattr(
        torch.distributed.ProcessGroup, "abort"
    )


@pytest.mark.posix("a run of several processes does not finish under Wine")
class TestTwoProcesses:
    def start(self, *words):
        port = free_port()
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": "2"}
        return [
            forked_run("device=cpu", *words, **shared, RANK=rank, LOCAL_RANK=rank) for rank in "01"
        ]

    @pytest.mark.further
    def test_extremes_and_files_are_those_of_one_process(self, tiny, data):
        job = (
            "recipe=dbrx_int8kv",
            f"model.path={tiny('dbrx')}",
            *data,
            "quant=fp8_static",
            "parallel.tp=2",
            "device=cpu",
        )
        launcher = (
            "-m",
            "torch.distributed.run",
            "--nproc-per-node=2",
            "--standalone",
            "--local-addr=127.0.0.1",
        )
        with process("run", *job, "output=two", launcher=launcher) as both:
            out, err = both.communicate()
        assert both.returncode == 0 and out.count("Wrote") == 1, err
        assert digests("two") == digests(run(*job)) and manifest("two")["machine"]["processes"] == 2

    @pytest.mark.further
    def test_gptq_scores_as_with_one(self, tiny, data, scored):
        job = "recipe=gptq", f"model.path={tiny()}", *data, *scored
        for each in self.start(*job, "output=two"):
            assert (result := ended(each)).code == 0, result.err
        assert manifest("two")["metrics"]["kl"] == pytest.approx(
            manifest(run(*job, "device=cpu"))["metrics"]["kl"], rel=0.03
        )

    @pytest.mark.further
    def test_a_point_that_fails_in_one_process_ends_in_both_and_the_sweep_goes_on(self, tiny, data):
        Path("faulty.py").write_text(FAULTY)
        own = (
            "+stages.own={_target_:faulty.Faulty,needs:[load],when:never}",
            "stages.calibrate.needs=[own]",
        )
        job = (
            "-m",
            "recipe=dbrx_int8kv",
            f"model.path={tiny(num_hidden_layers=1)}",
            *data,
            *own,
            "output=sweep",
        )
        results = [
            ended(each) for each in self.start(*job, "stages.own.when=planning,running,never")
        ]
        assert [each.code for each in results] == [
            1,
            1,
        ] and "Another process of this run failed" in results[0].err
        assert [path.parent.name for path in Path("sweep").glob("*/config.json")] == [
            "stages.own.when-never"
        ]

    @pytest.mark.parametrize("victim", [0, 1])
    @pytest.mark.further
    def test_when_one_dies_the_other_fails_and_nothing_looks_finished(self, tiny, data, victim):
        both = self.start(
            "recipe=gptq",
            f"model.path={tiny(num_hidden_layers=6)}",
            *data,
            "output=out",
            "cache.dir=cache",
        )
        while not list(Path("cache").rglob("*.safetensors")):
            assert both[0].is_alive(), ended(both[0])
            time.sleep(0.005)
        both[victim].kill()
        both[victim].join()
        survivor = ended(both[1 - victim])
        assert (
            survivor.code == 1
            and "Lost another process" in survivor.err
            and not list(Path().rglob("config.json"))
        )


def test_the_new_output_is_on_the_disk_before_the_old_one_goes(tiny, monkeypatch):
    job = "recipe=fp8", f"model.path={tiny()}", "overwrite=true"
    old, flushed = (run(*job, "quant=w8a16") / "model.safetensors").stat().st_ino, {}

    def fsync(descriptor):
        has_old = any(path.stat().st_ino == old for path in Path().rglob("model.safetensors"))
        flushed[os.fstat(descriptor).st_ino] = (
            has_old,
            Path("out/model.safetensors").stat().st_ino == old,
        )

    monkeypatch.setattr(os, "fsync", fsync)
    output = run(*job)
    assert {flushed.get(path.stat().st_ino) for path in output.iterdir()} == {(True, True)}
    if os.name == "posix":  # Windows cannot flush a folder
        assert flushed[output.stat().st_ino] == (True, True) and flushed[Path().stat().st_ino] == (
            True,
            False,
        )
