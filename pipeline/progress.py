"""Progress on standard error: one bar on a terminal, and plain lines elsewhere.

The same lines go into the run's log.
"""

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
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # all but tab and newline


def printable(text: object) -> str:
    """Spells out the control characters in a user's text, so that the terminal obeys none."""
    return _CONTROL_CHARACTER.sub(lambda match: repr(match[0]).strip("'"), str(text))


class Progress:
    """Tells the user, and the log, how a run is going."""

    def __init__(self, quiet: bool = False, warnings_are_results: bool = False) -> None:
        """With `warnings_are_results`, warnings go to standard output."""
        self.quiet = quiet
        self._warnings_are_results = warnings_are_results
        self.log: Path | None = None
        self.warned: list[str] = []
        # Estimates the seconds of unfinished work, by label.
        self.pending: Callable[[], Mapping[str, float]] = lambda: {}
        self._started = time.monotonic()
        self._draw: Callable[[str, float, timedelta], None] | None = None  # while there is a bar

    def say(self, line: str) -> None:
        """Shows a line and logs it."""
        self.record(line)
        if not self.quiet:
            print(printable(line), file=sys.stderr, flush=True)

    def warn(self, message: str) -> None:
        """Shows a warning and logs it, unless it has been shown before."""
        if self.quiet or message in self.warned:
            return
        self.warned.append(message)
        line = f"Warning: {message}"
        self.record(line)
        stream = sys.stdout if self._warnings_are_results else sys.stderr
        print(printable(line), file=stream, flush=True)

    def record(self, line: str) -> None:
        """Adds a line to the log, if there is one."""
        if not self.log:
            return
        # A full disk has its own error.
        with suppress(OSError), self.log.open("a", encoding="utf-8") as file:
            print(time.strftime("%F %T"), line, file=file)

    @contextmanager
    def job(self) -> Iterator[None]:
        """Shows one bar, on a terminal, for all the work that is tracked within the block."""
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
        shares_terminal = sys.stdout.isatty()
        bar = progress.Progress(
            *columns, console=Console(stderr=True), transient=True, redirect_stdout=shares_terminal
        )
        with bar:
            task = bar.add_task("starting", total=1, left="")

            def draw(label: str, share: float, left: timedelta) -> None:
                bar.update(task, description=label, completed=share, left=f"{left} left")

            self._draw = draw
            try:
                yield
            finally:
                self._draw = None

    @contextmanager
    def track(self, label: str, total: int) -> Iterator[Callable[[int], None]]:
        """Follows one piece of work, and yields a function to call with each amount that is done.

        This work's time left goes by its own pace so far, and that of the rest by the estimates.
        """
        started = time.monotonic()
        last_line_time = started
        completed = 0
        estimates = cache(self.pending)
        tell = self.record if self._draw else self.say

        def outlook(now: float) -> tuple[float, timedelta]:
            """Returns the whole job's share that is done, and its time left."""
            if completed:
                left_here = (now - started) * (total - completed) / completed
            else:
                left_here = estimates().get(label, 0)
            left_elsewhere = sum(
                seconds for other, seconds in estimates().items() if other != label
            )
            left = left_here + left_elsewhere
            whole = now - self._started + left
            share = 1 - left / (whole or 1)
            return share, timedelta(seconds=round(left))

        def advance(amount: int) -> None:
            nonlocal completed, last_line_time
            completed += amount
            now = time.monotonic()
            if self._draw:
                self._draw(label, *outlook(now))
            if now - last_line_time > LINE_EVERY and 0 < completed < total:
                last_line_time = now
                share, left = outlook(now)
                tell(
                    f"{label}: {completed / total:.0%}. The job: {share:.0%}, {left} left, "
                    f"peak memory {size(peak_memory())}"
                )

        tell(f"{label}: started")
        advance(0)
        yield advance
        elapsed = time.monotonic() - started
        self.say(f"{label}: done in {elapsed:.1f} s, peak memory {size(peak_memory())}")
