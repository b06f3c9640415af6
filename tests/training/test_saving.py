"""Saves that are written while training goes on."""

import threading

import harness
import pytest
import shapes

from mesh_dalle.runs import bundle_writer, checkpoints
from mesh_dalle.runtime import host_memory
from mesh_dalle.training.loop import TrainingLoop

STEPS = {"train_steps": 9, "steps_per_checkpoint": 4, "steps_per_eval": 4, "iterations": 1, "lr_decay_end": 9}


@pytest.fixture
def command(project, tmp_path, request):
    flags = ["--engine", "xla"] if request.param == "xla" else request.getfixturevalue("fake_engine") and []
    return lambda name, **keys: [*project.command("vae", tmp_path / name, **STEPS | keys), *flags]


@pytest.fixture
def first_save(monkeypatch):
    """It is held back until step 7 has been trained. Then it raises the list's first item, if there is one."""
    trained, errors, write, record = threading.Event(), [], bundle_writer.write, TrainingLoop.record

    def slow_write(prefix, step, *others):
        if step == 4:
            assert trained.wait(120), "Training waited for its save."
            if errors:
                raise errors.pop()
        write(prefix, step, *others)

    monkeypatch.setattr(bundle_writer, "write", slow_write)
    monkeypatch.setattr(
        TrainingLoop, "record", lambda x, step, sums: record(x, step, sums) or step < 7 or trained.set()
    )
    return errors


needs_jax = pytest.mark.skipif("sys.version_info < (3, 12)")
ENGINES = pytest.mark.parametrize(
    "command", ["fake", pytest.param("xla", marks=[pytest.mark.slow, needs_jax])], indirect=True
)


@ENGINES
def test_training_and_evaluations_go_on_during_a_save_which_holds_its_own_step(command, tmp_path, request):
    shapes.run(*command("short", train_steps=4, temp_anneal_steps=9, eval_steps=1))
    request.getfixturevalue("first_save")
    shapes.run(*command("run", eval_steps=1))
    assert checkpoints.steps_in(str(tmp_path / "run")) == [4, 8, 9]
    for step in (8, 9):
        (tmp_path / "run" / f"model.ckpt-{step}.index").unlink()
    harness.assert_same_variables(shapes.variables(tmp_path / "run"), shapes.variables(tmp_path / "short"))


@ENGINES
def test_a_save_that_fails_in_the_background_ends_the_run_and_says_what_is_kept(command, tmp_path, first_save):
    first_save.append(OSError("The disk is full."))
    result = shapes.attempt(*command("run"))
    assert result.status == 1 and "Could not save step 4" in result.err and "Nothing was saved" in result.err
    assert not checkpoints.steps_in(str(tmp_path / "run"))


@pytest.mark.slow
@needs_jax
@pytest.mark.parametrize("command", ["xla"], indirect=True)
def test_a_host_without_room_for_a_copy_saves_while_the_devices_wait(command, monkeypatch):
    threads, write = set(), bundle_writer.write
    monkeypatch.setattr("mesh_dalle.engines.xla.variables._OF_FREE_MEMORY", 1e-9)
    monkeypatch.setattr(bundle_writer, "write", lambda *x: threads.add(threading.current_thread()) or write(*x))
    shapes.run(*command("run"))
    assert threads == {threading.current_thread()}


@pytest.mark.parametrize(
    ("groups", "file"),
    [("0::/job/step", "job/memory.max"), ("5:cpu:/a\n4:memory:/docker/a", "memory/memory.limit_in_bytes")],
)
def test_a_containers_limit_counts_against_the_free_memory(groups, file, tmp_path, monkeypatch):
    for name, text in {"own": groups, "job/step/memory.max": "max", file: "1000"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(host_memory, "_OWN_GROUPS", tmp_path / "own")
    assert host_memory.free_bytes() > 1000
    monkeypatch.setattr(host_memory, "_ROOT", tmp_path)
    assert host_memory.free_bytes() < 1000
