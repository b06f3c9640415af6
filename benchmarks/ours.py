"""Times one workload of this product, and prints JSON: python -m benchmarks.ours NAME [ARG]..."""

import tempfile
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks import workloads
from benchmarks.timing import Figures, best_seconds, serve
from mesh_dalle.compat import estimator, tf
from mesh_dalle.config.loading import load_config, parse_config
from mesh_dalle.config.mesh import choose_mesh
from mesh_dalle.config.sampling import Sampling
from mesh_dalle.config.schema import Config
from mesh_dalle.datasets.tokenizer import Tokenizer
from mesh_dalle.flops import model_flops
from mesh_dalle.training import drawing, estimators, model_fns
from mesh_dalle.training.checkpoints import Checkpoint
from mesh_dalle.training.cluster import Cluster
from mesh_dalle.training.mesh import Job
from mesh_dalle.training.predictor import Predictor


class StepTimer(estimator.SessionRunHook):
    def __init__(self) -> None:
        self.times: list[float] = []

    def before_run(self, run_context: Any) -> None:
        self._started = time.perf_counter()

    def after_run(self, run_context: Any, run_values: Any) -> None:
        self.times.append(time.perf_counter() - self._started)


class StepTrace(estimator.SessionRunHook):
    """Keeps TensorFlow's record of every operation, for each step."""

    def __init__(self) -> None:
        self.steps: list[list[Any]] = []

    def before_run(self, run_context: Any) -> estimator.SessionRunArgs:
        return estimator.SessionRunArgs([], options=tf.RunOptions(trace_level=tf.RunOptions.SOFTWARE_TRACE))

    def after_run(self, run_context: Any, run_values: Any) -> None:
        devices = run_values.run_metadata.step_stats.dev_stats
        self.steps.append([node for device in devices for node in device.node_stats])


def job_of(config: Config) -> Job:
    return Job(config, choose_mesh(config, None), Cluster())


def run_steps(config: Config, batches: Callable[[], tf.data.Dataset], steps: int, *hooks: Any) -> list[float]:
    """Through the estimator and the real `model_fn`. The seconds of each step but the first."""
    timer, job = StepTimer(), job_of(config)
    with tempfile.TemporaryDirectory() as folder:
        runner = estimators.make_estimator(job, model_fns.training(job, lambda *_: []), folder, config.train_batch_size)
        runner.train(lambda params: batches(), hooks=[timer, *hooks], steps=steps + 1)
    return timer.times[1:]


def transformer_config(shape: dict[str, int], **keys: Any) -> Config:
    sizes = {"n_embd": workloads.WIDTH, "n_heads": workloads.HEADS, "n_layers": shape["layers"]}
    sizes |= {"text_seq_len": shape["text"], "image_grid": shape["grid"], "train_batch_size": shape["batch"]}
    sizes |= {"text_vocab_size": workloads.TEXT_VOCABULARY, "image_vocab_size": shape["codes"], "train_steps": 1000}
    return parse_config(
        {"model_path": "-", "dataset": {"train_path": "-"}, "vae_model": "-", **sizes, **keys}, "a benchmark"
    )


def random_tokens(shape: dict[str, int]) -> Callable[[], tf.data.Dataset]:
    rng, batch = np.random.default_rng(0), shape["batch"]
    text = rng.integers(0, workloads.TEXT_VOCABULARY - 1, [batch, shape["text"]], np.int32)
    tokens = rng.integers(0, shape["codes"], [batch, shape["grid"] ** 2], np.int32)
    return lambda: tf.data.Dataset.from_tensors({"text": text, "tokens": tokens}).repeat()


def matrix_rate() -> Figures:
    """Of a float32 product the size of a feed-forward layer's."""
    with tf.Graph().as_default(), tf.Session() as session:
        a, b = (tf.Variable(tf.random.normal(shape)) for shape in ([2560, 2048], [2048, 2048]))
        session.run(tf.global_variables_initializer())
        product = tf.matmul(a, b).op
        return {"flops_per_second": 2 * 2560 * 2048**2 / best_seconds(lambda: session.run(product), 15)}


def training_step(name: str, precision: str, attention: str = "dense") -> Figures:
    shape = workloads.TRAINING[name]
    config = transformer_config(shape, bf_16=precision == "bfloat16", attention=attention)
    seconds = min(run_steps(config, random_tokens(shape), 5))
    return {"seconds": seconds, "flops_per_second": model_flops(config) / seconds}


def vae_config() -> Config:
    shape = workloads.VAE
    keys = {"dataset.image_size": shape["size"], "stack_factor": shape["stack"], "num_tokens": shape["codes"]}
    keys |= {"train_batch_size": shape["batch"]}
    blocks = f"convblocks=[[{shape['layers']},{shape['channels']}]]"
    return load_config("vae_example", [blocks, *(f"{key}={value}" for key, value in keys.items())])


def random_images() -> Callable[[], tf.data.Dataset]:
    images = np.random.default_rng(0).integers(
        0, 256, [workloads.VAE["batch"], *[workloads.VAE["size"]] * 2, 3], np.uint8
    )
    return lambda: tf.data.Dataset.from_tensors({"image": images}).repeat()


def vae_step() -> Figures:
    return {"seconds": min(run_steps(vae_config(), random_images(), 15))}


class _SaveAtEnd(estimator.SessionRunHook):
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint

    def end(self, session: tf.Session) -> None:
        (saver,) = session.graph.get_collection(tf.GraphKeys.SAVERS)
        saver.save(session, self._checkpoint.prefix, write_meta_graph=False)


def sampling() -> Figures:
    """From a prompt to tokens. The peer is given a decoder too small to count."""
    shape, tokenizer = workloads.SAMPLING, Tokenizer.train(["a cat"], 300)
    config, settings = transformer_config(shape), Sampling(n=shape["batch"], guidance=workloads.GUIDANCE, top_k=1024)
    with tempfile.TemporaryDirectory() as folder:
        run_steps(config, random_tokens(shape), 0, _SaveAtEnd(Checkpoint(folder, 1)))
        predictor = Predictor(job_of(config), Checkpoint(folder, 1))
        return {"seconds": best_seconds(lambda: drawing.draw_tokens(predictor, tokenizer, ["a cat"], settings), 2)}


if __name__ == "__main__":
    serve(matrix_rate, training_step, vae_step, sampling)
