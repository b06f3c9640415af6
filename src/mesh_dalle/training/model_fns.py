"""The estimator's `model_fn`, in each of its modes. Both models go through the same three."""

from collections.abc import Callable
from typing import Any

from mesh_dalle.compat import estimator, mtf, tf
from mesh_dalle.training import step as steps
from mesh_dalle.training.checkpoints import Checkpoint
from mesh_dalle.training.mesh import Job, place
from mesh_dalle.training.metrics import Totals

ModelFn = Callable[[steps.Features, str, dict[str, Any]], estimator.tpu.TPUEstimatorSpec]
MakeHooks = Callable[[mtf.Lowering, Totals], list[estimator.SessionRunHook]]


def _step_number() -> tf.Tensor:
    return tf.cast(tf.train.get_global_step().read_value(), tf.int32)


def _weights_loader(checkpoint: Checkpoint, lowering: mtf.Lowering, extra: list[tf.Variable]) -> tf.train.Saver:
    names = {name for variable in lowering.graph.trainable_variables for name in _master_names(variable)}
    masters = {checkpoint.name_of(v.op.name): v for v in tf.global_variables() if v.op.name in names}
    return tf.train.Saver(masters | {v.op.name: v for v in extra}, sharded=True)


def _master_names(variable: mtf.Variable) -> list[str]:
    return variable.original_names if isinstance(variable, mtf.StackedVariable) else [variable.name]


def _restoring(checkpoint: Checkpoint, lowering: mtf.Lowering) -> Callable[[], tf.train.Scaffold]:
    return lambda: tf.train.Scaffold(saver=_weights_loader(checkpoint, lowering, [tf.train.get_global_step()]))


def training(job: Job, make_hooks: MakeHooks, init_from: Checkpoint | None = None) -> ModelFn:
    def model_fn(features: steps.Features, mode: str, params: dict[str, Any]) -> estimator.tpu.TPUEstimatorSpec:
        placement, microbatches = place(job, params.get("context")), job.plan.microbatches(job.config)
        lowering, outputs, updates = steps.training_step(job.config, placement, microbatches, features, _step_number())
        totals = Totals(outputs)
        # The estimator stops at a NaN loss, so let a bad gradient or an infinite loss show as one.
        healthy = tf.is_finite(outputs["loss"]) & tf.is_finite(outputs["gradient_norm"])
        with tf.control_dependencies([*updates, totals.vector]):
            train_op = tf.train.get_global_step().assign_add(1, read_value=False)

        def scaffold() -> tf.train.Scaffold:
            saver = tf.train.Saver(sharded=True, max_to_keep=None)
            tf.add_to_collection(tf.GraphKeys.SAVERS, saver)
            if init_from is None:
                return tf.train.Scaffold(saver=saver)
            loader = _weights_loader(init_from, lowering, [])
            return tf.train.Scaffold(saver=saver, init_fn=lambda _, session: loader.restore(session, init_from.prefix))

        return estimator.tpu.TPUEstimatorSpec(
            mode,
            loss=tf.where_v2(healthy, outputs["loss"], float("nan")),
            train_op=train_op,
            host_call=(totals.add, [totals.vector]),
            scaffold_fn=scaffold,
            # Without the first hook the devices would never receive the checkpoint's values.
            training_hooks=[mtf.MtfRestoreHook(lowering), *make_hooks(lowering, totals)],
        )

    return model_fn


def evaluation(job: Job, checkpoint: Checkpoint, report: Callable[[Totals], None]) -> ModelFn:
    """Its one metric is `totals`, a vector that the object given to `report` unpacks."""

    def model_fn(features: steps.Features, mode: str, params: dict[str, Any]) -> estimator.tpu.TPUEstimatorSpec:
        placement = place(job, params.get("context"))
        lowering, outputs, _ = steps.evaluation_step(job.config, placement, features, _step_number())
        totals = Totals(outputs)
        report(totals)

        def metrics(vector: tf.Tensor) -> dict[str, tuple[tf.Tensor, tf.Operation]]:
            update = tf.group(totals.add(vector))
            return {"totals": (totals.variable.read_value(), update)}

        return estimator.tpu.TPUEstimatorSpec(
            mode,
            loss=outputs["loss"],
            eval_metrics=(metrics, [totals.vector]),
            scaffold_fn=_restoring(checkpoint, lowering),
            evaluation_hooks=[mtf.MtfRestoreHook(lowering)],
        )

    return model_fn


def prediction(job: Job, checkpoint: Checkpoint, task: steps.Task) -> ModelFn:
    def model_fn(features: steps.Features, mode: str, params: dict[str, Any]) -> estimator.tpu.TPUEstimatorSpec:
        lowering, outputs, _ = steps.prediction_step(job.config, place(job, params.get("context")), task, features)
        return estimator.tpu.TPUEstimatorSpec(
            mode,
            predictions=outputs,
            scaffold_fn=_restoring(checkpoint, lowering),
            prediction_hooks=[mtf.MtfRestoreHook(lowering)],
        )

    return model_fn
