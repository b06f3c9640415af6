"""`run`, with a shell script for a trainer. test_preempted_training.py has the real one."""

import json
import os
import shlex
import signal
import subprocess
import sys

import pytest
from cloud.configs import DALLE, RUN, VAE, WAITS
from cloud.fake_tpu_service import NO_CAPACITY, PARENT
from packaging.requirements import Requirement

from mesh_dalle.cloud.launch import package
from mesh_dalle.cloud.launch.package import files as whole_package
from mesh_dalle.cloud.launch.supervisor import sole_supervisor
from mesh_dalle.cloud.service.names import find_tpu
from mesh_dalle.config import bundle
from mesh_dalle.config.loading import load_config, parse_config

pytestmark = pytest.mark.usefixtures("workspace")


@pytest.fixture
def detached(tpu, once_training):
    once_training(lambda: os.kill(os.getpid(), signal.SIGINT))
    return tpu(f"{RUN} --spot")


@pytest.mark.parametrize("image", ["", "--runtime tpu-vm-tf-2.15.1-se"])
def test_a_run_installs_trains_and_deletes(tpu, service, vm, monkeypatch, image):
    monkeypatch.setattr(package, "files", whole_package)
    where = "import mesh_dalle.config.bundle as b; print(b.__file__, len(list(b.CONFIGS.iterdir())), end=' configs')"
    vm.trains_by(f'echo step 1 >&2; "$PYTHON" -c "{where}"')
    if not image:
        (vm.root / "pep-668").touch()
    result = tpu(f"{RUN} {image}")
    assert result.status == 0 and service.left() == [] and "BILLING" not in result.err
    assert result.err.count("step 1\n") == 1
    shipped = len(list(bundle.CONFIGS.iterdir()))
    assert f"{vm.home}/.mesh-dalle-run/job/mesh_dalle/config/bundle.py {shipped} configs\n" in result.err
    pip, (trainer,) = vm.calls("pip")[-1], vm.calls("trainer")
    assert vm.requirements() == tpu("requirements" if image else "requirements --engine xla").out.splitlines()
    names = {Requirement(line).name: Requirement(line) for line in vm.requirements()}
    if image:
        assert not {"tensorflow", "jax"} & names.keys() and "protobuf<5" in vm.requirements()
    else:
        assert names["jax"].extras == {"tpu"} and "2.15.1" not in names["tensorflow"].specifier
        assert service.sent("POST")[0][2]["runtimeVersion"] == "tpu-ubuntu2204-base" and pip[0] == "uv"
    assert trainer["arguments"] == ["-m", "mesh_dalle", "train-vae", "--model", "config.json", "--tpu", "local"]
    assert not {"TPU_LOAD_LIBRARY", "NEXT_PLUGGABLE_DEVICE_USE_C_API"} & trainer["environment"].keys()


def test_a_long_job_first_tries_the_devices(tpu, vm):
    vm.trains_by("true")
    assert tpu(f"{RUN} --set train_steps=1000").status == 0
    assert vm.calls("trainer")[0]["arguments"][-1] == "--doctor"


def test_a_wheel_ships_what_a_checkout_does(tmp_path):
    shipped = whole_package()
    for name, content in (shipped | {"mesh_dalle/bundled/data/emoji/big.png": b""}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content)
    code = "from mesh_dalle.cloud.launch import package; print(package.__file__, *package.files(), sep='\\n')"
    origin, *names = subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()
    assert origin.startswith(str(tmp_path)) and names == list(shipped)
    assert "mesh_dalle/bundled/configs/vae_demo.json" in names


def test_a_dry_run_prints_the_commands_that_then_run(tpu, service, vm):
    printed = tpu(f"{RUN} --spot --internal-ips --dry-run").out
    assert service.requests == vm.calls("gcloud") == []
    assert tpu(f"{RUN} --spot --internal-ips").status == 0
    commands = {shlex.join(words) for words in vm.calls("gcloud")}
    shown = {line for line in printed.splitlines() if line.startswith("gcloud") and "storage cat" not in line}
    assert shown == {command for command in commands if "tail" not in command or "tail -c +1 " in command}
    assert all("--internal-ip" in command for command in commands if "--worker" in command)
    assert json.JSONDecoder().raw_decode(printed[printed.index("{") :])[0] == service.sent("POST")[0][2]


def test_awkward_text_reaches_the_trainer_as_text(tpu, vm, tmp_path):
    text = f"""a b 'c' "d" $(touch {tmp_path}/x) `touch {tmp_path}/x`; $HOME \\ é\n--tpu"""
    path = tmp_path / """my 'conf" $(touch x).json"""
    path.write_text(json.dumps(DALLE | {"vae_model": str(tmp_path / "v a'e $(touch x).json")}))
    (tmp_path / "v a'e $(touch x).json").write_text(json.dumps(VAE | {"description": text}))
    overrides = [f"description={text}", f"model_path=gs://bucket/{text}"]
    assert tpu("run one --accelerator v3-8 --keep --model", path, *(f"--set={each}" for each in overrides)).status == 0
    (trainer,) = vm.calls("trainer")
    config, vae = trainer["configs"]["config.json"], trainer["configs"]["vae.json"]
    assert (config["description"], config["model_path"], vae["description"]) == (text, f"gs://bucket/{text}", text)
    assert parse_config(config, "sent") == load_config(str(path), [*overrides, "vae_model=vae.json"])
    assert trainer["arguments"][2] == "train-dalle" and not list(tmp_path.rglob("x"))


def test_pjrt_gets_its_variables(tpu, vm):
    assert tpu("run one --model my-vae.json --accelerator v5e-8 --engine estimator").status == 0
    environment = vm.calls("trainer")[0]["environment"]
    assert environment["NEXT_PLUGGABLE_DEVICE_USE_C_API"] == "true"
    assert environment["TF_PLUGGABLE_DEVICE_LIBRARY_PATH"] == "/lib/libtpu.so"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--set model_path=runs/x", "model_path is runs/x"),
        (
            "--set dataset.train_path=data --set dataset.eval_path=more",
            "train_path is data\n  dataset.eval_path is more",
        ),
        ("--set token_cache=cache", "token_cache is cache"),
        ("--set init_from=runs/y", "init_from is runs/y"),
        ("--set vae_model=runs/vae", "vae_model is runs/vae"),
        ("--set vae_model=vae_demo", "model_path of vae_demo is"),
        ("--set vae_checkpoint_path=ckpt", "vae_checkpoint_path is ckpt"),
        ("--set tokenizer=my-vae.json", "tokenizer is my-vae.json"),
        ("--set dataset.train_path=gs://bucket/typo", "cannot find gs://bucket/typo"),
        ("--set tokenizer=gs://bucket/typo", "tokenizer: cannot find"),
        ("--set vae_model=gs://bucket/untrained", "cannot find gs://bucket/untrained"),
        ("--set model_path=gs://typo/dalle", "cannot find gs://typo"),
        ("--set model_path=gs://YOUR-BUCKET/dalle", "your own bucket"),
        ("--set mesh_shape=data:32", "takes 32 devices, but there are 8"),
        ("--set train_batch_size=12", "train_batch_size is 12"),
        ("--set image_vocab_size=9", "image_vocab_size is 9"),
        ("--runtime tpu-vm-tf-2.16.1-se", "cannot train"),
        ("--runtime v2-alpha-tpuv5-lite", "such as tpu-ubuntu2204-base"),
        ("--runtime tpu-ubuntu2204-base --engine estimator", "not for --engine estimator"),
        ("--accelerator tpu7x-8", "The Cloud TPU API has no tpu7x-8"),
        ("--accelerator h100-8", "The Cloud TPU API has no h100-8"),
        ("--set n_embd=32768 --set n_layers=4", "needs at least"),
        ("--accelerator v3-32 --runtime tpu-vm-tf-2.15.1-se", "tpu-vm-tf-2.15.1-pod-se"),
        ("--accelerator=", "give its type"),
        ("--accelerator a100", "Unknown accelerator"),
        ("--accelerator v3-24", "There is no v3-24"),
    ],
)
def test_mistakes_are_found_before_anything_is_rented(tpu, service, flags, message):
    result = tpu(f"run one --model my-dalle.json --accelerator v3-8 {flags}")
    assert result.status == 2 and message in result.err
    assert service.sent("POST") == []


def test_missing_gcloud_is_found_before_anything_is_rented(tpu, service, vm, monkeypatch):
    monkeypatch.setenv("PATH", str(vm.bucket))
    result = tpu(RUN)
    assert result.status == 2 and "gcloud is not on the PATH" in result.err and service.sent("POST") == []


def test_inputs_that_may_be_fine_do_not_stop_a_run(tpu, vm):
    result = tpu(f"{RUN} --set dataset.train_path=gs://private/data")
    assert result.status == 0 and "could not check gs://private/data" in result.err
    (vm.bucket / "vae" / "config.json").touch()
    assert tpu(f"{RUN} --set init_from=gs://bucket/deleted-since").status == 0


@pytest.mark.parametrize("queued", ["", "--queued"])
def test_a_preempted_pod_is_replaced_by_its_like(tpu, service, vm, once_training, queued):
    once_training(lambda: (service.preempt("one"), service.creation_errors.append(NO_CAPACITY)))
    result = tpu(f"run one --model my-vae.json --accelerator v3-32 --engine estimator --spot --network net {queued}")
    assert result.status == 0 and service.left() == []
    first, *others = [body | {"queueingPolicy": None} for _, _, body in service.sent("POST")]
    assert others == [first, first]
    for trainer, subnet in zip(vm.calls("trainer"), (1, 3), strict=True):
        assert trainer["arguments"][-1] == ",".join(f"grpc://10.0.{subnet}.{host}:8470" for host in (9, 8, 7, 6))
        assert trainer["environment"]["TPU_LOAD_LIBRARY"] == "0"


@pytest.mark.parametrize(("exit_status", "status"), [(1, 1), (2, 2), (137, 1)])
def test_a_failed_training_shows_why_and_is_not_restarted(tpu, service, vm, exit_status, status):
    vm.trains_by(f"echo the loss is NaN; exit {exit_status}")
    result = tpu(f"{RUN} --spot")
    assert result.status == status and result.err.endswith("The log ends:\n  the loss is NaN\n")
    assert len(vm.calls("trainer")) == 1 and service.left() == []


def test_a_trainer_that_was_told_to_stop_stays_stopped(tpu, service, vm):
    vm.trains_by("exit 75")
    assert tpu(RUN).status == 75 and len(vm.calls("trainer")) == 1 and service.left() == []


def test_a_failed_installation_shows_why(tpu, service, vm):
    (vm.root / "pip-fails").touch()
    result = tpu(RUN)
    assert result.status == 1 and "Installing failed" in result.err and "No matching distribution" in result.err
    assert vm.calls("trainer") == service.left() == []


def test_a_trainer_that_dies_ahead_of_the_preemption_notice_is_resumed(tpu, service, vm, clock):
    vm.trains_by('[ -e "$ROOT/began" ] && exit; touch "$ROOT/began"; echo Socket closed; exit 1')
    status = vm.home / ".mesh-dalle-run" / "status"
    clock.when(lambda: status.exists() and status.read_text(), lambda: clock.after(60, lambda: service.preempt("one")))
    result = tpu(f"{RUN} --spot")
    assert result.status == 0 and "exited with status 1" in result.err and len(service.sent("POST")) == 2


@pytest.mark.parametrize("trouble", [{"state": "REPAIRING"}, {"health": "UNHEALTHY_MAINTENANCE"}])
def test_a_trainer_that_fails_during_a_repair_is_restarted_in_place(tpu, service, vm, clock, once_training, trouble):
    def repair():
        service.node("one").update(trouble)
        (vm.root / "go").touch()
        clock.after(60, lambda: service.node("one").update(state="READY", health="HEALTHY"))

    once_training(repair)
    vm.trains_by(f"{WAITS}; exit 1")
    assert tpu(RUN).status == 0
    assert len(vm.calls("trainer")) == 2 and len(service.sent("POST")) == 1


def test_a_trainer_that_keeps_vanishing_is_given_up(tpu, service, vm):
    vm.trains_by("kill -KILL $PPID $$")  # with its keeper, as a reboot would
    result = tpu(RUN)
    assert result.status == 1 and "lost 3 times" in result.err
    assert len(vm.calls("trainer")) == 3 and service.left() == []


@pytest.mark.parametrize("queued", ["", "--queued"])
def test_a_tpu_that_someone_deletes_is_not_created_again(tpu, service, once_training, queued):
    once_training(lambda: service.answer("DELETE", next(iter(service.resources)), {"force": "true"}, {}))
    result = tpu(f"{RUN} --spot {queued}")
    assert result.status == 1 and "not preempted" in result.err
    assert len(service.sent("POST")) == 1 and service.left() == []


@pytest.mark.parametrize(("initiator", "status", "creations"), [("SERVICE", 0, 2), ("USER", 1, 1)])
def test_the_queue_tells_who_deleted_its_node(tpu, service, clock, once_training, initiator, status, creations):
    def suspend():
        service.preempt("one")
        service.resources[f"{PARENT}/queuedResources/one"]["state"]["stateInitiator"] = initiator

    once_training(lambda: (service.node("one").update(state="DELETING"), clock.after(30, suspend)))
    assert tpu(f"{RUN} --spot --queued").status == status
    assert len(service.sent("POST")) == creations and service.left() == []


def test_another_tools_best_effort_tpu_is_replaced_by_a_spot_one(tpu, service, once_training):
    tpu("create one --accelerator v3-8 --queued")
    service.node("one")["schedulingConfig"] = {"preemptible": True}
    once_training(lambda: service.preempt("one"))
    assert tpu("run one --model my-vae.json").status == 0
    assert "spot" in service.sent("POST")[1][2] and service.left() == []


def test_a_tpu_that_reports_its_network_in_both_ways_is_replaced(tpu, service, once_training):
    networks = [{"network": "first", "enableExternalIps": True}, {"network": "second"}]
    service.add_node("one", networkConfigs=networks)
    once_training(lambda: service.preempt("one"))
    assert tpu("run one --model my-vae.json --network first").status == 0
    assert service.sent("POST")[0][2]["networkConfigs"] == networks


def test_a_tpu_out_of_reach_is_not_left_billing(tpu, service, vm):
    service.on_boot = lambda: None
    result = tpu(RUN)
    assert result.status == 1 and "port 22" in result.err and service.left() == []


def test_an_outage_and_a_silent_trainer_are_reported_and_outlasted(tpu, service, vm, clock, once_training):
    def outage():
        (vm.root / "up").unlink()  # ssh fails a little before the service does, and a little longer
        clock.after(45, lambda: setattr(service, "down", True))
        clock.after(3600, lambda: setattr(service, "down", False))
        clock.after(3750, vm.boot)
        clock.after(3800, lambda: clock.sleep(2000))  # saves a hundred polls
        clock.after(5900, (vm.root / "go").touch)

    once_training(outage)
    result = tpu(RUN)
    assert result.status == 0 and "currently unavailable" in result.err and "logged nothing" in result.err
    assert len(vm.calls("trainer")) == 1 and service.left() == []


def test_ctrl_c_detaches_and_the_same_command_reattaches(tpu, service, vm, clock, detached):
    assert detached.status == 130 and "STILL BILLING" in detached.err and "tpu delete one" in detached.err
    (start,) = [words for words in vm.calls("gcloud") if "setsid" in words[-1]]
    subprocess.run([vm.root / "bin" / "gcloud", *start[1:]], check=True, capture_output=True)  # as gcloud may
    clock.after(1, lambda: (vm.root / "go").touch())
    result = tpu(f"{RUN} --spot")
    assert result.status == 0 and "Reattached" in result.err and "step 1" in result.err
    assert len(vm.calls("trainer")) == len(service.sent("POST")) == 1 and service.left() == []


def test_a_tpu_preempted_while_detached_keeps_its_price(tpu, service, detached):
    service.preempt("one")
    assert tpu("run one --model my-vae.json").status == 0
    first, second = service.sent("POST")
    assert first == second and service.left() == []


def test_another_runs_trainer_is_left_alone(tpu, service, vm, detached):
    result = tpu(f"{RUN} --set train_steps=20")
    assert result.status == 2 and "other settings" in result.err and "STILL BILLING" in result.err
    assert len(vm.calls("trainer")) == 1 and service.sent("DELETE") == []


def test_a_second_supervisor_is_refused(tpu, service):
    with sole_supervisor(find_tpu("one")):
        result = tpu(RUN)
    assert result.status == 2 and "Another `run`" in result.err and service.sent("POST") == []


def test_keep_leaves_the_tpu_for_the_next_run(tpu, service, vm):
    vm.trains_by("echo no such shard; exit 2")
    result = tpu(f"{RUN} --keep")
    assert result.status == 2 and "STILL BILLING" in result.err
    vm.trains_by("echo step 1")
    result = tpu(f"{RUN} --keep")
    assert result.status == 0 and "no such shard" in result.err and "STILL BILLING" in result.err
    assert tpu("run one --model my-dalle.json").status == 0
    assert len(service.sent("POST")) == 1 and service.left() == []


def test_a_tpu_that_run_did_not_create_is_not_deleted(tpu, service):
    service.add_node("one")
    result = tpu("run one --model my-vae.json")
    assert result.status == 0 and "STILL BILLING" in result.err and service.left() == ["nodes/one"]


@pytest.mark.parametrize(
    ("state", "flags", "message"),
    [
        ("READY", "--spot", "its tier is on-demand, not spot"),
        ("PREEMPTED", "--spot", "its tier is on-demand, not spot"),
        ("READY", "--accelerator v3-32", "its type is v3-8, not v3-32"),
        ("READY", "--set mesh_shape=data:2", "there are 8"),
        ("STOPPED", "", "tpu-vm start one"),
    ],
)
def test_an_existing_tpu_that_does_not_suit_is_refused(tpu, service, vm, state, flags, message):
    service.add_node("one", state)
    result = tpu(f"run one --model my-vae.json {flags}")
    assert result.status == 2 and message in result.err and "tpu delete one" in result.err
    assert service.sent("POST") == service.sent("DELETE") == vm.calls("trainer") == []


def test_a_failed_clean_up_is_loud_and_does_not_hide_the_cause(tpu, service, vm):
    vm.trains_by("echo the loss is NaN; exit 1")
    service.refusals = [("DELETE", 403, "Permission 'tpu.nodes.delete' denied")]
    result = tpu(RUN)
    assert result.status == 1 and "STILL BILLING" in result.err
    assert "the loss is NaN\nThen one could not be deleted. Permission denied" in result.err


def test_a_tracker_is_installed_on_the_vm_and_its_key_goes_there_unprinted(tpu, service, vm, monkeypatch):
    command, key = f"{RUN} --set trackers=wandb", "a key's $(text)"
    monkeypatch.delenv("WANDB_API_KEY", raising=False)
    assert "needs WANDB_API_KEY" in tpu(command).err and not service.sent("POST")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "sqlite:///mlflow.db")
    assert "must be a server's" in tpu(f"{RUN} --set trackers=mlflow").err
    monkeypatch.setenv("WANDB_API_KEY", key)
    results = tpu(f"{command} --dry-run"), tpu(command)
    assert [result.status for result in results] == [0, 0] and "$(text)" not in f"{results} {vm.calls('gcloud')}"
    (trainer,) = vm.calls("trainer")
    assert trainer["environment"]["WANDB_API_KEY"] == key and "MLFLOW_TRACKING_URI" not in trainer["environment"]
    assert "wandb" in {Requirement(line).name for line in vm.requirements()}
