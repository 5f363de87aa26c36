"""The keys that say how a recipe runs, rather than what it makes."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pipeline.lazy import torch
from pipeline.options import Count, Positive


@dataclass(frozen=True)
class CacheSettings:
    dir: Path | None = None
    enabled: bool = True
    max_gb: Positive = 100.0

    @property
    def root(self) -> Path:
        return self.dir or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "quantkiln"


@dataclass(frozen=True)
class MemorySettings:
    hidden_gb: Positive = 4.0
    ram_gb: Positive | None = None


@dataclass(frozen=True)
class Settings:
    output: Path
    overwrite: bool = False
    device: Literal["auto", "cpu", "cuda"] = "auto"
    workers: Count = 2
    seed: int = 0
    cache: CacheSettings = CacheSettings()
    memory: MemorySettings = MemorySettings()

    @property
    def device_type(self) -> str:
        """That the run asks for, whether or not this machine has it."""
        return "cuda" if self.device == "cuda" or (self.device == "auto" and torch.cuda.is_available()) else "cpu"

    @property
    def lacks_its_gpu(self) -> bool:
        """Such a job can be planned here, and not run."""
        return self.device == "cuda" and not torch.cuda.is_available()
