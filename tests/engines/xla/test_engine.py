"""What makes the XLA engine cheap to run: few compilations, few waits, and little on the host."""

import weakref
from importlib import metadata

import forks
import jax
import numpy as np
import pytest
import shapes
from shapes import attempt, refusal, run

import mesh_dalle
from mesh_dalle.engines.choice import open_engine
from mesh_dalle.engines.xla import hlo, variables
from mesh_dalle.engines.xla.program import Program
from mesh_dalle.runs import bundle_reader, bundle_writer, checkpoints
from mesh_dalle.runtime.compat import tf
from mesh_dalle.training.loop import TrainingLoop

XLA = ("--engine", "xla")


def watch(monkeypatch, owner, name, calls):
    real = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: calls.append((name, *arguments)) or real(*arguments))


def test_evaluations_and_sheets_compile_once_and_use_the_state_on_the_devices(project, tmp_path, monkeypatch):
    translations, reads, compilations = [], [], []
    watch(monkeypatch, hlo, "translate", translations)
    watch(monkeypatch, checkpoints.Checkpoint, "read_regions", reads)

    def listen(event, seconds, **details):
        if event.endswith("backend_compile_duration") and "mesh_step" in details["fun_name"]:
            compilations.append(event)

    keys = {"train_steps": 6, "steps_per_eval": 2, "eval_steps": 2, "predict_steps": 1, "ema_decay": 0.5}
    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        run(*project.command("dalle", tmp_path / "run", **keys), *XLA)
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert shapes.logged(tmp_path / "run", name="evaluations.jsonl") == [2, 4, 6]
    assert len(translations) == len(compilations) == 4  # training, evaluation, the sampler and the VAE's decoder
    assert reads and str(tmp_path / "run") not in [checkpoint.folder for _, checkpoint, _ in reads]


@pytest.mark.slow
def test_a_run_with_split_weights_evaluates_draws_and_resumes_without_them(project, tmp_path, engine):
    keys = {"mesh_shape": "data:2", "eval_steps": 1, "predict_steps": 1, "steps_per_eval": 2, "lr_decay_end": 4}
    whole, split = ([*project.command("dalle", tmp_path / x, **keys), "--engine", engine] for x in ("whole", "split"))
    run(*whole)
    run(*split, "--set", "split_weights=true", "--set", "train_steps=2")
    assert mesh_dalle.load(tmp_path / "split", engine=engine).generate("red").shape == (1, 16, 16, 3)
    run(*split)
    found, expected = (shapes.logged(tmp_path / x, "loss", "evaluations.jsonl") for x in ("split", "whole"))
    assert found == pytest.approx(expected, abs=1e-4) and len(found) == 2


@pytest.mark.slow
def test_a_restart_takes_its_programs_from_the_compilation_cache(project, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    command = project.command("dalle", tmp_path / "run", mesh_shape="model:2", steps_per_checkpoint=2, eval_steps=1)

    def said(hash_seed):
        result = forks.attempt(forks.COMMAND, *command, *XLA, "--verbose", hash_seed=hash_seed)
        assert result.status == 0, result.err
        return result.err

    hit = "cache hit for 'jit_mesh_step'"
    assert hit not in said(1) and list((tmp_path / "mesh-dalle" / "xla").iterdir())
    (tmp_path / "run" / "model.ckpt-4.index").unlink()
    again = said(2)
    assert "from step 2" in again and again.count(hit) == 2 and "MISS for 'jit_mesh_step'" not in again


def test_the_host_queues_steps_ahead_and_waits_for_them_all_only_to_save(project, tmp_path, monkeypatch):
    events = []
    watch(monkeypatch, Program, "__call__", events)
    watch(monkeypatch, TrainingLoop, "record", events)
    watch(monkeypatch, TrainingLoop, "pause", events)
    run(*project.command("vae", tmp_path / "run", train_steps=10, steps_per_checkpoint=5, iterations=1), *XLA)
    assert "".join({"__call__": ">", "record": "r", "pause": "S"}[name] for name, *_ in events) == ">>>r>r>rrrS" * 2


def test_a_model_passes_through_the_host_a_few_tensors_at_a_time(project, tmp_path, monkeypatch):
    largest, alive, held = 128 * 512 * 4, weakref.WeakValueDictionary(), []

    def count_results(owner, name):
        real = getattr(owner, name)

        def counted(*arguments):
            array = np.asarray(real(*arguments))
            alive[id(array)] = array
            held.append(sum(x.nbytes for x in alive.values()))
            return array

        monkeypatch.setattr(owner, name, counted)

    count_results(hlo.Variable, "first_value")
    count_results(variables, "_joined")
    count_results(bundle_reader, "_tensor")
    put = jax.device_put  # as to an accelerator: a CPU device would share the array's memory
    monkeypatch.setattr(jax, "device_put", lambda x, *a, **k: put(x.copy() if type(x) is np.ndarray else x, *a, **k))
    monkeypatch.setattr(bundle_writer, "_SMALLEST_PART_BYTES", 1)
    train = [*project.command("dalle", tmp_path / "run", n_embd=128, n_layers=3, train_steps=1), *XLA]
    for words in (train, [*train, "--set", "train_steps=2"], ["export", tmp_path / "run", "--out", tmp_path / "out"]):
        held.clear()
        run(*words)
        assert largest <= max(held) < 4 * largest
    assert sum(x.nbytes for x in shapes.variables(tmp_path / "out").values()) > 9 * largest


def test_tensorflow_is_kept_off_the_accelerators(monkeypatch):
    cpu, gpu = (tf.config.PhysicalDevice(f"/physical_device:{kind}:0", kind) for kind in ("CPU", "GPU"))
    visible = []
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda kind=None: [cpu] if kind == "CPU" else [cpu, gpu])
    monkeypatch.setattr(tf.config, "set_visible_devices", visible.append)
    open_engine("xla")
    assert visible == [[cpu]]


def test_a_missing_tpu_is_answered_with_the_install_line(project):
    assert f"pip install 'jax[tpu]=={metadata.version('jax')}'" in refusal("evaluate", project.vae, "--tpu", "local")


@pytest.mark.slow_unless("gpus")
@pytest.mark.parametrize(
    ("kind", "flags", "count"), [("dalle", ["--tpu", "local"], 4), ("vae", ["--gpu_ids", 3, 1], 2)], ids=["tpu", "gpus"]
)
def test_a_mesh_is_chosen_for_the_accelerators_that_jax_finds(project, tmp_path, monkeypatch, kind, flags, count):
    cpus = jax.devices()
    monkeypatch.setattr("mesh_dalle.engines.choice._GRANTED_GPUS", None)
    monkeypatch.setattr(jax, "devices", lambda platform: cpus[:count])
    monkeypatch.setattr(jax, "process_count", lambda platform=None: 1)
    keys = {"eval_steps": 1, "predict_steps": 1} | ({"token_cache": tmp_path} if kind == "dalle" else {})
    said = run(*project.command(kind, tmp_path / "run", **keys), *flags).err
    assert f"on {count} x cpu, through XLA; mesh data:{count}" in said
    assert shapes.logged(tmp_path / "run", name="evaluations.jsonl") == [4]
    assert "but there are" in refusal(*project.command("vae", tmp_path / "vae", mesh_shape="data:8"), *flags)


def test_a_job_is_held_to_the_memory_that_its_devices_report(project, tmp_path, monkeypatch):
    cpus = jax.devices()
    monkeypatch.setattr(jax, "devices", lambda platform: cpus)
    monkeypatch.setattr(jax, "process_count", lambda platform=None: 1)
    monkeypatch.setattr(type(cpus[0]), "memory_stats", lambda _: {"bytes_limit": 2**30})
    message = refusal(*project.command("dalle", tmp_path / "run", n_embd=4096), "--tpu", "local")
    assert "each device has 1.0" in message and "mesh_shape=data:2,model:2" in message


def test_a_tpu_whose_other_hosts_have_not_joined_is_refused(project, monkeypatch):
    cpus = jax.devices()
    monkeypatch.setattr(jax, "devices", lambda platform: cpus)
    monkeypatch.setattr(jax, "process_count", lambda platform: 4)
    assert "has 4 hosts, but 1 joined" in refusal("evaluate", project.vae, "--tpu", "local")


def test_a_larger_cpu_mesh_than_jax_has_started_with_names_the_setting(project):
    jax.devices()
    with pytest.raises(mesh_dalle.UserError, match="JAX_NUM_CPU_DEVICES=8"):
        mesh_dalle.load(project.vae, engine="xla", mesh_shape="data:8")


def test_running_out_of_device_memory_is_explained(project, tmp_path, monkeypatch):
    def exhausted(*_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 9 bytes.")

    monkeypatch.setattr(Program, "__call__", exhausted)
    result = attempt(*project.command("vae", tmp_path / "run"), *XLA)
    assert result.status == 1 and "Out of memory" in result.err and "recompute_grad" in result.err
