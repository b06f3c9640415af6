"""Fails each request that a trainer makes to a fake bucket, one at a time: python -m benchmarks.bucket_faults"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from benchmarks import commands
from benchmarks.peer_environment import ROOT

ENGINES = ["estimator", "xla"]
FAULTS = {"403, once": (403, "once"), "503, at every retry": (503, "again")}


def main(scratch: Path, engines: list[str]) -> None:
    sys.path.insert(0, str(ROOT / "tests"))
    import fake_bucket

    with fake_bucket.running(scratch) as (bucket, environment):
        os.environ.update(environment | fake_bucket.QUICK_CLIENT, JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0")
        import shapes  # only now, since it loads TensorFlow
        from bucket_trials import Trials

        project = shapes.Project(shapes.write_source(scratch / "source"), None, None, None)
        commands.print_header("Engine", "Fault", "Requests failed", "Finished anyway", "Stopped", "Wrong", "Slowest")
        all_right = True
        for engine in engines:
            trials = Trials(bucket, project, scratch, "vae", engine, 2)
            for name, how in FAULTS.items():
                outcomes, wrong = [], 0
                for request in trials.requests:
                    try:
                        outcomes.append(trials.fail(fake_bucket.Fault(request, *how)))
                    except Exception as error:
                        print(f"{engine}, {name}, {request}: {error!r}", file=sys.stderr)
                        wrong += 1
                statuses, seconds = zip(*filter(None, outcomes), strict=True)
                counts = len(statuses) + wrong, statuses.count(0), statuses.count(1), wrong
                commands.print_row(engine, name, *counts, f"{max(seconds):.1f} s")
                all_right &= not wrong
    raise SystemExit(not all_right)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", action="append", choices=ENGINES, help="default: both")
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder), parser.parse_args().engine or ENGINES)
