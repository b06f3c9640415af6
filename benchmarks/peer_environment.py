"""The peers, in an environment of their own."""

import json
import subprocess
import sys
from pathlib import Path

import uv

ROOT = Path(__file__).resolve().parents[1]
FOLDER = ROOT / ".tools" / "peer"
_PYTHON = "3.11"  # fixed like its packages, whichever stack is being measured
_PACKAGES = ["torch==2.13.0", "numpy==2.4.6", "einops==0.8.2", "rotary-embedding-torch==0.9.2"]
_PACKAGES += ["x-transformers==2.31.10", "vector-quantize-pytorch==1.32.0", "pillow==13.0.0"]
# Their own requirements are for pretrained VAEs and data loaders, which the benchmarks do not use.
_WITHOUT_REQUIREMENTS = ["dalle-pytorch==1.6.6", "axial_positional_embedding==0.2.1"]


def peer_python() -> Path:
    python, ready = FOLDER / "bin" / "python", FOLDER / "ready"
    if not ready.exists() or ready.read_text() != str(_PACKAGES):
        subprocess.run(
            [uv.find_uv_bin(), "venv", "--quiet", "--clear", "--seed", "--python", _PYTHON, FOLDER], check=True
        )
        for packages in (_PACKAGES, ["--no-deps", *_WITHOUT_REQUIREMENTS]):
            subprocess.run([python, "-m", "pip", "install", "--quiet", *packages], check=True, stdout=sys.stderr)
        ready.write_text(str(_PACKAGES))
    return python


def call(python: Path | str, module: str, *arguments: object) -> dict:
    """Runs a module of this folder in a process of its own, and returns the JSON that it prints."""
    command = [str(word) for word in (python, "-m", f"benchmarks.{module}", *arguments)]
    return json.loads(subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout)
