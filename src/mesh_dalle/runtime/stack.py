"""Which libraries this Python has. pyproject.toml draws the same line."""

import shlex
import sys
from importlib.util import find_spec

from mesh_dalle.errors import UserError

# From 3.12: current TensorFlow and JAX. Before it: TensorFlow 2.15, which no current JAX can be installed beside.
IS_CURRENT = sys.version_info >= (3, 12)
CURRENT = "Python 3.12 or later"
TENSORFLOW_2_15 = "Python 3.10 or 3.11"
_LIBRARIES = ("tensorflow", "mesh-tensorflow", "jax", "libtpu", "nvidia-cudnn-cu12", "nvidia-cudnn-cu13")


def pip_install(*requirements: str) -> str:
    """The command for this very environment, which a bare `pip` may not belong to."""
    return shlex.join([sys.executable, "-m", "pip", "install", *requirements])


def requirements_of_extra(extra: str) -> list[str]:
    """By their own names, since mesh-dalle itself may have come from a file that is gone."""
    from importlib import metadata

    from packaging.requirements import Requirement

    declared = map(Requirement, metadata.requires("mesh-dalle") or [])
    own = (
        x for x in declared if x.marker and x.marker.evaluate({"extra": extra}) and not x.marker.evaluate({"extra": ""})
    )
    return [f"{each.name}{each.specifier}" for each in own]


def require_extra(extra: str, module: str, work: str) -> None:
    if not find_spec(module):
        raise UserError(
            f"{work} needs the extra `{extra}`. Install it with: {pip_install(*requirements_of_extra(extra))}"
        )


def versions() -> str:
    """Ours on the first line, then what a bug report needs."""
    from importlib import metadata  # here, because it is slow to load and `--help` needs none

    found = {each.name: each.version for name in _LIBRARIES for each in metadata.distributions(name=name)}
    libraries = ", ".join(f"{name} {version}" for name, version in found.items())
    return f"mesh-dalle {metadata.version('mesh-dalle')}\nPython {sys.version.split()[0]}, {libraries}"
