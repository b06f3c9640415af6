"""Training against a deadline, on a clock that only steps and pauses move."""

from types import SimpleNamespace

import fake_engine as fake
import pytest

from mesh_dalle.config.loading import load_config
from mesh_dalle.runs import checkpoints
from mesh_dalle.training import pacing, reporting

PAUSE = 5


@pytest.fixture
def paced(project, tmp_path, fake_engine, monkeypatch):
    clock = SimpleNamespace(now=0.0, step_seconds=lambda: 1.0, shown=[])
    clock.monotonic = clock.perf_counter = lambda: clock.now
    sums, keys = fake._sums, {"lr_decay": "cooldown", "warmup_steps": 2, "train_batch_size": 1, "train_steps": 9}
    file = project.command("vae", tmp_path / "run", **keys)[-1]

    def timed_sums(*arguments):
        clock.now += clock.step_seconds()
        return sums(*arguments)

    def config_for(steps):
        keys["train_steps"] = steps or keys["train_steps"]
        return load_config(str(file), [f"{key}={value}" for key, value in keys.items()])

    def show(run):
        clock.now += PAUSE
        clock.shown.append(clock.now)

    def until(deadline, guess=1.0, **how):
        return pacing.Pacer(fake_engine, config_for, deadline, guess, PAUSE, lambda *_: None, show, False).finish(**how)

    monkeypatch.setattr(fake, "_sums", timed_sums)
    for module in (pacing, reporting):
        monkeypatch.setattr(module, "time", clock)
    clock.until, clock.keys = until, keys
    return clock


@pytest.mark.parametrize(("guess", "later"), [(4, 1), (0.25, 1), (1, 2), (1, 0.5)])
def test_it_cools_down_by_the_deadline_whatever_it_guessed_and_though_the_speed_changes(paced, guess, later):
    paced.step_seconds = lambda: 1.0 if paced.now < 150 else later
    run = paced.until(400, guess)
    assert run.step == run.config.train_steps and run.config.cooldown_start in checkpoints.steps_in(run.folder)
    assert 380 <= paced.now <= 410
    assert paced.shown[0] <= 60 and len(paced.shown) >= 3


@pytest.mark.parametrize("guess", [0.25, 1.2, 4])
def test_a_long_cooldown_is_whole_and_ends_on_time(paced, guess):
    paced.keys["cooldown_fraction"] = 0.75
    run = paced.until(400, guess)
    assert run.config.cooldown_start == run.step // 4 and run.step // 4 in checkpoints.steps_in(run.folder)
    assert 380 <= paced.now <= 410


@pytest.mark.parametrize(("more", "fraction"), [(30, 0.2), (300, 0.2), (300, 0.75)])
def test_the_same_deadline_trains_nothing_and_a_later_one_trains_further(paced, more, fraction):
    paced.keys["cooldown_fraction"] = fraction
    steps, ended = paced.until(200).step, paced.now
    assert (paced.until(210).step, paced.now) == (steps, ended)
    assert paced.until(200 + more, has_more_time=True).step > steps + more / 2
    assert abs(paced.now - 200 - more) <= 15
