"""What a first start on real accelerators would meet, with made-up devices."""

from types import SimpleNamespace

import harness
import jax
import pytest
from jax.experimental.compilation_cache import compilation_cache as library

from mesh_dalle import storage
from mesh_dalle.engines import choice
from mesh_dalle.engines.xla import cache, devices
from mesh_dalle.engines.xla.engine import XlaEngine
from mesh_dalle.errors import UserError
from mesh_dalle.runtime.processes import ALONE


@pytest.fixture
def gpu(monkeypatch):
    card = SimpleNamespace(device_kind="Tesla P100", compute_capability="6.0", process_index=0)
    monkeypatch.setattr(devices, "present", lambda platform: ([card], ""))
    return card


@pytest.mark.parametrize(("capability", "kept"), [("7.5", False), ("8.0", True), ("10.0", True)])
def test_a_stored_model_keeps_bfloat16_on_gpus_that_have_it(gpu, capability, kept):
    gpu.compute_capability = capability
    assert XlaEngine([0]).job_for_stored(harness.dalle_config(bf_16=True)).config.bf_16 == kept


def test_an_old_gpu_is_told_which_cudnn_it_needs(gpu, monkeypatch):
    installed = SimpleNamespace(version="9.17.0.29")
    monkeypatch.setattr(devices.metadata, "distributions", lambda name: [installed])
    with pytest.raises(UserError, match=r"Tesla P100. Run:\n.* pip install nvidia-cudnn-cu12==9.10.2.21"):
        XlaEngine([0])
    installed.version = "9.10.2.21"
    assert XlaEngine([0]).device_count == 1


def test_several_gpu_hosts_keep_no_cache_of_their_own(gpu, monkeypatch):
    turned_on = []
    monkeypatch.setattr(cache, "turn_on", lambda: turned_on.append(True))
    XlaEngine([0], processes=SimpleNamespace(count=2))
    assert not turned_on
    XlaEngine([0], processes=ALONE)
    assert turned_on


def test_jax_opens_its_libraries_before_tensorflow_looks_for_gpus(gpu, monkeypatch):
    order = []
    monkeypatch.setattr(devices, "present", lambda platform: order.append("JAX") or ([gpu], ""))
    monkeypatch.setattr("mesh_dalle.runtime.compat.probe_devices", lambda: order.append("TensorFlow"))
    choice.open_engine("xla", [0])
    assert order[:2] == ["JAX", "TensorFlow"]


def test_a_cached_program_that_was_cut_short_is_replaced(tmp_path, monkeypatch, recwarn):
    def compile_anew():
        def mesh_step(x):
            return x + 1

        with cache.mended():
            jax.jit(mesh_step).lower(1.0).compile()
        return list(tmp_path.glob("jit_mesh_step-*-cache"))

    monkeypatch.setattr(storage, "cache_folder", lambda name: str(tmp_path))
    before = jax.config.jax_compilation_cache_dir
    try:
        library.set_cache_dir(str(tmp_path))
        library.reset_cache()
        for attempt in range(3):  # from one line, which is part of a program's key
            files = compile_anew()
            assert attempt == 1 or files[0].stat().st_size > 20
            if not attempt:
                files[0].write_bytes(files[0].read_bytes()[:20])
    finally:
        library.set_cache_dir(before)
        library.reset_cache()
    assert not [each for each in recwarn if "cache entry" in str(each.message)]
