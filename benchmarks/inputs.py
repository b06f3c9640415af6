"""The input pipeline's own rate, and a trainer's steps on real input: python -m benchmarks.inputs NAME PATH"""

import time
from functools import partial

from benchmarks import ours
from benchmarks.timing import Metrics, serve
from mesh_dalle.config.flops import model_flops
from mesh_dalle.config.loading import load_config, replace
from mesh_dalle.datasets import input_fns
from mesh_dalle.datasets.splits import Splits, find_splits
from mesh_dalle.engines.choice import open_engine
from mesh_dalle.runs import history
from mesh_dalle.runtime.compat import cpu_session, tf
from mesh_dalle.training.inputs import find_inputs

_BATCHES = 60


def steps(run: str) -> Metrics:
    """A run's rate, the share of its steps that passes in fetching a batch, and Muon's of its operations' time."""
    engine = open_engine("estimator")
    found = find_inputs(history.read_config(run), engine.processes, None)
    split = found.for_steps(engine).train
    batches = partial(input_fns.training_batches, found.config, Splits(split, None), 0)
    fastest = min(ours.run_steps(found.config, batches, ours.TimingLoop(_BATCHES)).seconds[1:])
    seconds, traces = ours.traced_steps(found.config, batches, _BATCHES)
    waits = [max(op.all_end_rel_micros for op in step if op.node_name == "IteratorGetNext") for step in traces]
    times = [(op.all_end_rel_micros, "orthogonalised" in op.node_name) for step in traces for op in step]
    return {
        "flops_per_second": model_flops(found.config) / fastest,
        "waiting": sum(waits) / 1e6 / sum(seconds),
        "muon": sum(micros for micros, is_muons in times if is_muons) / sum(micros for micros, _ in times),
    }


def rate(dataset: str) -> Metrics:
    """With the crops and flips of `vae_coco`, and no model running."""
    config = replace(load_config("vae_coco"), {"dataset.train_path": dataset, "train_batch_size": 64})
    with tf.Graph().as_default(), cpu_session() as session:
        batches = input_fns.training_batches(config, find_splits(config.dataset), 0)
        fetch = tf.group(tf.data.make_one_shot_iterator(batches).get_next())
        session.run(fetch)
        started = time.perf_counter()
        for _ in range(_BATCHES):
            session.run(fetch)
        return {"images_per_second": _BATCHES * config.train_batch_size / (time.perf_counter() - started)}


if __name__ == "__main__":
    serve(steps, rate)
