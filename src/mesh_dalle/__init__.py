"""Train DALL-E-style text-to-image models with Mesh-TensorFlow: `train_on`, `build_dataset`, `train` and `load`."""

import importlib
from typing import TYPE_CHECKING, Any

from mesh_dalle.config.bundle import EMOJI_CAPTIONS
from mesh_dalle.errors import Failure, Interrupted, UserError

if TYPE_CHECKING:
    from mesh_dalle.api.datasets import Dataset, build_dataset
    from mesh_dalle.api.from_folder import train_on
    from mesh_dalle.api.training import train
    from mesh_dalle.inference.model import Model, load

# Imported on first use, because some bring TensorFlow with them.
_MODULES = {
    **dict.fromkeys(["Dataset", "build_dataset"], "api.datasets"),
    **dict.fromkeys(["Model", "load"], "inference.model"),
    "train": "api.training",
    "train_on": "api.from_folder",
}


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return getattr(importlib.import_module(f"mesh_dalle.{_MODULES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__


__all__ = [
    "EMOJI_CAPTIONS",
    "Dataset",
    "Failure",
    "Interrupted",
    "Model",
    "UserError",
    "build_dataset",
    "load",
    "train",
    "train_on",
]
