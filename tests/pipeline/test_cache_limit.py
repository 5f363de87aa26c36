import os

import torch
from support import manifest, run

from pipeline.cache import Cache, contents, trim
from pipeline.peers import Peers


def test_the_least_recently_used_go_first_and_those_in_use_never(tmp_path):
    def use(key):
        with (cache := Cache(tmp_path, Peers(), lambda: None)).cached_result(
            key, "0" * 32
        ) as cached:
            cached.get("part") or cached.put("part", {"values": torch.zeros(1000)})
        return cache

    jobs = {}
    for age, key in enumerate(["running", "again", "oldest", "newer"]):
        jobs[key] = use(key)
        for path in tmp_path.glob(f"results/{key}/*/*"):
            os.utime(path, (age, age))
    for key in ("again", "oldest", "newer"):
        jobs[key].in_use.close()
    use("again").in_use.close()
    trim(tmp_path, 13_000)
    assert contents(tmp_path).keys() == {"running", "again", "newer"}
    trim(tmp_path, 1)
    assert contents(tmp_path).keys() == {"running"}
    jobs["running"].in_use.close()


def test_a_run_keeps_to_the_limit_once_it_has_ended(tiny, data):
    job = "recipe=fp8", "kv=fp8", f"model.path={tiny()}", *data
    run(*job, "cache.max_gb=1e-9", output="first")
    assert not manifest(run(*job, output="second"))["reused"]
    assert manifest(run(*job, output="third"))["reused"]
