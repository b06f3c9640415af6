"""The input pipeline's own rate, and how long a trainer waits for it: python -m benchmarks.inputs NAME PATH"""

import time

from benchmarks import ours
from benchmarks.timing import Figures, serve
from mesh_dalle.compat import tf
from mesh_dalle.config.loading import load_config, replace
from mesh_dalle.datasets import input_fns
from mesh_dalle.datasets.splits import find_splits
from mesh_dalle.training import stored, token_cache
from mesh_dalle.training.cluster import Cluster
from mesh_dalle.training.inputs import find_inputs

_BATCHES = 60


def waiting(run: str) -> Figures:
    """The share of a run's steps, after the first, that passes inside the operation that fetches a batch."""
    found, trace = find_inputs(stored.read_config(run), Cluster(), None), ours.StepTrace()
    split = (token_cache.cached_tokens(found, Cluster()) if found.vae else found.splits).train
    steps = ours.run_steps(found.config, lambda: input_fns.training_batches(found.config, split, 0), _BATCHES, trace)
    waits = [max(op.all_end_rel_micros for op in step if op.node_name == "IteratorGetNext") for step in trace.steps]
    return {"share": sum(waits[1:]) / 1e6 / sum(steps)}


def rate(dataset: str) -> Figures:
    """With the crops and flips of `vae_coco`, and no model running."""
    config = replace(load_config("vae_coco"), {"dataset.train_path": dataset, "train_batch_size": 64})
    with tf.Graph().as_default(), tf.Session() as session:
        batches = input_fns.training_batches(config, find_splits(config.dataset).train, 0)
        fetch = tf.group(tf.data.make_one_shot_iterator(batches).get_next())
        session.run(fetch)
        started = time.perf_counter()
        for _ in range(_BATCHES):
            session.run(fetch)
        return {"images_per_second": _BATCHES * config.train_batch_size / (time.perf_counter() - started)}


if __name__ == "__main__":
    serve(waiting, rate)
