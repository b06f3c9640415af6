"""From gradients to new weights: clipping, AdamW, Muon or Adafactor, and the weights' moving average."""

from collections import defaultdict
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from mesh_dalle.config.schema import Config
from mesh_dalle.config.sizes import factored_dims
from mesh_dalle.models.ops import kernels
from mesh_dalle.models.ops.adam import Adam
from mesh_dalle.models.ops.orthogonal import orthogonalised
from mesh_dalle.runtime.compat import mtf, tf
from mesh_dalle.steps import schedules

STATE_MARK = "/optimizer/"  # in the name of every variable that is not a weight
AVERAGE_SUFFIX = f"{STATE_MARK}average"

_Change = tuple[mtf.Tensor, list[mtf.Operation]]  # a weight's new value, and what stores it and its state


class Update(NamedTuple):
    operations: list[mtf.Operation]
    gradient_norm: mtf.Tensor


class _Scalars(NamedTuple):
    rate: mtf.Tensor
    clip: mtf.Tensor  # multiplies the gradients
    count: mtf.Tensor  # of updates, this one included


def _zeros(shape: list[int], **_: object) -> tf.Tensor:
    # `tf.zeros` would be folded into a constant, which the session keeps: a second copy of the state.
    return tf.raw_ops.Empty(shape=tf.constant(shape, tf.int32), dtype=tf.float32, init=True)


def _state(weight: mtf.Tensor, name: str, dims: Sequence[mtf.Dimension]) -> mtf.Tensor:
    name = f"{weight.operation.name}{STATE_MARK}{name}"
    return mtf.get_variable(weight.mesh, name, dims, initializer=_zeros, trainable=False)


def _decay_of(config: Config, weight: mtf.Tensor) -> float:
    return config.weight_decay if weight.shape.ndims > 1 else 0.0  # not for gains and biases


def _adam(
    config: Config, weight: mtf.Tensor, gradient: mtf.Tensor, scalars: _Scalars, mesh_impl: mtf.MeshImpl
) -> _Change:
    adam = Adam(config.beta_1, config.beta_2, config.epsilon, _decay_of(config, weight))
    moments = [_state(weight, name, gradient.shape.dims) for name in "mv"]
    return adam.update(mesh_impl, [weight, *moments], [gradient, *scalars])


def _muon(config: Config, jobs: Sequence[tuple[mtf.Tensor, mtf.Tensor, _Scalars]]) -> dict[mtf.Tensor, _Change]:
    """For each weight, with its gradient. The momentum is Nesterov's, and is split as the gradient is."""

    def with_momentum(old: tf.Tensor, gradient: tf.Tensor, clip: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        new = old * config.beta_1 + (clipped := gradient * clip)
        return new, new * config.beta_1 + clipped

    def descend(weight: tf.Tensor, step: tf.Tensor, rate: tf.Tensor) -> tf.Tensor:
        return (weight * (1 - rate * config.weight_decay) if config.weight_decay else weight) - step * rate

    directions, stores = [], []
    for weight, gradient, scalars in jobs:
        old = _state(weight, "m", gradient.shape.dims)
        new, direction = kernels.apply_many(
            with_momentum, [old, gradient, scalars.clip], *[(old.shape.dims, tf.float32)] * 2
        )
        directions.append(direction)
        stores.append(mtf.assign(old, new))
    steps, changes = orthogonalised(directions, [weight.operation.row_dims for weight, _, _ in jobs]), {}
    for (weight, _, scalars), step, store in zip(jobs, steps, stores, strict=True):
        new = mtf.reshape(kernels.apply(descend, [mtf.reshape(weight, step.shape), step, scalars.rate]), weight.shape)
        changes[weight] = new, [mtf.assign(weight, new), store]
    return changes


def _rms(x: mtf.Tensor) -> mtf.Tensor:
    return mtf.sqrt(mtf.reduce_mean(mtf.square(x)))


def _forgetting_rate(count: tf.Tensor) -> tf.Tensor:
    return count**-0.8


def _adafactor(config: Config, weight: mtf.Tensor, gradient: mtf.Tensor, scalars: _Scalars) -> _Change:
    """Shazeer and Stern's, with steps relative to the weight's size."""
    stores = []
    gradient *= scalars.clip
    squared, forget = mtf.square(gradient) + config.epsilon_1, kernels.apply(_forgetting_rate, [scalars.count])

    def running_mean(name: str, over: mtf.Dimension | None) -> mtf.Tensor:
        old = _state(weight, name, [dim for dim in weight.shape if dim != over])
        new = old + (mtf.reduce_mean(squared, output_shape=old.shape) - old) * forget
        stores.append(mtf.assign(old, new))
        return new

    if largest := factored_dims(weight.shape.dims):
        rows, columns = running_mean("rows", largest[0]), running_mean("columns", largest[1])
        step = gradient * mtf.rsqrt(rows / mtf.reduce_mean(rows, reduced_dim=largest[1])) * mtf.rsqrt(columns)
    else:
        step = gradient * mtf.rsqrt(running_mean("v", None))
    size = mtf.maximum(_rms(weight), config.epsilon_2)
    step *= size / mtf.maximum(_rms(step), 1.0)
    if config.beta_1:
        momentum = _state(weight, "m", weight.shape.dims)
        step = momentum + (step - momentum) * (1 - config.beta_1)
        stores.append(mtf.assign(momentum, step))
    new = weight * (1 - scalars.rate * size * _decay_of(config, weight)) - step * scalars.rate
    return new, [mtf.assign(weight, new), *stores]


def _moving_average(old: tf.Tensor, new: tf.Tensor, keep: tf.Tensor) -> tf.Tensor:
    return new + (old - new) * keep


def apply_gradients(
    config: Config, gradients: Sequence[mtf.Tensor], step: tf.Tensor, mesh_impl: mtf.MeshImpl
) -> Update:
    """For the graph's trainable variables, in their order."""
    mesh = gradients[0].mesh
    if config.split_optimizer_state:  # which takes the gradient's shape
        gradients = [mtf.reshape(x, list(mesh.plan.over_data(x.shape.dims))) for x in gradients]

    def scalar(value: tf.Tensor) -> mtf.Tensor:
        return mtf.import_tf_tensor(mesh, value, [])

    def clip_factor(norm: tf.Tensor, total: tf.Tensor) -> tf.Tensor:
        factor = tf.minimum(1.0, config.gradient_clipping / norm) if config.gradient_clipping else 1.0
        # An infinite norm would give a factor of 0, and the run would limp on. NaN reaches the loss, and stops it.
        return tf.where_v2(tf.is_finite(total), factor, float("nan"))

    # The discriminator's gradients have another scale, and would set the clipping of the VAE's.
    variables, halves = list(mesh.graph.trainable_variables), defaultdict(list)
    for variable, gradient in zip(variables, gradients, strict=True):
        halves[variable.role].append(kernels.apply(tf.nn.l2_loss, [gradient], []))
    norms = {role: mtf.sqrt(reduce(mtf.add, terms) * 2) for role, terms in halves.items()}
    rate, count = scalar(schedules.learning_rate(config, step)), scalar(tf.cast(step + 1, tf.float32))
    # Each factor waits for every gradient, since Adam then overwrites weights that the other player's pass reads.
    total = reduce(mtf.add, norms.values())
    by_role = {role: _Scalars(rate, kernels.apply(clip_factor, [norm, total]), count) for role, norm in norms.items()}
    keep = scalar(schedules.average_decay(config, step))

    jobs = [(each.value, gradient, by_role[each.role]) for each, gradient in zip(variables, gradients, strict=True)]
    by_muon = _muon(config, [job for job in jobs if job[0].operation.row_dims and config.optimizer == "muon"])
    operations = []
    for variable, job in zip(variables, jobs, strict=True):
        if config.optimizer == "adafactor":
            weight, stores = _adafactor(config, *job)
        else:
            weight, stores = by_muon.get(variable.value) or _adam(config, *job, mesh_impl)
        operations += stores
        if config.ema_decay and variable.role.averaged:
            average = _state(variable.value, "average", weight.shape.dims)
            operations.append(mtf.assign(average, kernels.apply(_moving_average, [average, weight, keep])))
    # One operation for all, because stacking variables on a large mesh needs their assignments together.
    assignments = [operation for operation in operations if isinstance(operation, mtf.Assign)]
    in_place = [operation for operation in operations if not isinstance(operation, mtf.Assign)]
    (model_norm,) = (norm for role, norm in norms.items() if role.exported)
    return Update(in_place + mesh.graph.combine_assignments(assignments), model_norm)
