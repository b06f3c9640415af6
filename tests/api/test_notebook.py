"""examples/quickstart.ipynb, in a real kernel."""

import base64
import importlib.util
import io
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import nbformat
import pytest
import shapes
from nbclient import NotebookClient
from PIL import Image

pytestmark = pytest.mark.skipif(sys.version_info < (3, 12), reason="Colab and Kaggle have a later Python")


@pytest.fixture
def notebook():
    return nbformat.read(Path(__file__).parents[2] / "examples/quickstart.ipynb", 4)


@pytest.mark.slow
def test_the_notebook_runs_to_its_picture(notebook, tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    cells = {cell.id: cell for cell in notebook.cells}
    cells["settings"].source += "\nSETTINGS = {'train_steps': 2, 'image_size': 32}"
    cells["devices"].source += "\ndevices = {}"  # on a machine with a GPU too
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    assert Image.open(io.BytesIO(base64.b64decode(cells["pictures"].outputs[-1].data["image/png"]))).size == (512, 128)
    assert shapes.logged(tmp_path / "quickstart/dalle") == [2]


@pytest.mark.parametrize(
    ("listing", "files", "devices", "drivers"),
    [
        ("GPU 0: Tesla T4\nGPU 1: Tesla T4\n", [], {"gpu_ids": [0, 1]}, ["jax[cuda12]"]),
        ("GPU 0: Tesla P100-PCIE-16GB\n", [], {"gpu_ids": [0]}, ["jax[cuda12]", "nvidia-cudnn-cu12==9.10.2.21"]),
        ("No devices were found\n", ["/dev/accel0"], {"tpu": "local"}, ["jax[tpu]"]),
        ("", [], {}, []),
    ],
)
def test_it_installs_the_wheel_for_the_devices_found(notebook, tmp_path, monkeypatch, listing, files, devices, drivers):
    monkeypatch.chdir(tmp_path)
    (wheel := Path("mesh_dalle-1-py3-none-any.whl")).touch()
    cells, run, names = {cell.id: cell for cell in notebook.cells}, Mock(return_value=Mock(stdout=listing)), {}
    with monkeypatch.context() as patch:
        patch.setattr(subprocess, "run", run)
        patch.setattr("shutil.which", lambda name: name)
        patch.setattr("glob.glob", lambda pattern: files)
        patch.setattr(importlib.util, "find_spec", lambda name: None)
        patch.setattr("importlib.metadata.distributions", lambda name: [name] * ("tpu" in devices))
        exec("\n".join(cells[name].source for name in ("settings", "devices", "install")), names)
    assert names["devices"] == devices
    assert any("tensorflow-cpu" in call.args[0] for call in run.call_args_list[:-1]) == ("tpu" in devices)
    assert run.call_args.args[0] == [sys.executable, "-m", "pip", "install", "--quiet", str(wheel), *drivers]
