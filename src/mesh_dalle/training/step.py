"""A model's training, evaluation or prediction step, built on a mesh and lowered to TensorFlow."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from mesh_dalle.compat import mtf, tf
from mesh_dalle.config.schema import Config, DalleConfig, VaeConfig
from mesh_dalle.models import dimensions, local, noise, sampling
from mesh_dalle.models.transformer import Batch, Transformer
from mesh_dalle.models.vae import Vae
from mesh_dalle.training import optimizer, schedules

Features = Mapping[str, tf.Tensor]
Task = Literal["encode", "decode", "reconstruct", "sample", "sample_in_two_passes"]
_AXES = {1: [], 2: ["length"], 3: ["height", "width"], 4: ["height", "width", "channels"]}


class Placement(NamedTuple):
    mesh: mtf.Mesh
    impl: mtf.MeshImpl


class Lowered(NamedTuple):
    lowering: mtf.Lowering
    outputs: dict[str, tf.Tensor]
    updates: list[tf.Operation]


def import_batch(placement: Placement, features: Features, batch_size: int) -> Batch:
    def imported(x: tf.Tensor) -> mtf.Tensor:
        if x.shape.rank == 0:
            return mtf.import_tf_tensor(placement.mesh, x, [])
        shape = mtf.Shape([dimensions.batch(batch_size), *map(mtf.Dimension, _AXES[x.shape.rank], x.shape[1:])])
        if x.shape[0] == batch_size:
            return mtf.import_tf_tensor(placement.mesh, x, shape)
        return mtf.import_laid_out_tensor(placement.mesh, placement.impl.LaidOutTensor([x]), shape)  # fed in slices

    return {name: imported(x) for name, x in features.items()}


def lower(placement: Placement, outputs: Batch, updates: list[mtf.Operation]) -> Lowered:
    whole = {name: mtf.anonymize(x) for name, x in outputs.items()}  # a TPU exports only what every device has
    # Stacking keeps a pod's graph to a workable number of variables. Checkpoints still hold them one by one.
    stack = local.is_compiled(placement.impl)
    lowering = mtf.Lowering(placement.mesh.graph, {placement.mesh: placement.impl}, autostack=stack)
    exported = {name: lowering.export_to_tf_tensor(x) for name, x in whole.items()}
    return Lowered(lowering, exported, [lowering.lowered_operation(update) for update in updates])


def _model_and_batch(
    config: Config, placement: Placement, features: Features, step: tf.Tensor, *, training: bool
) -> tuple[Vae | Transformer, Batch]:
    size = config.train_batch_size if training else config.eval_batch_size
    keys = noise.derive(noise.derive(tf.constant(config.seed), step), tf.range(size))
    features = {"weight": tf.ones([size]), "noise": keys, **features}
    model: Vae | Transformer
    if isinstance(config, VaeConfig):
        features |= {"temperature": schedules.temperature(config, step), "kl_weight": schedules.kl_weight(config, step)}
        model = Vae(placement.mesh, config, training=training)
    else:
        model = Transformer(placement.mesh, config, training=training)
    return model, model.prepare(import_batch(placement, features, size))


def _microbatch(x: mtf.Tensor, index: mtf.Tensor, parts: int) -> mtf.Tensor:
    """Each device takes a part of its own examples, so nothing moves between them."""
    if x.shape.ndims == 0:
        return x

    def take(x: tf.Tensor, index: tf.Tensor) -> tf.Tensor:
        size = x.shape[0] // parts
        return tf.slice(x, [index * size] + [0] * (x.shape.rank - 1), [size, *x.shape[1:]])

    return local.apply(take, [x, index], [dimensions.batch(x.shape[0].size // parts), *x.shape.dims[1:]])


def _gradients(model: Vae | Transformer, batch: Batch, microbatches: int) -> tuple[Batch, list[mtf.Tensor]]:
    """The model's sums, with its loss, and the gradient of every weight."""
    mesh, names = batch["weight"].mesh, []

    def forward_and_back(batch: Batch) -> list[mtf.Tensor]:
        loss, sums = model.loss(batch)
        names.extend(["loss", *sums])
        return [loss, *sums.values(), *mtf.gradients([loss], [v.value for v in mesh.graph.trainable_variables])]

    def body(index: mtf.Tensor) -> list[mtf.Tensor]:
        return [index + 1, *forward_and_back({key: _microbatch(x, index, microbatches) for key, x in batch.items()})]

    if microbatches == 1:
        results = forward_and_back(batch)
    else:
        # The loop adds up whatever the body returns after the index, and sums across the mesh once, at its end.
        start = [mtf.constant(mesh, 0, dtype=tf.int32)]
        more = lambda index: mtf.less(index, microbatches)  # noqa: E731
        results = mtf.while_loop(more, body, start, has_accumulators=True, parallel_iterations=1)[1:]
    return dict(zip(names, results, strict=False)), results[len(names) :]


def training_step(
    config: Config, placement: Placement, microbatches: int, features: Features, step: tf.Tensor
) -> Lowered:
    model, batch = _model_and_batch(config, placement, features, step, training=True)
    sums, gradients = _gradients(model, batch, microbatches)
    update = optimizer.apply_gradients(config, gradients, step, fused=local.is_compiled(placement.impl))
    sums |= {"examples": mtf.reduce_sum(batch["weight"]), "gradient_norm": update.gradient_norm}
    return lower(placement, sums, update.operations)


def evaluation_step(config: Config, placement: Placement, features: Features, step: tf.Tensor) -> Lowered:
    model, batch = _model_and_batch(config, placement, features, step, training=False)
    loss, sums = model.loss(batch)
    return lower(placement, sums | {"loss": loss, "examples": mtf.reduce_sum(batch["weight"])}, [])


def prediction_step(config: Config, placement: Placement, task: Task, features: Features) -> Lowered:
    batch = import_batch(placement, features, next(iter(features.values())).shape[0])
    if isinstance(config, DalleConfig):
        model = Transformer(placement.mesh, config, training=False)
        samples = sampling.sample(model, batch, two_passes=task == "sample_in_two_passes")
        return lower(placement, {"tokens": samples.tokens, "score": samples.score}, [])
    vae = Vae(placement.mesh, config, training=False)
    tokens = batch["tokens"] if task == "decode" else vae.encode(batch["image"])
    return lower(placement, {"tokens": tokens} if task == "encode" else {"image": vae.decode(tokens)}, [])
