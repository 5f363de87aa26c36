"""Progress on standard error: one bar on a terminal, plain lines elsewhere, and the same lines in the run's log."""

from __future__ import annotations

import re
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cache
from pathlib import Path

from rich.filesize import decimal as size

from pipeline.system import peak_memory

LINE_EVERY = 10.0  # seconds


def printable(text: object) -> str:
    """Control characters in a user's text are shown, not sent to the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], str(text))


class Progress:
    def __init__(self, quiet: bool = False, warnings_are_results: bool = False) -> None:
        """Warnings that are results go to standard output."""
        self.quiet, self._warnings_are_results = quiet, warnings_are_results
        self.log: Path | None = None
        self.warned: list[str] = []
        self.pending: Callable[[], Mapping[str, float]] = (
            dict  # estimates the seconds of unfinished work, by label
        )
        self._started = time.monotonic()
        self._draw: Callable[[str, float, timedelta], None] | None = None

    def say(self, line: str) -> None:
        self.record(line)
        if not self.quiet:
            print(printable(line), file=sys.stderr, flush=True)

    def warn(self, message: str) -> None:
        if not self.quiet and message not in self.warned:
            self.warned.append(message)
            self.record(line := f"Warning: {message}")
            print(
                printable(line),
                file=sys.stdout if self._warnings_are_results else sys.stderr,
                flush=True,
            )

    def record(self, line: str) -> None:
        if self.log:
            with (
                suppress(OSError),
                self.log.open("a", encoding="utf-8") as file,
            ):  # a full disk has its own error
                print(time.strftime("%F %T"), line, file=file)

    @contextmanager
    def job(self) -> Iterator[None]:
        """The bar lasts through all that is tracked meanwhile."""
        self._started = time.monotonic()
        if self.quiet or not sys.stderr.isatty():
            yield
            return
        from rich import progress
        from rich.console import Console

        columns = (
            "{task.description}",
            progress.BarColumn(),
            progress.TaskProgressColumn(),
            "{task.fields[left]}",
        )
        console, shares_terminal = Console(stderr=True), sys.stdout.isatty()
        with progress.Progress(
            *columns, console=console, transient=True, redirect_stdout=shares_terminal
        ) as bar:
            task = bar.add_task("starting", total=1, left="")
            self._draw = lambda label, share, left: bar.update(
                task, description=label, completed=share, left=f"{left} left"
            )
            try:
                yield
            finally:
                self._draw = None

    @contextmanager
    def track(self, label: str, total: int) -> Iterator[Callable[[int], None]]:
        """Yields a function to call with each amount done. This work's time left goes by its own pace so far."""
        started = shown = time.monotonic()
        done, pending = 0, cache(self.pending)
        tell = self.record if self._draw else self.say

        def outlook(now: float) -> tuple[float, timedelta]:
            """The whole job's share that is done, and its time left."""
            own = (now - started) * (total - done) / done if done else pending().get(label, 0)
            left = own + sum(seconds for other, seconds in pending().items() if other != label)
            return 1 - left / (now - self._started + left or 1), timedelta(seconds=round(left))

        def advance(amount: int) -> None:
            nonlocal done, shown
            done, now = done + amount, time.monotonic()
            if self._draw:
                self._draw(label, *outlook(now))
            if now - shown > LINE_EVERY and 0 < done < total:
                shown, (share, left) = now, outlook(now)
                tell(
                    f"{label}: {done / total:.0%}. The job: {share:.0%}, {left} left, peak memory {size(peak_memory())}"
                )

        tell(f"{label}: started")
        advance(0)
        yield advance
        self.say(
            f"{label}: done in {time.monotonic() - started:.1f} s, peak memory {size(peak_memory())}"
        )
