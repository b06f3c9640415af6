"""Real training processes, stopped in every way that a machine stops them."""

import errno
import json
import os
import random
import signal
import threading

import forks
import harness
import pretrained
import pytest
import shapes
from shapes import attempt, refusal, run

from mesh_dalle.engines.estimator import hooks
from mesh_dalle.engines.estimator.totals import Totals
from mesh_dalle.runs import checkpoints
from mesh_dalle.runtime import stack
from mesh_dalle.runtime.compat import tf
from mesh_dalle.steps import optimizer
from mesh_dalle.training import signals

# The trainer, which signals itself at a given step or when a save has written its data but not yet its index.
TRAINER = """
import os, sys
from mesh_dalle.cli.main import main
from mesh_dalle.runs import checkpoints
from mesh_dalle.training.loop import TrainingLoop

number, moment, step = int(sys.argv[1]), sys.argv[2], int(sys.argv[3])
needs_pause, keep_only = TrainingLoop.needs_pause, checkpoints.keep_only

def signalling_step(self, current):
    if moment == "step" and current == step:
        if number == 9:  # so that the test knows which checkpoint is the last
            self._saves.finish()
        os.kill(os.getpid(), number)
    return needs_pause(self, current)

def signalling_save(folder, steps):
    if moment == "save" and step in steps:
        prefix = checkpoints.Checkpoint(folder, step).prefix
        os.makedirs(f"{prefix}_temp")
        os.rename(f"{prefix}.index", f"{prefix}_temp/part-00000-of-00001.index")
        os.kill(os.getpid(), number)
    keep_only(folder, steps)

TrainingLoop.needs_pause, checkpoints.keep_only = signalling_step, signalling_save
sys.exit(main(sys.argv[4:]))
"""
SCHEDULE = {"train_steps": 40, "steps_per_checkpoint": 6, "max_checkpoints": 2, "ema_decay": 0.9, "warmup_steps": 8}


def signalled(number, moment, step, command, hash_seed=1):
    return forks.attempt(TRAINER, int(number), moment, step, *command, hash_seed=hash_seed)


def noisy(project, kind, folder, engine="estimator", **keys):
    crops = {"dataset": {"train_path": project.dataset, "random_crop": 0.8, "random_flip": True}}
    return [
        *project.command(kind, folder, **SCHEDULE, **(crops if kind == "vae" else harness.NOISY), **keys),
        "--engine",
        engine,
    ]


def keys_of(model, project, folder):
    if model == "text encoder":
        return {"text_encoder": pretrained.write_t5(folder / "t5", project.dataset), "caption_noise": 0.5}
    if model == "muon":
        return {"optimizer": "muon", "lr_decay": "cooldown", "lr_decay_end": 45}
    if model == "default":
        return {}
    sharp = harness.SHARP | {"perceptual_model": pretrained.write_resnet(folder / "resnet")}
    return sharp | {"quantizer": "fsq", "usage_weight": 0} if model == "sharp fsq" else sharp


# The pass on TensorFlow 2.15 kills the default transformer on Estimator.
KILLED = [("vae", "default", "estimator"), ("dalle", "default", "xla" if stack.IS_CURRENT else "estimator")]
if stack.IS_CURRENT:
    KILLED += [("vae", "sharp", "estimator"), ("vae", "sharp fsq", "xla")]
    KILLED += [("vae", "muon", "xla"), ("dalle", "muon", "estimator")]
    KILLED += [("dalle", "text encoder", "estimator"), ("dalle", "text encoder", "xla")]


@pytest.mark.slow
@pytest.mark.usefixtures("every_core")
@pytest.mark.parametrize(("kind", "model", "engine"), KILLED)
def test_a_run_that_is_killed_again_and_again_ends_bit_identical(project, tmp_path, kind, model, engine):
    keys, polite = keys_of(model, project, tmp_path), signal.SIGINT if kind == "vae" else signal.SIGTERM
    unbroken = signalled(0, "never", 0, noisy(project, kind, tmp_path / "unbroken", engine, **keys), hash_seed=2)
    assert unbroken.status == 0, unbroken.err
    folder, rng = tmp_path / "killed", random.Random(kind)
    command = noisy(project, kind, folder, engine, **keys)

    assert signalled(signal.SIGKILL, "step", rng.randrange(7, 12), command).status == -signal.SIGKILL
    with (folder / "metrics.jsonl").open("a") as file:
        file.write('{"step": 1')  # as a kill in the middle of a write leaves it
    during_save = signalled(signal.SIGKILL, "save", 18, command)
    assert during_save.status == -signal.SIGKILL and "from step 6" in during_save.err
    assert list(folder.glob("model.ckpt-18.data*")) and checkpoints.steps_in(str(folder)) == [6, 12]

    step = rng.randrange(25, 29)
    asked = signalled(polite, "step", step, command)
    assert asked.status == 75 and "from step 12" in asked.err and "Traceback" not in asked.err
    last = signalled(0, "never", 0, command)
    assert last.status == 0 and f"from step {step}" in last.err

    harness.assert_same_variables(shapes.variables(folder), shapes.variables(tmp_path / "unbroken"))
    assert shapes.logged(folder) == list(range(2, 41, 2))
    assert {path.name.split(".")[1] for path in folder.glob("model.*")} == {"ckpt-36", "ckpt-40"}


def test_a_request_to_stop_is_answered_while_tensorflow_is_still_in_the_step(monkeypatch):
    answered = threading.Event()
    monkeypatch.setattr(signals, "say", lambda message: answered.set())

    def step():
        os.kill(os.getpid(), signal.SIGTERM)
        return answered.wait(30) and not request.made  # Python's own handler is still held up

    with signals.stop_requests() as request:
        request.unsaved_work = True
        assert harness.evaluate_tf(lambda: tf.py_func(step, [], tf.bool))
        assert request.made


@pytest.mark.usefixtures("fake_engine")
@pytest.mark.parametrize("damage", ["flipped bit", "cut short", "no data file", "empty index"])
def test_a_damaged_newest_checkpoint_gives_way_to_the_one_before(project, tmp_path, damage):
    command = project.command("vae", tmp_path / "run", steps_per_checkpoint=2)
    run(*command)
    expected = shapes.variables(tmp_path / "run")
    data = max((tmp_path / "run").glob("model.ckpt-4.data*"), key=lambda file: file.stat().st_size)
    content = data.read_bytes()
    if damage == "no data file":
        data.unlink()
    elif damage == "empty index":
        (tmp_path / "run" / "model.ckpt-4.index").write_bytes(b"")
    else:
        data.write_bytes(
            content[:999] + (bytes([content[999] ^ 1]) + content[1000:] if damage == "flipped bit" else b"")
        )

    left = {file.name: file.read_bytes() for file in (tmp_path / "run").glob("model.ckpt-4.*")}
    said = run(*command).err
    assert "step 4 in" in said and "damaged" in said and "from step 2" in said
    assert shapes.files(tmp_path / "run" / "damaged-1") == left
    harness.assert_same_variables(shapes.variables(tmp_path / "run"), expected)
    assert shapes.logged(tmp_path / "run") == [2, 4]


@pytest.mark.usefixtures("fake_engine")
def test_a_run_with_only_damaged_checkpoints_is_not_started_again_in_silence(project, tmp_path):
    command = project.command("vae", tmp_path / "run")
    run(*command)
    (tmp_path / "run" / "model.ckpt-4.index").write_bytes(b"")
    before = shapes.files(tmp_path / "run")
    assert "no whole checkpoint" in refusal(*command) and shapes.files(tmp_path / "run") == before


def test_a_full_disk_is_reported_and_costs_no_checkpoint(project, tmp_path, monkeypatch, engine):
    command = [*project.command("vae", tmp_path / "run", steps_per_checkpoint=2, max_checkpoints=1), "--engine", engine]
    owner, name = (tf.train.Saver, "save") if engine == "estimator" else (tf.raw_ops, "SaveV2")
    save = getattr(owner, name)

    def save_to_a_full_disk(*arguments, **options):
        (prefix,) = (argument for argument in (*arguments, *options.values()) if isinstance(argument, str))
        if "model.ckpt-4" in prefix:
            (tmp_path / "run" / "model.ckpt-4_temp").mkdir()
            raise tf.errors.ResourceExhaustedError(None, None, f"{prefix}; {errno.errorcode[errno.ENOSPC]}")
        return save(*arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(owner, name, save_to_a_full_disk)
        result = attempt(*command)
    assert result.status == 1 and "Could not save step 4" in result.err and "Free some space" in result.err
    assert "from step 2" in run(*command).err
    assert shapes.logged(tmp_path / "run") == [2, 4] and not list((tmp_path / "run").glob("*_temp"))


def test_divergence_stops_the_run_and_replaces_no_checkpoint(project, tmp_path, engine):
    kind = "dalle" if engine == "estimator" else "vae"  # the check is the engine's, and knows nothing of the model
    keys = {"steps_per_checkpoint": 1, "max_checkpoints": 1, "lr_decay": "none"}
    run(*project.command(kind, tmp_path / "run", train_steps=2, **keys), "--engine", engine)
    good = shapes.variables(tmp_path / "run")
    command = project.command(kind, tmp_path / "run", train_steps=40, lr=1e38, weight_decay=100, **keys)
    result = attempt(*command, "--engine", engine)
    assert result.status == 1 and "diverged" in result.err and "step 2 is sound" in result.err
    harness.assert_same_variables(shapes.variables(tmp_path / "run"), good)


def test_a_gradient_that_is_not_finite_stops_the_run_though_the_loss_is(project, tmp_path, monkeypatch, engine):
    apply = optimizer.apply_gradients
    monkeypatch.setattr(optimizer, "apply_gradients", lambda c, g, *a, **k: apply(c, [g[0] * 1e30, *g[1:]], *a, **k))
    result = attempt(*project.command("vae", tmp_path / "run", steps_per_checkpoint=1), "--engine", engine)
    assert result.status == 1 and "diverged after step 0" in result.err
    assert not checkpoints.steps_in(str(tmp_path / "run"))


def test_when_the_workers_restart_the_data_goes_back_with_the_weights(project, tmp_path, monkeypatch):
    run(*noisy(project, "vae", tmp_path / "unbroken"))
    after_run, lost = hooks.LoopHook.after_run, []

    def lose_the_workers_once(self, *arguments):
        if self._loop.step == 9 and not lost:
            lost.append(True)
            raise tf.errors.UnavailableError(None, None, "Socket closed")
        after_run(self, *arguments)

    monkeypatch.setattr(hooks.LoopHook, "after_run", lose_the_workers_once)
    assert "carrying on from step 6" in run(*noisy(project, "vae", tmp_path / "run")).err
    harness.assert_same_variables(shapes.variables(tmp_path / "run"), shapes.variables(tmp_path / "unbroken"))
    assert [json.loads(line)["step"] for line in (tmp_path / "run" / "metrics.jsonl").open()] == list(range(2, 41, 2))


def test_host_calls_that_never_arrive_end_the_run(project, tmp_path, monkeypatch):
    monkeypatch.setattr(hooks, "HOST_CALL_SECONDS", 0)
    add = Totals.add
    monkeypatch.setattr(Totals, "add", lambda self, vector: add(self, vector * 0))
    result = attempt(*project.command("vae", tmp_path / "run"))
    assert result.status == 1 and "did not reach the host" in result.err and "2 times" in result.err


def test_workers_that_keep_restarting_end_the_run(project, tmp_path, monkeypatch):
    after_run = hooks.LoopHook.after_run

    def lose_the_workers(self, *arguments):
        after_run(self, *arguments)
        raise tf.errors.UnavailableError(None, None, "Socket closed")

    monkeypatch.setattr(hooks.LoopHook, "after_run", lose_the_workers)
    result = attempt(*project.command("vae", tmp_path / "run", train_steps=40, steps_per_checkpoint=1))
    assert result.status == 1 and "5 times. The same command carries on from step 5" in result.err
