"""What in someone else's recipe or manifest would run their code."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from pipeline.graph import stages_of, targets_of
from quantkiln.compose.keys import flattened


def foreign_code(config: Mapping[str, Any]) -> list[str]:
    """Lists the classes that quantkiln does not ship, and the first key that trusts remote code."""
    import stages

    shipped = {f"stages.{name}" for name in stages.__all__}
    foreign = [target for target in targets_of(stages_of(config)) if target not in shipped]
    for key, value in flattened(config).items():
        if key.endswith("trust_remote_code") and value:
            foreign.append(key)
            break
    return list(dict.fromkeys(foreign))
