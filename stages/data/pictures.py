"""A picture that a data file names or holds.

It is read from the disk or from the row, and never fetched.
"""

from __future__ import annotations

import base64
import io
import re
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipeline.digest import file_digest, hasher
from pipeline.errors import UserError, cause

if TYPE_CHECKING:
    from PIL.Image import Image

MOST_PIXELS = 64_000_000
# Only these are opened, as Pillow hands some others to outside programs.
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
_URL = re.compile(r"[a-z][a-z0-9+.-]+://", re.IGNORECASE)
_INLINE = re.compile(r"data:[^,]*;base64,", re.IGNORECASE)


@dataclass(frozen=True)
class Picture:
    """A picture's file or its bytes, not opened yet."""

    content: Path | bytes
    row: str  # names it in an error

    @staticmethod
    def of(value: Any, folder: Path, row: str) -> Picture:
        """Makes one from a path, a data: address, bytes, or a dataset's image.

        A relative path starts at `folder`.
        """
        if isinstance(value, dict):
            value = value.get("bytes") or value.get("path") or value.get("url")
        if isinstance(value, bytes):
            return Picture(value, row)
        if not isinstance(value, str) or not value.strip():
            raise UserError(
                f"{row} has a picture without a path or content. Add one, or drop the row."
            )
        name = value.strip().removeprefix("file://")
        if inline := _INLINE.match(name):
            return Picture(_decoded(name[inline.end() :], row), row)
        if _URL.match(name):
            raise UserError(
                f"{row} gives a picture as the URL {name:.80}, and quantkiln fetches none. "
                "Download it, and give its path."
            )
        return Picture(folder / Path(name.replace("\\", "/")).expanduser(), row)

    def open(self) -> Image:
        """Reads the picture, in RGB and upright."""
        from PIL import Image, ImageOps

        source = self.content if isinstance(self.content, Path) else io.BytesIO(self.content)
        try:
            if isinstance(source, Path) and not source.is_file():
                raise UserError(
                    f"{self.row} names the picture {source}, which is not there. "
                    "A relative path starts at the data file's folder."
                )
            with (
                warnings.catch_warnings(action="ignore"),
                Image.open(source, formats=FORMATS) as image,
            ):
                if image.width * image.height > MOST_PIXELS:
                    raise Image.DecompressionBombError
                return _on_white(ImageOps.exif_transpose(image))
        except Image.DecompressionBombError as error:
            raise UserError(
                f"{self.row} has a picture over the limit of {MOST_PIXELS:,} pixels. Scale it down."
            ) from error
        except (OSError, SyntaxError, ValueError) as error:  # a damaged PNG can give a SyntaxError
            if isinstance(error, Image.UnidentifiedImageError):
                reason = "its format is not known"
            else:
                reason = cause(error)
            raise UserError(
                f"{self.row} has a picture that cannot be read: {reason}. "
                "Save it again as PNG or JPEG, or drop the row."
            ) from error

    def digest(self) -> str:
        if isinstance(self.content, Path):
            return file_digest(self.content)
        digest = hasher()
        digest.update(self.content)
        return digest.hexdigest()


def _decoded(text: str, row: str) -> bytes:
    try:
        return base64.b64decode(text)
    except ValueError as error:
        raise UserError(
            f"{row} has a picture whose base64 is damaged. Encode it again, or drop the row."
        ) from error


def _on_white(image: Image) -> Image:
    """Converts a picture to RGB, on white if it is transparent.

    Dropping the alpha channel would make a transparent chart black on black.
    """
    from PIL import Image

    if not image.has_transparency_data:
        return image.convert("RGB")
    paper = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(paper, image.convert("RGBA")).convert("RGB")
