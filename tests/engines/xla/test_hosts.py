"""Two real processes of two CPU devices each, against one process of one."""

import json
import shutil
import signal
import socket
from contextlib import ExitStack

import forks
import harness
import numpy as np
import pytest
import shapes
from shapes import refusal, run

from mesh_dalle.engines.xla import distributed
from mesh_dalle.runs import checkpoints

# One host, which signals itself at a step.
HOST = """
import os, sys
from mesh_dalle.cli.main import main
from mesh_dalle.engines.xla import distributed
from mesh_dalle.training.loop import TrainingLoop

number, step, needs_pause = int(sys.argv[1]), int(sys.argv[2]), TrainingLoop.needs_pause
distributed.SILENT_SECONDS = int(sys.argv[3])

def signalling(self, current):
    if current == step:
        self._saves.finish()
        os.kill(os.getpid(), number)
    return needs_pause(self, current)

TrainingLoop.needs_pause = signalling
sys.exit(main(sys.argv[4:]))
"""
XLA = ("--engine", "xla")
STEPS = {"train_steps": 12, "steps_per_checkpoint": 3, "lr": 0.001, "lr_decay_end": 16, "ema_decay": 0.5}
MEASURED = {"eval_steps": 2, "predict_steps": 1, "steps_per_eval": 12}  # whose last batch has no row for host 1
SPLIT = "mesh_shape=model:2,data:2"  # so that the hosts hold different slices of the weights


def on_two_hosts(*words, signalled=(None, 0, 0), only_on_the_second=()):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        meeting = ["--coordinator", f"127.0.0.1:{probe.getsockname()[1]}", "--processes", 2, "--process-id"]
    silent_seconds = 8 if signalled[1] == signal.SIGKILL else 60  # the other host waits this out
    with ExitStack() as stack:
        hosts = []
        for host in (0, 1):
            trouble = signalled[1:] if host == signalled[0] else (0, 0)
            own = [*words, *meeting, host, *(only_on_the_second if host else ())]
            hosts.append(stack.enter_context(forks.Process(HOST, *trouble, silent_seconds, *own, hash_seed=1 + host)))
        return [host.result() for host in hosts]


def together(*words):
    results = on_two_hosts(*words)
    assert [result.status for result in results] == [0, 0], [result.err for result in results]
    return results


def assert_alike(folder, expected):
    harness.assert_same_variables(shapes.variables(folder), shapes.variables(expected), 1e-4)
    for log in ("metrics.jsonl", "evaluations.jsonl"):
        for key in ("step", "loss", *["examples"] * log.startswith("eval")):
            assert shapes.logged(folder, key, log) == pytest.approx(shapes.logged(expected, key, log), abs=1e-4)


def transformer(project, folder, cache):
    return project.command("dalle", folder, token_cache=cache, **STEPS, **MEASURED, **harness.NOISY)


@pytest.fixture(scope="module")
def trained(project, tmp_path_factory):
    folder = tmp_path_factory.mktemp("hosts")
    run(*transformer(project, folder / "one", folder / "tokens-one"), *XLA)
    first, second = together(*transformer(project, folder / "two", folder / "tokens-two"), "--set", SPLIT)
    assert "step 12/12" in first.err and "step 12/12" not in second.err
    return folder


@pytest.mark.slow
def test_a_transformer_learns_as_on_one_device_from_the_same_tokens(trained):
    assert_alike(trained / "two", trained / "one")
    assert shapes.files(trained / "tokens-two") == shapes.files(trained / "tokens-one")
    assert len(list((trained / "two").glob("events.*"))) == 1
    assert len(list((trained / "two").glob("model.ckpt-12.data-*"))) == 6  # each host's weights, averages and state


@pytest.mark.slow
def test_one_process_resumes_their_checkpoint(project, trained, tmp_path, engine):
    for name in ("one", "two"):
        folder = shutil.copytree(trained / name, tmp_path / name)
        run(*transformer(project, folder, trained / "tokens-one"), "--set", "train_steps=14", "--engine", engine)
    assert_alike(tmp_path / "two", tmp_path / "one")


@pytest.mark.slow
def test_they_resume_one_processs_vae_and_it_learns_as_on_one_device(project, tmp_path):
    def command(name):
        dataset = {"train_path": project.dataset, "random_crop": 0.8, "random_flip": True}
        return project.command("vae", tmp_path / name, dataset=dataset, temp_anneal_steps=12, **STEPS, **MEASURED)

    run(*command("one"))
    run(*command("two"), "--set", "train_steps=4", "--set", "eval_steps=0", "--set", "predict_steps=0")
    assert "from step 4" in together(*command("two"), "--set", "mesh_shape=data:4")[0].err
    assert_alike(tmp_path / "two", tmp_path / "one")


@pytest.mark.slow
def test_killing_or_stopping_either_host_ends_both_and_the_run_ends_bit_identical(project, trained, tmp_path):
    command = [*transformer(project, tmp_path / "run", trained / "tokens-two"), "--set", SPLIT]
    for host, step in [(1, 5), (0, 7)]:
        results = on_two_hosts(*command, signalled=(host, int(signal.SIGKILL), step))
        assert results[host].status == -signal.SIGKILL and results[1 - host].status in (1, -signal.SIGABRT)
    stopped = on_two_hosts(*command, signalled=(1, int(signal.SIGTERM), 8))
    assert [result.status for result in stopped] == [75, 75] and "from step 6" in stopped[0].err
    saved = checkpoints.steps_in(str(tmp_path / "run"))[-1]
    assert 8 <= saved < 12 and all(f"step {saved} saved" in result.err for result in stopped)
    together(*command)
    harness.assert_same_variables(shapes.variables(tmp_path / "run"), shapes.variables(trained / "two"))
    assert shapes.logged(tmp_path / "run", "loss")[-1] == shapes.logged(trained / "two", "loss")[-1]


@pytest.mark.slow
def test_a_damaged_shard_of_tokens_stops_both_and_the_next_start_encodes_it(project, trained, tmp_path):
    cache = shutil.copytree(trained / "tokens-two", tmp_path / "cache")
    (shard,) = cache.glob("tokens-train-*/train-00001.tfrecords")
    sound, command = shard.read_bytes(), transformer(project, tmp_path / "run", cache)
    shard.write_bytes(sound[:-1] + bytes([sound[-1] ^ 1]))
    assert all(result.status == 1 and f"{shard} is damaged" in result.err for result in on_two_hosts(*command))
    run("encode", *command[1:], *XLA)
    assert shard.read_bytes() == sound


@pytest.mark.parametrize(
    ("libtpu", "hosts", "asks"),
    [(False, None, False), (True, "localhost", False), (True, "a,b", True), (True, None, True)],
)
def test_jax_looks_for_a_slices_hosts_only_where_there_may_be_some(monkeypatch, libtpu, hosts, asks):
    asked = []

    def find_nothing(**options):
        asked.append(options)
        raise ValueError("coordinator_address should be defined.")

    monkeypatch.setattr(distributed.jax.distributed, "initialize", find_nothing)
    monkeypatch.setattr(distributed.xla_bridge, "backends_are_initialized", lambda: False)
    monkeypatch.setattr(distributed.importlib.util, "find_spec", lambda name: libtpu)
    monkeypatch.setenv("TPU_WORKER_HOSTNAMES", hosts or "")
    assert distributed.join_tpu_slice().count == 1 and bool(asked) == asks


@pytest.mark.slow
def test_a_divergence_ends_both(project, tmp_path):
    results = on_two_hosts(*project.command("vae", tmp_path / "run", lr=1e38, weight_decay=100))
    assert all(result.status == 1 and "diverged" in result.err for result in results)


@pytest.mark.slow
def test_hosts_that_were_given_different_commands_are_refused(project, tmp_path):
    results = on_two_hosts(*project.command("vae", tmp_path / "run"), only_on_the_second=("--set", "seed=3"))
    assert all(result.status == 2 and "seed is 0 on host 0, but 3 on host 1" in result.err for result in results)
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_they_sample_and_evaluate_as_one_does(trained, tmp_path):
    sample = ["sample", trained / "two", "--prompt", "red square", "-n", 4, "--temperature", 0, "--out"]
    run(*sample, tmp_path / "one")
    together(*sample, tmp_path / "two", "--set", SPLIT)
    np.testing.assert_array_equal(shapes.pictures(tmp_path / "two"), shapes.pictures(tmp_path / "one"))
    evaluate = ["evaluate", trained / "two", "--json", "--sheet", tmp_path / "sheet.png"]
    first, second = together(*evaluate, "--set", "mesh_shape=data:2,model:2")
    assert json.loads(first.out) == pytest.approx(json.loads(run(*evaluate).out), abs=1e-4) and not second.out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--coordinator 127.0.0.1:1", "Give all three"),
        ("--coordinator localhost --processes 2 --process-id 0", "a free port"),
        ("--coordinator 127.0.0.1:1 --processes 2 --process-id 2", "counts from 0"),
        ("--coordinator 127.0.0.1:1 --processes 2 --process-id 0 --engine estimator", "needs the xla engine"),
    ],
)
def test_mistaken_flags_are_named(project, tmp_path, flags, message):
    assert message in refusal(*project.command("vae", tmp_path / "run"), *flags.split())


@pytest.mark.slow
def test_an_error_in_an_evaluation_does_not_cost_the_save_that_is_under_way(project, tmp_path, monkeypatch):
    trouble = """
import threading
from mesh_dalle.runs import bundle_writer
has_failed, write = threading.Event(), bundle_writer.write

def fail(*_):
    threading.Timer(3, has_failed.set).start()
    raise MemoryError

TrainingLoop._evaluate, bundle_writer.write = fail, lambda *given: has_failed.wait() and write(*given)
"""
    monkeypatch.setitem(globals(), "HOST", HOST.replace("\nsys.exit", f"{trouble}sys.exit"))
    results = on_two_hosts(*project.command("vae", tmp_path / "run", steps_per_eval=2, eval_steps=1))
    assert [result.status for result in results] == [1, 1] and checkpoints.steps_in(str(tmp_path / "run")) == [2]


@pytest.mark.slow
def test_doctor_tries_two_hosts_together(tmp_path):
    assert all(result.status == 2 and "--scratch" in result.err for result in on_two_hosts("doctor"))
    first, second = together("doctor", "--scratch", tmp_path)
    assert first.out.count("\nok ") == 7 and "on 2 hosts" in first.out and not second.out
    assert not list(tmp_path.iterdir())
