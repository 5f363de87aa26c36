"""What must be known of a checkpoint to have an engine serve it.

No weight is read, so any family will do.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pipeline.errors import UserError
from pipeline.manifest import NAME
from pipeline.system import split_words
from stages.engines import ENGINES
from stages.engines.chat_servers import Serving
from stages.formats.checkpoint import format_of
from stages.formats.format import Source
from stages.formats.gguf.container import open_gguf
from stages.formats.gguf.modelfile import modelfile
from stages.models.manifests import find_manifest, is_package

SERVED_BY = ("llama_cpp", "ollama", "mlx", "vllm")
_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len")


@dataclass(frozen=True)
class AskedModel:
    name: str
    path: Path | None = None  # its folder, or its first GGUF file. None if only a server has it
    format: str = ""
    usual_engine: str = ""
    context: int | None = None
    modelfile: str = ""
    lacks_chat_template: bool = False
    facts: dict[str, Any] = field(default_factory=dict)  # that its manifest has of it
    # The output that keeps its answers. A package keeps none, as it is to be public.
    home: Path | None = None

    @staticmethod
    def at(place: Path, name: str) -> AskedModel:
        if not place.exists():
            raise UserError(
                f"{place} is not there. Name an output, a sweep's folder or a GGUF file."
            )
        manifest = find_manifest(place)
        source = Source.at(place)
        format = format_of(source)
        known: dict[str, Any] = {"format": format.name, "usual_engine": format.usual_engine}
        if manifest:
            known["facts"] = manifest.checkpoints.get(".", {})
            if (place / NAME).exists() and not is_package(manifest):
                known["home"] = place
        if format.name != "gguf":
            config = source.config.get("text_config") or source.config
            context = next((config[key] for key in _CONTEXT_KEYS if key in config), None)
            return AskedModel(name, place.absolute(), context=context, **known)
        file = format.files(source)[0]
        _, metadata = open_gguf(file)
        architecture = metadata.get("general.architecture")
        return AskedModel(
            name,
            file.absolute(),
            context=metadata.get(f"{architecture}.context_length"),
            modelfile=modelfile([], metadata).decode(),
            lacks_chat_template="tokenizer.chat_template" not in metadata,
            **known,
        )

    def engine(self, named: str | None) -> str:
        """Returns the engine that is to serve it: the named one, or its format's usual one."""
        name = named or self.usual_engine
        if name not in SERVED_BY:
            raise UserError(
                f"{self.name} is for {ENGINES[name].title}. Serve it there, and name that in --url."
            )
        is_plain_folder_in_mlx = name == "mlx" and self.format == "hf"
        if self.format not in ENGINES[name].formats and not is_plain_folder_in_mlx:
            raise UserError(
                f"{ENGINES[name].title} does not read {self.name}, which is {self.format}. "
                "Leave --engine out."
            )
        return name

    def serving(self, engine: str, context: int, parallel: int, flags: str) -> Serving:
        """Says how the engine is to be started: with the flags that it needs, and the user's."""
        assert self.path
        verdict = self.facts.get("engines", {}).get(engine, {})
        needed, variables = ENGINES[engine].settings_among(
            verdict.get("flags", ""), verdict.get("variables", "")
        )
        return Serving(
            path=self.path,
            context=min(context, self.context or context),
            parallel=parallel,
            tp=self.facts.get("tp", 1),
            flags=[*needed, *split_words(flags)],
            variables=variables,
            modelfile=self.modelfile,
        )
