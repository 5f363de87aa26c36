"""One run: the services that its stages use, and where they declare inputs and results.

A run that plans again gets a new session each time; see `make_plan` for what is carried over.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from pipeline.cache import DIGESTS, Cache
from pipeline.decisions import Decisions
from pipeline.inputs import Inputs
from pipeline.lazy import torch
from pipeline.output import Output
from pipeline.peers import Peers
from pipeline.progress import Progress
from pipeline.results import Outputs, Report
from pipeline.settings import Settings
from pipeline.work import Wishes


@dataclass
class Session:
    settings: Settings
    peers: Peers
    progress: Progress
    config: dict[str, Any] = field(default_factory=dict)  # the job's
    wishes: Wishes = field(default_factory=dict)  # of the sweep's jobs, and from `Context.expect`
    decisions: Decisions = field(default_factory=Decisions)
    outputs: Outputs = field(default_factory=Outputs)
    report: Report = field(default_factory=Report)

    @cached_property
    def inputs(self) -> Inputs:
        cache = self.settings.cache
        digest_folder = cache.root / DIGESTS if cache.enabled else None
        return Inputs(digest_folder)

    @cached_property
    def output(self) -> Output:
        return Output(self.settings.output)

    @cached_property
    def device(self) -> torch.device:
        return self.peers.device(self.settings.device_type)

    @property
    def machine(self) -> dict[str, Any]:
        """The facts about this machine that the order of floating-point sums depends on."""
        machine = {
            "device": self.device.type,
            "threads": torch.get_num_threads(),
            "processes": self.peers.count,
        }
        if self.device.type == "cuda":
            machine["gpu"] = torch.cuda.get_device_name(self.device)
        return machine

    @cached_property
    def cache(self) -> Cache:
        """The run's cache. If it is off, results still go to disk, among the scratch files."""
        root = self.settings.cache.root if self.settings.cache.enabled else self.output.scratch
        return Cache(root, self.peers, self.inputs.refuse_changes)
