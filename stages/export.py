"""The export stage."""

from dataclasses import dataclass

from pipeline import Context, Stage, Store
from stages.engines import EngineName
from stages.formats.format import Destination, Format
from stages.formats.writing import write_checkpoint


@dataclass(frozen=True)
class Export(Stage):
    """Writes the checkpoint into the output, or into `folder` within it."""

    format: Format
    folder: str = "."
    # What this engine would refuse or misread is refused while planning.
    engine: EngineName | None = None

    def run(self, store: Store, ctx: Context) -> None:
        write_checkpoint(self.format, store, Destination(ctx, self.folder), self.engine)
