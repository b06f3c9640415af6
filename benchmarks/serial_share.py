"""Runs `build-dataset` with these arguments, and prints its peak megabytes and its serial seconds of CPU."""

import json
import resource
import sys
import time

from mesh_dalle.cli.main import main

spent = {"in the pipeline": 0.0, "alone in the pipeline": 0.0}


def _count(owner: object, name: str, key: str) -> None:
    function = getattr(owner, name)

    def counted(*arguments: object) -> object:
        started = time.process_time()
        result = function(*arguments)
        sys.modules["__main__"].spent[key] += time.process_time() - started  # Beam calls a copy of this function
        return result

    setattr(owner, name, counted)


if __name__ == "__main__":
    if "--beam" in sys.argv:  # with its workers in this process
        from mesh_dalle.datasets.build import beam_pipeline, beam_steps

        _count(beam_pipeline, "run", "in the pipeline")
        for step in ("overview", "fit", "write_outcome"):
            _count(beam_steps.Steps, step, "alone in the pipeline")
    from mesh_dalle.datasets.build import builder  # noqa: F401  # loading is no part of the work

    loaded = time.process_time()
    status = main(["build-dataset", *sys.argv[1:]])
    serial = time.process_time() - loaded - spent["in the pipeline"] + spent["alone in the pipeline"]
    peak = max(resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    print(json.dumps([peak / 2**10, serial]))
    sys.exit(status)
