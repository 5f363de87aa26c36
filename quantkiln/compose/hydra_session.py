"""Borrows Hydra's globals, so that a program which uses Hydra itself notices nothing."""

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

_MESSAGE_CHARACTERS = 500


@contextmanager
def hydra_session(trusted: bool = True) -> Iterator[Hydra]:
    """Yields a Hydra whose ConfigStore has only Hydra's own configs, and shortens its errors.

    Unless it is `trusted`, a recipe cannot read environment variables.
    """
    # If this were made inside a session, it would be dropped with it, and the next session would
    # scan for plugins again.
    Plugins.instance()
    with ExitStack() as undo:
        _borrow_globals(undo)
        if not trusted:
            OmegaConf.register_new_resolver("oc.env", _variable_placeholder, replace=True)
            undo.callback(OmegaConf.register_new_resolver, "oc.env", oc.env, replace=True)
        try:
            # Hydra's plain `initialize` inspects the whole stack, which is slow.
            folder_without_yaml = str(Path(__file__).absolute().parent)
            with initialize_config_dir(folder_without_yaml, job_name="run", version_base="1.3"):
                hydra = GlobalHydra.instance().hydra
                assert hydra
                yield hydra
        except (HydraException, OmegaConfBaseException) as error:
            raise UserError(f"The recipe does not compose: {_short_message(error)}") from error


def _borrow_globals(undo: ExitStack) -> None:
    """Takes the host program's state out of Hydra's globals, until `undo` puts it back."""
    store = ConfigStore.instance()
    hydras_configs = {}
    for name, config in store.repo.items():
        if name.startswith(("hydra", "_dummy")):
            hydras_configs[name] = config
    undo.callback(setattr, store, "repo", store.repo)
    store.repo = hydras_configs

    singletons = dict(Singleton._instances)
    for kind in (GlobalHydra, JobRuntime, VersionBase):
        singletons.pop(kind, None)  # a new one is made when it is asked for
    undo.callback(setattr, Singleton, "_instances", Singleton._instances)
    Singleton._instances = singletons

    # Hydra copies the store for each config. That is needless, as it changes only what it loads.
    vars(store)["__deepcopy__"] = lambda _: store
    undo.callback(vars(store).pop, "__deepcopy__")


def _variable_placeholder(name: str, *_: object) -> str:
    return f"<environment variable {name}>"


def _short_message(error: Exception) -> str:
    """Returns the error and its cause on one line, without the details that Hydra appends."""
    message = f"{error}\n{error.__cause__ or ''}"
    before_details = re.split("Config search path|    object_type", message)[0]
    return " ".join(before_details.split())[:_MESSAGE_CHARACTERS]
