"""The keys that say how a recipe runs, rather than what it makes."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pipeline.devices import is_present
from pipeline.options import Count, Positive
from pipeline.system import cache_folder


@dataclass(frozen=True)
class CacheSettings:
    dir: Path | None = None
    enabled: bool = True
    max_gb: Positive = 100.0

    @property
    def root(self) -> Path:
        return self.dir or cache_folder()


@dataclass(frozen=True)
class MemorySettings:
    hidden_gb: Positive = 4.0  # of hidden states that stay on the device
    # Of RAM for hidden states that have left a GPU. None is a third of the machine's.
    ram_gb: Positive | None = None


@dataclass(frozen=True)
class Settings:
    output: Path
    overwrite: bool = False
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    workers: Count = 2  # threads that compute tensors while others are written
    seed: int = 0
    cache: CacheSettings = CacheSettings()
    memory: MemorySettings = MemorySettings()

    @property
    def device_type(self) -> str:
        """The kind of device that the run asks for, whether or not this machine has it."""
        if self.device != "auto":
            return self.device
        for kind in ("cuda", "mps"):
            if is_present(kind):
                return kind
        return "cpu"

    @property
    def lacks_its_gpu(self) -> bool:
        """Whether this machine lacks that device. Such a job can be planned here, and not run."""
        return not is_present(self.device_type)
