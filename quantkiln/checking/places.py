"""Goes through the outputs in a folder, which may be one output, a sweep or a repository."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from quantkiln.showing.terminal import print_json, say
from stages.models.manifests import outputs_in

Finding = dict[str, Any]  # what a check says of one output, as --json prints it


def check_each(
    folder: Path,
    check: Callable[[Path], Finding],
    lines_of: Callable[[Finding], Iterable[str]] | None,
) -> dict[str, Finding]:
    """Checks each output in the folder, and returns the findings by the outputs' names.

    With `lines_of`, each finding is printed as soon as it is known.
    """
    findings = {}
    for place in outputs_in(folder):
        findings[place.name] = check(place)
        if lines_of:
            if place != folder:
                say(f"{place.name}:")
            say(*lines_of(findings[place.name]))
    return findings


def conclude(folder: Path, findings: Mapping[str, Finding], verdict: str, as_json: bool) -> int:
    """Returns the exit code, and prints the JSON if that is asked for.

    `verdict` is the key of a finding that says whether the output is good.
    """
    is_good = all(finding[verdict] for finding in findings.values())
    if as_json and outputs_in(folder) == [folder]:
        print_json(findings[folder.name])
    elif as_json:
        print_json({verdict: is_good, "outputs": findings})
    return 0 if is_good else 1
