"""Decoding an image file into what a person sees in a viewer."""

from __future__ import annotations

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from runner.errors import InvalidInput, describe


def read_rgb(path: Path | str) -> Image.Image:
    try:
        with Image.open(path) as stored:
            image = ImageOps.exif_transpose(stored)
            if image.mode.startswith("I"):  # 16-bit grey, which Pillow would clip to white
                image = Image.fromarray((np.asarray(image) // 257).clip(0, 255).astype(np.uint8))
            return image.convert("RGB")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InvalidInput(f"cannot read the image {path}: {describe(error)}") from error
