"""Progress on standard error: bars on a terminal, plain lines elsewhere, and the same lines in the run's log."""

from __future__ import annotations

import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path

from rich.filesize import decimal as size

LINE_EVERY = 10.0  # seconds


def printable(text: object) -> str:
    """Control characters in a user's text are shown, not sent to the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], str(text))


def peak_memory() -> int:
    match = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(match[1]) * 1024 if match else 0


def reset_peak_memory() -> None:
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")


class Progress:
    def __init__(self, quiet: bool = False, warnings_are_results: bool = False) -> None:
        """Warnings that are results go to standard output."""
        self.quiet, self._warnings_are_results = quiet, warnings_are_results
        self.log: Path | None = None
        self.warned: list[str] = []

    def say(self, line: str) -> None:
        self.record(line)
        if not self.quiet:
            print(printable(line), file=sys.stderr, flush=True)

    def warn(self, message: str) -> None:
        if not self.quiet and message not in self.warned:
            self.warned.append(message)
            self.record(line := f"Warning: {message}")
            print(printable(line), file=sys.stdout if self._warnings_are_results else sys.stderr, flush=True)

    def record(self, line: str) -> None:
        if self.log:
            with suppress(OSError), self.log.open("a", encoding="utf-8") as file:  # a full disk has its own error
                print(time.strftime("%F %T"), line, file=file)

    @contextmanager
    def track(self, label: str, total: int) -> Iterator[Callable[[int], None]]:
        """Yields a function to call with each amount done."""
        started = shown = time.monotonic()
        done = 0

        with self._bar(label, total) as draw:
            tell = self.record if draw else self.say

            def advance(amount: int) -> None:
                nonlocal done, shown
                done, now = done + amount, time.monotonic()
                if draw:
                    draw(done)
                if now - shown > LINE_EVERY and 0 < done < total:
                    shown, left = now, timedelta(seconds=round((now - started) * (total - done) / done))
                    tell(f"{label}: {done / total:.0%}, {left} left, peak memory {size(peak_memory())}")

            tell(f"{label}: started")
            yield advance
        self.say(f"{label}: done in {time.monotonic() - started:.1f} s, peak memory {size(peak_memory())}")

    @contextmanager
    def _bar(self, label: str, total: int) -> Iterator[Callable[[int], None] | None]:
        if self.quiet or not sys.stderr.isatty():
            yield None
            return
        from rich import progress
        from rich.console import Console

        with progress.Progress(
            *progress.Progress.get_default_columns(), console=Console(stderr=True), transient=True
        ) as bar:
            task = bar.add_task(label, total=total)
            yield lambda done: bar.update(task, completed=done)
