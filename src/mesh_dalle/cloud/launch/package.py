"""The installed mesh-dalle, be it a checkout or a wheel, as files for another machine."""

import importlib.metadata
from collections.abc import Sequence
from pathlib import Path

from packaging.requirements import Requirement

from mesh_dalle.config import bundle

_NAME = "mesh-dalle"
JAX_PYTHON = "3.12"


def requirements(engine: str = "estimator", extras: Sequence[str] = ()) -> list[str]:
    """For a JAX image, or a TensorFlow 2.15 one, where pip must not replace the only TensorFlow that drives the TPU."""
    python = JAX_PYTHON if engine == "xla" else "3.10"
    cases = [{"python_version": python, "extra": extra} for extra in ("", *extras)]
    declared = map(Requirement, importlib.metadata.requires(_NAME) or [])
    needed = {x.name: x.specifier for x in declared if not x.marker or any(map(x.marker.evaluate, cases))}
    if engine == "xla":
        return [f"{'jax[tpu]' if name == 'jax' else name}{versions}" for name, versions in needed.items()]
    kept = [f"{name}{versions}" for name, versions in needed.items() if name != "tensorflow"]
    return [*kept, "protobuf<5"]  # TensorFlow 2.15's own bound, which pip does not heed unless asked for TensorFlow


def _files_under(folder: Path, prefix: str) -> dict[str, bytes]:
    paths = (path.relative_to(folder) for path in sorted(folder.rglob("*")) if path.is_file())
    wanted = (path for path in paths if not {"__pycache__", "bundled"} & set(path.parts))
    return {f"{prefix}/{path.as_posix()}": (folder / path).read_bytes() for path in wanted}


def files() -> dict[str, bytes]:
    """Laid out as the wheel is, less the demo's images."""
    installed = importlib.metadata.distribution(_NAME)
    return {
        **_files_under(bundle.PACKAGE, "mesh_dalle"),
        **_files_under(bundle.CONFIGS, "mesh_dalle/bundled/configs"),
        **_files_under(bundle.FONT.parent, "mesh_dalle/bundled/data/font"),
        f"mesh_dalle-{installed.version}.dist-info/METADATA": (installed.read_text("METADATA") or "").encode(),
    }
