import re

import pytest
import shapes

from mesh_dalle.engines.xla import variables
from mesh_dalle.training import doctor

pytestmark = pytest.mark.slow


def test_bfloat16_passes_with_room_to_spare_and_the_steps_learn_far_more(monkeypatch):
    monkeypatch.setattr("mesh_dalle.engines.xla.engine.BFLOAT16_GPUS", 0)
    report = shapes.run("doctor", "--engine", "xla").out
    assert "jax 0." in report and "bfloat16: " in report and report.count("\nok ") == 7
    assert 0 < max(map(float, re.findall(r"([\d.]+)% from", report))) < 100 * doctor.TOLERANCE / 2
    losses = [float(x) for line in re.findall("losses (.*);", report) for x in line.split(",")]
    assert all(own[-1] < (1 - 5 * doctor.TOLERANCE) * own[0] for own in (losses[:6], losses[6:]))


def test_devices_that_lose_their_state_stop_a_job_before_its_first_step(project, tmp_path, monkeypatch):
    def restore(self, wanted, checkpoint):
        self.put(wanted, (each.first_value() for each in wanted))

    monkeypatch.setattr(variables.DeviceVariables, "restore", restore)
    monkeypatch.setattr(doctor, "_CHECKED", doctor._CHECKED | {"n_layers": 1, "image_grid": 4, "attention": "dense"})
    command = [*project.command("vae", tmp_path / "run"), "--engine", "xla"]
    result = shapes.attempt(*command, "--doctor")
    assert result.status == 1 and "The VAE saves and resumes, " in result.err and "ok    The VAE trains" in result.err
    assert not [*(tmp_path / "run").glob("model.ckpt*"), *(tmp_path / "run").glob("doctor*")]
    monkeypatch.undo()
    shapes.run(*command)
    monkeypatch.setattr(doctor, "check", lambda *_: pytest.fail("A resumed run is not checked again."))
    shapes.run(*command, "--doctor", "--set", "train_steps=5")
