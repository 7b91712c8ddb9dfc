"""The photograph, the pretrained weights and the class names."""

import importlib.util
import json
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from PIL import Image, ImageOps
from safetensors import SafetensorError
from safetensors.numpy import load_file

MODEL = "timm/resnet18.a1_in1k"
# timm keeps ImageNet's class names in its package, which needs torch. This model's config has them.
_NAMED_MODEL = "microsoft/resnet-50"
# The model's own preprocessing.
_SIDE, _RESIZED = 224, 235
_MEAN, _DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class UnavailableError(Exception):
    """A file is neither in the hub's cache nor within reach."""


def from_hub(repository: str, filename: str, download: bool = True) -> Path:
    try:
        return Path(hf_hub_download(repository, filename, local_files_only=not download))
    except Exception as error:  # the hub's client lets its HTTP library's own errors through
        reason = type(error).__name__
        raise UnavailableError(f"{filename} of {repository} is out of reach ({reason})") from error


def load_weights(path: Path | None) -> dict[str, Any]:
    """From a safetensors file, or else from the Hugging Face hub."""
    path = path or from_hub(MODEL, "model.safetensors")
    try:
        return load_file(path)
    except (SafetensorError, TypeError) as error:
        raise ValueError(f"{path} is not a float32 or float16 safetensors file: {error}") from error


def class_names(download: bool) -> dict[int, str]:
    config = json.loads(from_hub(_NAMED_MODEL, "config.json", download).read_text())
    return {int(index): name for index, name in config["id2label"].items()}


def sample_photograph() -> Path:
    """The cat that scikit-image ships."""
    spec = importlib.util.find_spec("skimage")
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError(name="skimage")
    return Path(spec.origin).parent / "data" / "chelsea.png"


def load_image(path: Path) -> NDArray[np.float32]:
    """The middle of the picture, normalised, as [1, 224, 224, 3]."""
    try:
        with Image.open(path) as file:
            picture = ImageOps.exif_transpose(file).convert("RGB")
    except Image.DecompressionBombError as error:
        raise ValueError(f"{path} is too large: {error}") from error
    side = min(picture.size) * _SIDE / _RESIZED
    left, top = ((extent - side) / 2 for extent in picture.size)
    box = (left, top, left + side, top + side)
    pixels = np.asarray(picture.resize((_SIDE, _SIDE), Image.Resampling.BICUBIC, box))
    return np.asarray((pixels[None] / 255 - _MEAN) / _DEVIATION, np.float32)
