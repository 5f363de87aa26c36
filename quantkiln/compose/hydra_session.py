"""Hydra keeps its state in globals. We borrow them, so that a program which uses Hydra itself notices nothing."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from hydra import initialize_config_dir
from hydra._internal.hydra import Hydra
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.plugins import Plugins
from hydra.core.singleton import Singleton
from hydra.core.utils import JobRuntime
from hydra.errors import HydraException
from hydra.version import VersionBase
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from omegaconf.resolvers import oc

from pipeline.errors import UserError


@contextmanager
def hydra_session(trusted: bool = True) -> Iterator[Hydra]:
    """Hydra over a ConfigStore that has only its own configs, with its errors made short."""
    Plugins.instance()  # made inside a session, it would be dropped with it, and the next would scan for plugins again
    store = ConfigStore.instance()
    own = {name: each for name, each in store.repo.items() if name.startswith(("hydra", "_dummy"))}
    theirs = (GlobalHydra, JobRuntime, VersionBase)  # new ones are made when they are asked for
    borrowed = [
        (store, "repo", own),
        (
            Singleton,
            "_instances",
            {kind: each for kind, each in Singleton._instances.items() if kind not in theirs},
        ),
    ]
    with ExitStack() as undo:
        for owner, name, value in borrowed:
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        vars(store)["__deepcopy__"] = lambda _: (
            store
        )  # Hydra copies it for each config, and changes only what it loads
        undo.callback(vars(store).pop, "__deepcopy__")
        if not trusted:
            OmegaConf.register_new_resolver(
                "oc.env", lambda name, *_: f"<environment variable {name}>", replace=True
            )
            undo.callback(OmegaConf.register_new_resolver, "oc.env", oc.env, replace=True)
        try:
            # This folder has no YAML. Hydra's plain `initialize` inspects the whole stack, which is slow.
            with initialize_config_dir(
                str(Path(__file__).absolute().parent), job_name="run", version_base="1.3"
            ):
                hydra = GlobalHydra.instance().hydra
                assert hydra
                yield hydra
        except (HydraException, OmegaConfBaseException) as error:
            lines = re.split(
                "Config search path|    object_type", f"{error}\n{error.__cause__ or ''}"
            )[0]
            raise UserError(
                f"The recipe does not compose: {' '.join(lines.split())[:500]}"
            ) from error
