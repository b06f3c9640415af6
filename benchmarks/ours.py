"""Times one workload of this product, and prints JSON: python -m benchmarks.ours NAME [ARG]..."""

import dataclasses
import tempfile
import time
from contextlib import closing
from typing import Any

import numpy as np

from benchmarks import workloads
from benchmarks.timing import Metrics, best_seconds, serve
from mesh_dalle.config.flops import model_flops
from mesh_dalle.config.loading import load_config, parse_config, replace
from mesh_dalle.config.sampling import Sampling
from mesh_dalle.config.schema import Config
from mesh_dalle.datasets.prompts import sampler_features
from mesh_dalle.datasets.tokenizer import Tokenizer
from mesh_dalle.engines.choice import open_engine
from mesh_dalle.engines.estimator import model_fns
from mesh_dalle.engines.estimator.cluster import Cluster
from mesh_dalle.engines.estimator.model_fns import make_estimator
from mesh_dalle.engines.interface import Batches, TrainingState
from mesh_dalle.runs.checkpoints import Checkpoint
from mesh_dalle.runtime.compat import cpu_session, estimator, tf
from mesh_dalle.steps import metrics


class TimingLoop:
    """Stands in for the training loop. It pauses at every step, so that each is timed alone."""

    def __init__(self, steps: int, save_as: Checkpoint | None = None) -> None:
        self.step, self.last_step, self._save_as = 0, steps, save_as
        self.seconds: list[float] = []
        self.losses: list[float] = []

    def begin(self) -> None:
        self._started = time.perf_counter()

    def record(self, step: int, sums: metrics.Sums) -> None:
        self.seconds.append(time.perf_counter() - self._started)
        self.losses.append(metrics.from_sums(sums)["loss"])
        self.step = step

    def needs_pause(self, step: int) -> bool:
        return True

    def pause(self, state: TrainingState) -> bool:
        if self._save_as:
            state.save(self._save_as)
        self.begin()
        return self.step < self.last_step


class StepTrace(estimator.SessionRunHook):
    """Keeps TensorFlow's record of every operation, for each step."""

    def __init__(self) -> None:
        self.steps: list[list[Any]] = []

    def before_run(self, run_context: Any) -> estimator.SessionRunArgs:
        return estimator.SessionRunArgs([], options=tf.RunOptions(trace_level=tf.RunOptions.SOFTWARE_TRACE))

    def after_run(self, run_context: Any, run_values: Any) -> None:
        devices = run_values.run_metadata.step_stats.dev_stats
        self.steps.append([node for device in devices for node in device.node_stats])


def run_steps(
    config: Config,
    batches: Batches,
    loop: TimingLoop,
    engine: str = "estimator",
    init_from: Checkpoint | None = None,
    longest_caption: int | None = None,
) -> TimingLoop:
    opened = open_engine(engine)
    with tempfile.TemporaryDirectory() as folder:
        job = dataclasses.replace(opened.job(replace(config, {"model_path": folder})), longest_caption=longest_caption)
        with closing(opened.trainer(job, lambda step: batches(), init_from)) as trainer:
            trainer.train(loop)
    return loop


def traced_steps(config: Config, batches: Batches, steps: int) -> tuple[list[float], list[list[Any]]]:
    """On Estimator: the seconds and the operations of each step but the first."""
    job, loop, trace = open_engine("estimator").job(config), TimingLoop(steps + 1), StepTrace()
    with tempfile.TemporaryDirectory() as folder:
        model_fn = model_fns.training(job, Cluster(), loop, None)
        runner = make_estimator(job, Cluster(), model_fn, folder, config.train_batch_size)
        runner.train(lambda params: batches(), hooks=[trace], steps=loop.last_step)
    return loop.seconds[1:], trace.steps[1:]


def transformer_config(shape: dict[str, int], **keys: Any) -> Config:
    sizes = {"n_embd": workloads.WIDTH, "n_heads": workloads.HEADS, "n_layers": shape["layers"]}
    sizes |= {"text_seq_len": shape["text"], "image_grid": shape["grid"], "train_batch_size": shape["batch"]}
    sizes |= {"text_vocab_size": workloads.TEXT_VOCABULARY, "image_vocab_size": shape["codes"], "train_steps": 1000}
    return parse_config(
        {"model_path": "-", "dataset": {"train_path": "-"}, "vae_model": "-", **sizes, **keys}, "a benchmark"
    )


def random_tokens(shape: dict[str, int], longest_caption: int | None = None) -> Batches:
    rng, batch = np.random.default_rng(0), shape["batch"]
    text = rng.integers(0, workloads.TEXT_VOCABULARY - 1, [batch, shape["text"]], np.int32)
    text[:, longest_caption or shape["text"] :] = workloads.TEXT_VOCABULARY - 1
    tokens = rng.integers(0, shape["codes"], [batch, shape["grid"] ** 2], np.int32)
    return lambda: tf.data.Dataset.from_tensors({"text": text, "tokens": tokens}).repeat()


def matrix_rate() -> Metrics:
    """Of a float32 product the size of a feed-forward layer's."""
    with tf.Graph().as_default(), cpu_session() as session:
        a, b = (tf.Variable(tf.random.normal(shape)) for shape in ([2560, 2048], [2048, 2048]))
        session.run(tf.global_variables_initializer())
        product = tf.matmul(a, b).op
        return {"flops_per_second": 2 * 2560 * 2048**2 / best_seconds(lambda: session.run(product), 15)}


def training_step(name: str, precision: str, attention: str = "dense", engine: str = "estimator") -> Metrics:
    shape = workloads.TRAINING[name]
    config = transformer_config(shape, bf_16=precision == "bfloat16", attention=attention)
    seconds = min(run_steps(config, random_tokens(shape), TimingLoop(6), engine).seconds[1:])
    return {"seconds": seconds, "flops_per_second": model_flops(config) / seconds}


def muon_step(name: str) -> Metrics:
    shape = workloads.TRAINING[name]
    config = transformer_config(shape, optimizer="muon", positions="rotary")
    return {"seconds": min(run_steps(config, random_tokens(shape), TimingLoop(6)).seconds[1:])}


def step_with_short_captions() -> Metrics:
    shape, longest = workloads.TRAINING["example"], workloads.SHORT_CAPTION
    loop = run_steps(transformer_config(shape), random_tokens(shape, longest), TimingLoop(6), longest_caption=longest)
    return {"seconds": min(loop.seconds[1:])}


def vae_config() -> Config:
    shape = workloads.VAE
    keys = {"dataset.image_size": shape["size"], "stack_factor": shape["stack"], "num_tokens": shape["codes"]}
    keys |= {"train_batch_size": shape["batch"]}
    blocks = f"convblocks=[[{shape['layers']},{shape['channels']}]]"
    return load_config("vae_example", [blocks, *(f"{key}={value}" for key, value in keys.items())])


def random_images() -> Batches:
    images = np.random.default_rng(0).integers(
        0, 256, [workloads.VAE["batch"], *[workloads.VAE["size"]] * 2, 3], np.uint8
    )
    return lambda: tf.data.Dataset.from_tensors({"image": images}).repeat()


def vae_step(engine: str = "estimator") -> Metrics:
    return {"seconds": min(run_steps(vae_config(), random_images(), TimingLoop(16), engine).seconds[1:])}


def sampling(engine: str = "estimator") -> Metrics:
    """From a prompt to tokens. The peer is given a decoder too small to count."""
    shape, tokenizer = workloads.SAMPLING, Tokenizer.train(["a cat"], 300)
    config, settings = (
        transformer_config(shape),
        Sampling(n=shape["batch"], guidance=workloads.GUIDANCE, top_k=workloads.TOP_K),
    )
    with tempfile.TemporaryDirectory() as folder:
        run_steps(config, random_tokens(shape), TimingLoop(1, Checkpoint(folder, 1)))
        opened = open_engine(engine)
        runner = opened.runner(opened.job(config), Checkpoint(folder, 1))
        features = sampler_features(config, tokenizer, ["a cat"], settings)
        return {"seconds": best_seconds(lambda: runner.predict("sample_in_two_passes", features), 2)}


if __name__ == "__main__":
    serve(matrix_rate, training_step, muon_step, step_with_short_captions, vae_step, sampling)
