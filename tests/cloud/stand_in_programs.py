"""`gcloud` for both machines, and `python3` for the TPU VM. Usage: this file ROOT PROGRAM ARGUMENT..."""

import glob
import json
import os
import shutil
import sys

ROOT, PROGRAM, *ARGUMENTS = sys.argv[1:]


def record(name, **facts):
    with open(f"{ROOT}/{name}.jsonl", "a") as file:
        file.write(json.dumps(facts) + "\n")


def read(path):
    with open(path) as file:
        return file.read()


def local(text):
    return text.replace("gs://", f"{ROOT}/buckets/")


def ask_the_service(method, flags, path):
    from http.client import HTTPConnection

    service = HTTPConnection(read(f"{ROOT}/service").removeprefix("http://"))
    service.request(method, f"/v2/projects/{flags['project']}/locations/{flags['zone']}/{path}")
    answer = service.getresponse()
    return json.load(answer) if answer.status == 200 else sys.exit(f"ERROR: {answer.status}")


def gcloud():
    on_the_vm = os.getcwd().startswith(f"{ROOT}/homes")
    record("gcloud-on-the-vm" if on_the_vm else "gcloud", command=["gcloud", *ARGUMENTS])
    flags = dict(argument[2:].partition("=")[::2] for argument in ARGUMENTS if argument.startswith("--"))
    home = f"{ROOT}/homes/{flags.get('worker')}"
    match [argument for argument in ARGUMENTS if not argument.startswith("--")]:
        case ["config", "get-value", key]:
            print(json.loads(read(f"{ROOT}/settings.json")).get(key, ""))
        case ["storage", "ls", url]:
            if url.startswith("gs://private"):
                sys.exit("ERROR: (gcloud.storage.ls) [you] does not have permission to access b instance [private]")
            if not glob.glob(local(url)):
                sys.exit("ERROR: (gcloud.storage.ls) One or more URLs matched no objects.")
        case ["storage", "cat", url] if os.path.exists(local(url)):
            print(read(local(url)), end="")
        case ["storage", "cp", source, url]:
            shutil.copy(source, local(url))
        case ["compute", "tpus", "tpu-vm" | "queued-resources" as kind, "delete", name] if on_the_vm:
            queue = f"queuedResources/{name}?force={str('force' in flags).lower()}"
            ask_the_service("DELETE", flags, f"nodes/{name}" if kind == "tpu-vm" else queue)
        case ["compute", "tpus", "tpu-vm", "describe", name] if on_the_vm:
            node = ask_the_service("GET", flags, f"nodes/{name}")
            print(node["state"], node.get("health", ""), sep="\t")
        case ["compute", "tpus", "tpu-vm", *_] if not os.path.exists(f"{ROOT}/up") or not os.path.exists(home):
            print("ssh: connect to host 192.0.2.1 port 22: Connection timed out", file=sys.stderr)
            sys.exit(255)
        case ["compute", "tpus", "tpu-vm", "scp", source, target]:
            shutil.copy(source, f"{home}/{target.partition(':')[2]}")
        case ["compute", "tpus", "tpu-vm", "ssh", _]:
            print("Welcome, says a login script", flush=True)
            os.setsid()  # as sshd does
            os.chdir(home)
            environment = {"HOME": home, "PATH": f"{ROOT}/vm-bin:{os.environ['PATH']}", "NO_GCE_CHECK": "true"}
            os.execvpe("bash", ["bash", "-c", flags["command"]], environment | {"HF_HUB_OFFLINE": "1"})
        case _:
            sys.exit(f"ERROR: not a gcloud command: {ARGUMENTS}")


def python3():
    record("groups", group=os.getpgrp())
    if ARGUMENTS[0] == "-I":  # with no packages, as on the VM
        os.execv(sys.executable, [sys.executable, "-S", *ARGUMENTS])
    if ARGUMENTS[:3] == ["-m", "uv", "venv"]:
        os.makedirs(f"{ARGUMENTS[-1]}/bin", exist_ok=True)
        shutil.copy(f"{ROOT}/vm-bin/python3", f"{ARGUMENTS[-1]}/bin/python")
        sys.exit()
    if ARGUMENTS[1] in ("pip", "uv"):  # the tests' environment has them all
        record("pip", arguments=ARGUMENTS, requirements=read(ARGUMENTS[-1]).splitlines() if "-r" in ARGUMENTS else [])
        sys.exit("ERROR: No matching distribution found" if os.path.exists(f"{ROOT}/pip-fails") else 0)
    configs = {name: read(name) for name in glob.glob("*.json")}
    parsed = {name: json.loads(text) for name, text in configs.items()}
    record("trainer", arguments=ARGUMENTS, environment=dict(os.environ), configs=parsed)
    for name, text in configs.items():
        with open(name, "w") as file:
            file.write(local(text))
    if os.path.exists(f"{ROOT}/script.sh"):
        worker = os.path.basename(os.environ["HOME"])
        os.execvpe(
            "sh", ["sh", f"{ROOT}/script.sh"], os.environ | {"ROOT": ROOT, "PYTHON": sys.executable, "WORKER": worker}
        )
    position = ARGUMENTS.index("--tpu")
    arguments = [*ARGUMENTS[:position], *ARGUMENTS[position + 2 :]]
    if "--coordinator" in arguments:  # the fake service's addresses are made up
        arguments[arguments.index("--coordinator") + 1] = read(f"{ROOT}/coordinator")
    os.execv(sys.executable, [sys.executable, *arguments])


{"gcloud": gcloud, "python3": python3}[PROGRAM]()
