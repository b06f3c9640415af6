"""These tests need PyTorch, and fetch a few pretrained models from the Hugging Face Hub, once."""

import importlib
import os
import sys
from pathlib import Path
from unittest.mock import MagicMock

import pytest

del os.environ["HF_HUB_OFFLINE"]
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ.setdefault("HF_HOME", str(Path.home() / ".cache" / "huggingface"))  # the tests move XDG_CACHE_HOME


@pytest.fixture(scope="session")
def timm():
    """It imports torchvision for transforms and layers that a ResNet does not use, and that needs its own PyTorch."""
    parts = [
        "",
        ".ops",
        ".ops.misc",
        ".transforms",
        ".transforms.functional",
        ".datasets",
        ".models.feature_extraction",
    ]
    absent = {f"torchvision{part}": MagicMock(FrozenBatchNorm2d=type("Unused", (), {})) for part in parts}
    sys.modules.update(absent)
    try:
        return importlib.import_module("timm")
    finally:
        for name in absent:
            del sys.modules[name]
