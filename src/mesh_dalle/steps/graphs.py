"""A model's training, evaluation or prediction step, built on a mesh and lowered to TensorFlow."""

from collections.abc import Callable
from functools import partial
from typing import Literal, NamedTuple

from mesh_dalle.config.mesh import microbatches_of
from mesh_dalle.config.schema import Config, VaeConfig
from mesh_dalle.models import sampler
from mesh_dalle.models.ops import noise
from mesh_dalle.models.ops.kernels import Batch
from mesh_dalle.models.ops.microbatches import sum_over_microbatches
from mesh_dalle.models.transformer import Transformer
from mesh_dalle.models.vae import Vae
from mesh_dalle.runtime.compat import mtf, tf
from mesh_dalle.steps import optimizer, schedules
from mesh_dalle.steps.placement import Features, Lowered, Placement, import_batch, lower

Task = Literal["encode", "decode", "reconstruct", "sample", "sample_in_two_passes", "next_word"]


class _Kind(NamedTuple):
    """All that a step needs to know of the kind of model."""

    model: Vae | Transformer
    predict: Callable[[Task, Batch], Batch]
    scheduled: Callable[[tf.Tensor], Features]  # the loss's scalars, by the step


def _vae_scalars(config: VaeConfig, step: tf.Tensor) -> Features:
    return {
        "temperature": schedules.temperature(config, step),
        "kl_weight": schedules.kl_weight(config, step),
        "adversarial": tf.cast(step >= config.discriminator_start, tf.float32),
    }


def _kind(config: Config, mesh: mtf.Mesh, *, training: bool, longest_caption: int | None = None) -> _Kind:
    if isinstance(config, VaeConfig):
        vae = Vae(mesh, config, training=training)
        return _Kind(vae, vae.predict, partial(_vae_scalars, config))
    transformer = Transformer(mesh, config, training=training, longest_caption=longest_caption)
    return _Kind(transformer, partial(sampler.predict, transformer), lambda step: {})


def _batch(kind: _Kind, placement: Placement, features: Features, step: tf.Tensor, size: int) -> Batch:
    keys = noise.derive(noise.derive(tf.constant(kind.model.config.seed), step), tf.range(size))
    return import_batch(placement, {"weight": tf.ones([size]), "noise": keys, **features, **kind.scheduled(step)}, size)


def _gradients(model: Vae | Transformer, batch: Batch) -> tuple[Batch, list[mtf.Tensor]]:
    """The model's sums, with its loss, and the gradient of every weight."""
    loss, sums = model.loss(batch)
    return {"loss": loss} | sums, mtf.gradients([loss], [variable.value for variable in loss.graph.trainable_variables])


def training_step(
    config: Config,
    placement: Placement,
    microbatches: int,
    features: Features,
    step: tf.Tensor,
    longest_caption: int | None = None,
) -> Lowered:
    kind = _kind(config, placement.mesh, training=True, longest_caption=longest_caption)
    batch = kind.model.prepare(_batch(kind, placement, features, step, config.train_batch_size), microbatches)
    sums, gradients = sum_over_microbatches(partial(_gradients, kind.model), batch, microbatches)
    update = optimizer.apply_gradients(config, gradients, step, placement.impl)
    sums |= {"examples": mtf.reduce_sum(batch["weight"]), "gradient_norm": update.gradient_norm}
    sums |= import_batch(placement, schedules.logged(config, step), config.train_batch_size)
    return lower(placement, sums, update.operations)


def evaluation_step(config: Config, placement: Placement, features: Features, step: tf.Tensor) -> Lowered:
    kind = _kind(config, placement.mesh, training=False)
    batch = _batch(kind, placement, features, step, config.eval_batch_size)
    microbatches = microbatches_of(placement.impl.slice_size(batch["weight"].shape), config)
    loss, sums = sum_over_microbatches(kind.model.loss, kind.model.prepare(batch, microbatches), microbatches)
    return lower(placement, sums | {"loss": loss, "examples": mtf.reduce_sum(batch["weight"])}, [])


def prediction_step(config: Config, placement: Placement, task: Task, features: Features, batch_size: int) -> Lowered:
    batch = import_batch(placement, features, batch_size)
    return lower(placement, _kind(config, placement.mesh, training=False).predict(task, batch), [])
