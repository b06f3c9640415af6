"""The port on which a TPU slice's hosts meet."""

import os

import pytest

from mesh_dalle.engines.xla import distributed


@pytest.mark.parametrize(("chosen", "port"), [({}, "8476"), ({"JAX_COORDINATOR_PORT": "9000"}, "9000")])
def test_a_slice_meets_on_the_port_that_its_firewall_opens_unless_another_is_chosen(monkeypatch, chosen, port):
    ports = []

    def find_nothing(**options):
        ports.append(os.environ.get("JAX_COORDINATOR_PORT"))
        raise ValueError("coordinator_address should be defined.")

    monkeypatch.setattr(os, "environ", dict(chosen))
    monkeypatch.setattr(distributed.jax.distributed, "initialize", find_nothing)
    monkeypatch.setattr(distributed.importlib.util, "find_spec", lambda name: True)
    monkeypatch.setattr(distributed.xla_bridge, "backends_are_initialized", lambda: False)
    distributed.join_tpu_slice()
    assert ports == [port]


def test_a_process_that_has_used_jax_does_not_try_to_join_a_slice(monkeypatch):
    distributed.jax.devices()
    monkeypatch.setattr(distributed.importlib.util, "find_spec", lambda name: True)
    monkeypatch.setattr(distributed.jax.distributed, "initialize", lambda **_: pytest.fail("JAX would refuse"))
    assert distributed.join_tpu_slice().count == 1
