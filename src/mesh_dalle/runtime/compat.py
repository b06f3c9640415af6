"""TensorFlow and Mesh-TensorFlow, loaded quietly. The only place that patches either."""

import functools
import gc
import importlib
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

from mesh_dalle.errors import BadRecord, Failure, is_out_of_memory, out_of_memory
from mesh_dalle.runtime import library_logs, stack

_EMBEDDING_OPTIMIZERS = (
    "Adagrad",
    "Adam",
    "Ftrl",
    "Momentum",
    "ProximalAdagrad",
    "RMSProp",
    "StochasticGradientDescent",
)
# Estimator imports these, and the classes in them, but current TensorFlow has dropped them. They serve distribution
# strategies, the worker watchdog and TPU embeddings, none of which is used here.
_DROPPED_MODULES = {
    "distribute.estimator_training": [],
    "tpu.session_support": [],
    "tpu.tpu_embedding_gradient": [],
    "tpu.tpu_embedding": [f"{optimizer}Parameters" for optimizer in _EMBEDDING_OPTIMIZERS],
}


def _make_room_for_estimator() -> None:
    for name, classes in _DROPPED_MODULES.items():
        module = ModuleType(f"tensorflow.python.{name}")
        vars(module).update({member: type(member, (), {}) for member in classes})
        package, _, child = module.__name__.rpartition(".")
        setattr(importlib.import_module(package), child, sys.modules.setdefault(module.__name__, module))
    exports = importlib.import_module("tensorflow.python.util.tf_export")
    vars(exports)["ESTIMATOR_API_NAME"] = exports.TENSORFLOW_API_NAME


@contextmanager
def _without_collections() -> Iterator[None]:
    """Loading makes many objects and little garbage, and Python would search them again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


# TensorFlow turns oneDNN on only for processors with AVX-512, but it is faster with AVX2 as well.
if platform.machine() == "x86_64":
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
# TPUEstimator's own shutdown hook would save the master variables without refreshing them from the devices.
os.environ["TF_TPU_GRACEFUL_SHUTDOWN_MODE"] = ""
# Without this each flush of a log in a bucket uploads all of it.
os.environ.setdefault("GCS_APPEND_MODE", "compose")
# The TPU build would keep up to 160 GiB of what it reads. Files are read in order, so each one's own buffer will do.
os.environ.setdefault("GCS_READ_CACHE_MAX_SIZE_MB", "0")
# Translating a step would work out every layer's masks and angles, and store them in the program. It is read once.
if stack.IS_CURRENT and "constant_folding" not in (_flags := os.environ.get("TF_XLA_FLAGS", "")):
    os.environ["TF_XLA_FLAGS"] = f"{_flags} --tf_xla_disable_constant_folding=true".strip()

with library_logs.hidden(), _without_collections():
    import tensorflow as tf2
    import tensorflow.compat.v1 as tf
    from tensorflow.compiler.tf2xla.ops import gen_xla_ops as xla_ops
    from tensorflow.compiler.xla.service import hlo_pb2
    from tensorflow.core.protobuf import tensor_bundle_pb2
    from tensorflow.python.framework import ops as _ops
    from tensorflow.python.training.saver import BulkSaverBuilder

    if stack.IS_CURRENT:
        _make_room_for_estimator()
    from tensorflow_estimator.python.estimator import estimator as _estimator
    from tensorflow_estimator.python.estimator.api._v1 import estimator
    from tensorflow_estimator.python.estimator.tpu import error_handling, tpu_estimator

    # Mesh-TensorFlow 0.1.21 looks for both where TensorFlow used to keep them.
    _ops.register_tensor_conversion_function = tf2.register_tensor_conversion_function
    tf.estimator = estimator
    import mesh_tensorflow as mtf

# TPUEstimator drops the two errors that a bucket outage raises, and returns as if its work were done.
error_handling._IGNORED_ERRORS = ()
# On a TPU it would make Ctrl-C kill the process, with no save.
tpu_estimator.InstallSignalHandlerHook = tf.train.SessionRunHook
# After each evaluation the estimator would open an events file that nobody reads, and a thread, and leave both open.
_estimator._write_dict_to_summary = _estimator._write_checkpoint_path_to_summary = lambda *_, **__: None
# TPUEstimator calls the model_fn inside a loop, where version 2 control flow cannot create variables.
tf.disable_control_flow_v2()
# Mesh-TensorFlow reads one absl flag, which would otherwise parse our command line.
tf.flags.FLAGS.mark_as_parsed()


@functools.cache
def probe_devices() -> None:
    """TensorFlow's first look at the devices reports a missing GPU driver, whatever the log level."""
    with library_logs.hidden():
        tf.config.list_physical_devices()


def cpu_session() -> tf.Session:
    """For the default graph. It takes no accelerator memory."""
    probe_devices()
    return tf.Session(config=tf.ConfigProto(device_count={"GPU": 0}))


@contextmanager
def short_errors() -> Iterator[None]:
    """TensorFlow's run-time errors, such as a file that it cannot read, without the pages of graph traceback."""
    try:
        yield
    except tf.errors.OpError as error:
        if is_out_of_memory(error):  # its class does not tell, since a full disk has the same one
            raise out_of_memory(f"TensorFlow reports: {cause_of(error)}") from error
        kind = BadRecord if isinstance(error, tf.errors.DataLossError) else Failure
        raise kind(f"TensorFlow reports {type(error).__name__}: {cause_of(error)}") from error


def cause_of(error: tf.errors.OpError) -> str:
    if "allow_missing_files" in error.message:  # merging a checkpoint says that a part "did not exist", after any error
        return "it could not look up a file that it had just written."
    lines = error.message.split("Original stack trace")[0].splitlines()
    noise = ("Detected at node", "Node: ", "Graph execution error", " ", "\t")
    return " ".join(line for line in lines if line and not line.startswith(noise))[:1000]


# What is imported for other modules to take from here.
__all__ = ["BulkSaverBuilder", "estimator", "hlo_pb2", "mtf", "tensor_bundle_pb2", "tf", "tf2", "xla_ops"]
