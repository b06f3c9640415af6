"""From gradients to new weights: clipping, AdamW or Adafactor, and the weights' moving average."""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from mesh_dalle.compat import mtf, tf
from mesh_dalle.config.schema import Config
from mesh_dalle.models import local
from mesh_dalle.training import schedules

STATE_MARK = "/optimizer/"  # in the name of every variable that is not a weight
AVERAGE_SUFFIX = f"{STATE_MARK}average"
_SMALLEST_FACTORED_SIDE = 32


Changes = list[tuple[mtf.Tensor, mtf.Tensor]]  # (variable, new value), the weight first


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


def _state(weight: mtf.Tensor, name: str, without: mtf.Dimension | None = None) -> mtf.Tensor:
    dims = [dim for dim in weight.shape if dim != without]
    name = f"{weight.operation.name}{STATE_MARK}{name}"
    return mtf.get_variable(weight.mesh, name, dims, initializer=_zeros, trainable=False)


def _decay_of(config: Config, weight: mtf.Tensor) -> float:
    return config.weight_decay if weight.shape.ndims > 1 else 0.0  # not for gains and biases


class _InPlaceAdam(mtf.Operation):
    """`_adam` in TensorFlow's one-pass kernel, for meshes where nothing fuses. Its output is the new weight."""

    def __init__(
        self, config: Config, variables: Sequence[mtf.Tensor], gradient: mtf.Tensor, scalars: _Scalars
    ) -> None:
        super().__init__([gradient, *scalars], name="adam")
        self._config, self._variables = config, variables
        self._outputs = [mtf.Tensor(self, gradient.shape, tf.float32)]

    def lower(self, lowering: mtf.Lowering) -> None:
        config, decay, done = self._config, _decay_of(self._config, self._variables[0]), []

        def update(weight: tf.Variable, m: tf.Variable, v: tf.Variable, *values: tf.Tensor) -> tf.Tensor:
            gradient, rate, clip, count = values
            powers = config.beta_1**count, config.beta_2**count
            epsilon = config.epsilon * tf.sqrt(1 - powers[1])  # the kernel adds it before correcting the bias
            with tf.control_dependencies([clip]):  # by now the backward pass has finished with the weight
                decayed = [weight.assign(weight * (1 - rate * decay), read_value=False)] if decay else []
            with tf.control_dependencies(decayed):
                done.append(
                    tf.raw_ops.ResourceApplyAdam(
                        var=weight.handle,
                        m=m.handle,
                        v=v.handle,
                        grad=gradient * clip,
                        lr=rate,
                        beta1=config.beta_1,
                        beta2=config.beta_2,
                        epsilon=epsilon,
                        beta1_power=powers[0],
                        beta2_power=powers[1],
                    )
                )
            with tf.control_dependencies(done[-1:]):
                return weight.read_value()

        slices = [lowering.variables[x.operation].laid_out_tensor for x in self._variables]
        new = lowering.mesh_impl(self).slicewise(update, *slices, *(lowering.tensors[x] for x in self.inputs))
        lowering.set_tensor_lowering(self.outputs[0], new)
        lowering.operations[self] = tf.group(done)


def _adam(config: Config, weight: mtf.Tensor, gradient: mtf.Tensor, scalars: _Scalars, fused: bool) -> Changes:
    variables = [weight, _state(weight, "m"), _state(weight, "v")]
    if not fused:
        return [(weight, _InPlaceAdam(config, variables, gradient, scalars).outputs[0])]

    def adam(w: tf.Tensor, m: tf.Tensor, v: tf.Tensor, g: tf.Tensor, *values: tf.Tensor) -> tuple[tf.Tensor, ...]:
        rate, clip, count = values
        m += (g * clip - m) * (1 - config.beta_1)
        v += (tf.square(g * clip) - v) * (1 - config.beta_2)
        spread = tf.sqrt(v * (1 / (1 - config.beta_2**count))) + config.epsilon
        return w * (1 - rate * _decay_of(config, weight)) - m * (rate / (1 - config.beta_1**count)) / spread, m, v

    new = local.apply_many(adam, [*variables, gradient, *scalars], *[(weight.shape.dims, tf.float32)] * 3)
    return list(zip(variables, new, strict=True))


def _rms(x: mtf.Tensor) -> mtf.Tensor:
    return mtf.sqrt(mtf.reduce_mean(mtf.square(x)))


def _adafactor(config: Config, weight: mtf.Tensor, gradient: mtf.Tensor, scalars: _Scalars) -> Changes:
    """Shazeer and Stern's, with steps relative to the weight's size."""
    changes: Changes = []
    gradient *= scalars.clip
    squared, forget = mtf.square(gradient) + config.epsilon_1, local.apply(lambda t: t**-0.8, [scalars.count])

    def running_mean(name: str, over: mtf.Dimension | None) -> mtf.Tensor:
        old = _state(weight, name, over)
        new = old + (mtf.reduce_mean(squared, output_shape=old.shape) - old) * forget
        changes.append((old, new))
        return new

    largest = sorted(weight.shape, key=lambda dim: -dim.size)[:2]
    if len(largest) == 2 and largest[1].size >= _SMALLEST_FACTORED_SIDE:
        rows, columns = running_mean("rows", largest[0]), running_mean("columns", largest[1])
        step = gradient * mtf.rsqrt(rows / mtf.reduce_mean(rows, reduced_dim=largest[1])) * mtf.rsqrt(columns)
    else:
        step = gradient * mtf.rsqrt(running_mean("v", None))
    size = mtf.maximum(_rms(weight), config.epsilon_2)
    step *= size / mtf.maximum(_rms(step), 1.0)
    if config.beta_1:
        momentum = _state(weight, "m")
        step = momentum + (step - momentum) * (1 - config.beta_1)
        changes.append((momentum, step))
    return [(weight, weight * (1 - scalars.rate * size * _decay_of(config, weight)) - step * scalars.rate), *changes]


def apply_gradients(config: Config, gradients: Sequence[mtf.Tensor], step: tf.Tensor, *, fused: bool) -> Update:
    """For the graph's trainable variables, in their order. `fused` says that XLA compiles the step."""
    mesh = gradients[0].mesh

    def scalar(value: tf.Tensor) -> mtf.Tensor:
        return mtf.import_tf_tensor(mesh, value, [])

    def clip_factor(norm: tf.Tensor) -> tf.Tensor:
        factor = tf.minimum(1.0, config.gradient_clipping / norm) if config.gradient_clipping else 1.0
        # An infinite norm would give a factor of 0, and the run would limp on. NaN reaches the loss, and stops it.
        return tf.where_v2(tf.is_finite(norm), factor, float("nan"))

    norm = mtf.sqrt(reduce(mtf.add, [local.apply(tf.nn.l2_loss, [gradient], []) for gradient in gradients]) * 2)
    rate, count = scalar(schedules.learning_rate(config, step)), scalar(tf.cast(step + 1, tf.float32))
    scalars, keep = (
        _Scalars(rate, local.apply(clip_factor, [norm]), count),
        scalar(schedules.average_decay(config, step)),
    )

    operations = []
    for variable, gradient in zip(list(mesh.graph.trainable_variables), gradients, strict=True):
        if config.optimizer == "adam":
            changes = _adam(config, variable.value, gradient, scalars, fused)
        else:
            changes = _adafactor(config, variable.value, gradient, scalars)
        if config.ema_decay:
            average = _state(variable.value, "average")
            moved = local.apply(lambda old, new, keep: new + (old - new) * keep, [average, changes[0][1], keep])
            changes.append((average, moved))
        for old, new in changes:
            operations.append(new.operation if isinstance(new.operation, _InPlaceAdam) else mtf.assign(old, new))
    # One operation for all, because stacking variables on a large mesh needs their assignments together.
    assignments = [operation for operation in operations if isinstance(operation, mtf.Assign)]
    in_place = [operation for operation in operations if isinstance(operation, _InPlaceAdam)]
    return Update(in_place + mesh.graph.combine_assignments(assignments), norm)
