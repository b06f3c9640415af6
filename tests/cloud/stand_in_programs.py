"""`gcloud` for the user's machine and `python3` for the TPU VM. Usage: this file ROOT PROGRAM ARGUMENT..."""

import glob
import json
import os
import shutil
import sys

ROOT, PROGRAM, *ARGUMENTS = sys.argv[1:]
HOME = f"{ROOT}/home"


def record(name, **facts):
    with open(f"{ROOT}/{name}.jsonl", "a") as file:
        file.write(json.dumps(facts) + "\n")


def read(path):
    with open(path) as file:
        return file.read()


def local(text):
    return text.replace("gs://", f"{ROOT}/buckets/")


def gcloud():
    record("gcloud", command=["gcloud", *ARGUMENTS])
    flags = dict(argument[2:].partition("=")[::2] for argument in ARGUMENTS if argument.startswith("--"))
    match [argument for argument in ARGUMENTS if not argument.startswith("--")]:
        case ["config", "get-value", key]:
            print(json.loads(read(f"{ROOT}/settings.json")).get(key, ""))
        case ["storage", "ls", url]:
            if url.startswith("gs://private"):
                sys.exit("ERROR: (gcloud.storage.ls) [you] does not have permission to access b instance [private]")
            if not glob.glob(local(url)):
                sys.exit("ERROR: (gcloud.storage.ls) One or more URLs matched no objects.")
        case ["compute", "tpus", "tpu-vm", *_] if not os.path.exists(f"{ROOT}/up") or flags["worker"] != "0":
            print("ssh: connect to host 192.0.2.1 port 22: Connection timed out", file=sys.stderr)
            sys.exit(255)
        case ["compute", "tpus", "tpu-vm", "scp", source, target]:
            shutil.copy(source, f"{HOME}/{target.partition(':')[2]}")
        case ["compute", "tpus", "tpu-vm", "ssh", _]:
            print("Welcome, says a login script", flush=True)
            os.setsid()  # as sshd does
            os.chdir(HOME)
            environment = {"HOME": HOME, "PATH": f"{ROOT}/vm-bin:{os.environ['PATH']}", "NO_GCE_CHECK": "true"}
            os.execvpe("bash", ["bash", "-c", flags["command"]], environment | {"HF_HUB_OFFLINE": "1"})
        case _:
            sys.exit(f"ERROR: not a gcloud command: {ARGUMENTS}")


def python3():
    record("groups", group=os.getpgrp())
    if ARGUMENTS[:3] == ["-m", "pip", "install"]:  # the tests' environment has them all
        record("pip", arguments=ARGUMENTS, requirements=read(ARGUMENTS[-1]).splitlines())
        sys.exit("ERROR: No matching distribution found" if os.path.exists(f"{ROOT}/pip-fails") else 0)
    configs = {name: read(name) for name in glob.glob("*.json")}
    parsed = {name: json.loads(text) for name, text in configs.items()}
    record("trainer", arguments=ARGUMENTS, environment=dict(os.environ), configs=parsed)
    for name, text in configs.items():
        with open(name, "w") as file:
            file.write(local(text))
    if os.path.exists(f"{ROOT}/script.sh"):
        os.execvpe("sh", ["sh", f"{ROOT}/script.sh"], os.environ | {"ROOT": ROOT, "PYTHON": sys.executable})
    position = ARGUMENTS.index("--tpu")
    os.execv(sys.executable, [sys.executable, *ARGUMENTS[:position], *ARGUMENTS[position + 2 :]])


{"gcloud": gcloud, "python3": python3}[PROGRAM]()
