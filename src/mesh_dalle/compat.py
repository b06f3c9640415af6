"""TensorFlow and Mesh-TensorFlow, loaded quietly. The only place that patches either."""

import logging
import os
import platform
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from mesh_dalle.errors import Failure


@contextmanager
def _silenced_stderr() -> Iterator[None]:
    # TensorFlow's C++ libraries report missing GPU drivers before they read any log level.
    saved = os.dup(2)
    try:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)


os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# TensorFlow turns oneDNN on only for processors with AVX-512, but it is faster with AVX2 as well.
if platform.machine() == "x86_64":
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
# TPUEstimator's own shutdown hook would save the master variables without refreshing them from the devices.
os.environ["TF_TPU_GRACEFUL_SHUTDOWN_MODE"] = ""

with _silenced_stderr(), warnings.catch_warnings():
    warnings.simplefilter("ignore")
    import tensorflow as tf2
    from tensorflow.python.framework import ops as _ops

    logging.getLogger("tensorflow").setLevel(logging.CRITICAL)
    # Mesh-TensorFlow 0.1.21 looks for this where TensorFlow kept it until 2.13.
    _ops.register_tensor_conversion_function = tf2.register_tensor_conversion_function
    import mesh_tensorflow as mtf
    import tensorflow.compat.v1 as tf
    from tensorflow.compiler.tf2xla.ops import gen_xla_ops as xla_ops
    from tensorflow.compiler.xla.service import hlo_pb2
    from tensorflow_estimator.python.estimator.api._v1 import estimator

# TPUEstimator calls the model_fn inside a loop, where version 2 control flow cannot create variables.
tf.disable_control_flow_v2()
# Mesh-TensorFlow reads one absl flag, which would otherwise parse our command line.
tf.flags.FLAGS.mark_as_parsed()


@contextmanager
def exporting(sum_across_replicas: Callable[..., tf.Tensor]) -> Iterator[None]:
    """Builds a TPU mesh's graph for XLA outside TPUEstimator: with loops as functions, and another all-reduce."""
    tpu_ops = mtf.simd_mesh_impl.tpu_ops
    real, tpu_ops.cross_replica_sum = tpu_ops.cross_replica_sum, sum_across_replicas
    tf.enable_control_flow_v2()
    try:
        yield
    finally:
        tf.disable_control_flow_v2()
        tpu_ops.cross_replica_sum = real


@contextmanager
def short_errors() -> Iterator[None]:
    """TensorFlow's run-time errors, such as a file that it cannot read, without the pages of graph traceback."""
    try:
        yield
    except tf.errors.OpError as error:
        raise Failure(f"TensorFlow reports {type(error).__name__}: {cause_of(error)}") from error


def cause_of(error: tf.errors.OpError) -> str:
    lines = error.message.split("Original stack trace")[0].splitlines()
    noise = ("Detected at node", "Node: ", "Graph execution error", " ", "\t")
    return " ".join(line for line in lines if line and not line.startswith(noise))[:1000]


__all__ = ["cause_of", "estimator", "exporting", "hlo_pb2", "mtf", "short_errors", "tf", "tf2", "xla_ops"]
