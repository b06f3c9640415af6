"""The installed mesh-dalle, be it a checkout or a wheel, as files for another machine."""

import importlib.metadata
import re
from pathlib import Path

import mesh_dalle
from mesh_dalle import bundle

_NAME = "mesh-dalle"


def requirements() -> list[str]:
    """All but TensorFlow: only the build in a TPU VM's image can drive the TPU, and pip would replace it."""
    declared = importlib.metadata.requires(_NAME) or []
    kept = [line for line in declared if "extra ==" not in line and not re.match(r"tensorflow(?![-\w])", line)]
    return [*kept, "protobuf<5"]  # TensorFlow 2.15's own bound, which pip does not heed unless asked for TensorFlow


def _files_under(folder: Path, prefix: str) -> dict[str, bytes]:
    paths = (path.relative_to(folder) for path in sorted(folder.rglob("*")) if path.is_file())
    wanted = (path for path in paths if not {"__pycache__", "bundled"} & set(path.parts))
    return {f"{prefix}/{path.as_posix()}": (folder / path).read_bytes() for path in wanted}


def files() -> dict[str, bytes]:
    """Laid out as the wheel is, less the demo's images."""
    installed = importlib.metadata.distribution(_NAME)
    return {
        **_files_under(Path(mesh_dalle.__file__).parent, "mesh_dalle"),
        **_files_under(bundle.CONFIGS, "mesh_dalle/bundled/configs"),
        f"mesh_dalle-{installed.version}.dist-info/METADATA": (installed.read_text("METADATA") or "").encode(),
    }
