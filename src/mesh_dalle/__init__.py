"""Train DALL-E-style text-to-image models with Mesh-TensorFlow. `load` opens a trained one."""

import importlib
from typing import Any

from mesh_dalle.errors import Failure, UserError


def __getattr__(name: str) -> Any:
    if name in ("load", "Model"):  # on first use, because they bring TensorFlow with them
        return getattr(importlib.import_module("mesh_dalle.inference.model"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


__all__ = ["Failure", "Model", "UserError", "load"]
