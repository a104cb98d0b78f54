"""Decoding an image file into what a person sees in a viewer."""

from __future__ import annotations

import functools
import struct
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from runner.errors import InvalidInput, describe

MOST_PIXELS = 1 << 28  # a phone's largest photograph has 200 million, which Pillow's own limit refuses
Image.MAX_IMAGE_PIXELS = MOST_PIXELS


def read_rgb(path: Path | str) -> Image.Image:
    try:
        with Image.open(path) as stored:
            if stored.width * stored.height > MOST_PIXELS:
                raise Image.DecompressionBombError
            image = ImageOps.exif_transpose(stored)
            return (_as_bytes(image) if image.mode.startswith(("I", "F")) else image).convert("RGB")
    except Image.DecompressionBombError:
        raise InvalidInput(f"the image {path} has more than {MOST_PIXELS:,} pixels, which is the limit") from None
    except (OSError, ValueError, SyntaxError, EOFError, LookupError, TypeError, struct.error) as error:
        raise InvalidInput(f"cannot read the image {path}: {describe(error)}") from error


def thumbnail(path: str, side: int) -> Image.Image:
    return _thumbnail(path, side, Path(path).stat().st_mtime_ns)


@functools.lru_cache(16)  # the jobs of a sweep mostly show the same ones
def _thumbnail(path: str, side: int, _version: int) -> Image.Image:
    image = read_rgb(path)
    image.thumbnail((side, side))
    return image


def _as_bytes(grey: Image.Image) -> Image.Image:
    """Pillow would clip 16 bits to white, and floats from 0 to 1 to black."""
    values = np.asarray(grey)
    scale = 1 / 257
    if grey.mode == "F":
        scale = 255 if values.max() <= 1 else 1
    return Image.fromarray((values * scale).round().clip(0, 255).astype(np.uint8))
