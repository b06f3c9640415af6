"""Mesh operations made from plain TensorFlow kernels that each device runs on its own slices.

One rule adds the communication: a result that lacks a split dimension of its operation is a partial sum, and is summed
across that mesh axis. It holds for gradients too, which `mtf.slicewise` leaves unsummed without a word.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from contextvars import ContextVar
from functools import partial, update_wrapper
from typing import Any

from mesh_dalle.runtime.compat import mtf, tf, tf2

Batch = dict[str, mtf.Tensor]
Result = tuple[Sequence[mtf.Dimension], tf.DType]
# From the gradients of a kernel's results to those of its inputs, with None where there is none.
Backward = Callable[..., Sequence[tf.Tensor | None]]
Kernel = Callable[..., tuple[Any, Backward]]

_compiled: ContextVar[bool] = ContextVar("compiled")


def compiled() -> bool:
    """Inside a kernel: whether XLA will fuse it, as on a TPU. Elsewhere each TensorFlow op is a pass over memory."""
    return _compiled.get()


def is_compiled(mesh_impl: mtf.MeshImpl) -> bool:
    return isinstance(mesh_impl, mtf.simd_mesh_impl.SimdMeshImpl)


def _read(x: tf.Tensor | tf.Variable) -> tf.Tensor:
    # Outside any loop, so that a kernel can do its work on a weight there too. On a TPU training itself is a loop.
    with nullcontext() if compiled() else tf.control_dependencies(None):
        return tf.convert_to_tensor(x)


def _lower(operation: mtf.Operation, lowering: mtf.Lowering, run: Callable[..., Any], around: list[mtf.Tensor]) -> None:
    mesh_impl = lowering.mesh_impl(operation)

    def split_axes(tensors: list[mtf.Tensor]) -> set[int]:
        return {axis for tensor in tensors for axis in mesh_impl.tensor_layout(tensor) if axis is not None}

    _compiled.set(is_compiled(mesh_impl))
    values = mesh_impl.slicewise(run, *(lowering.tensors[x] for x in operation.inputs))
    for output, value in zip(operation.outputs, values, strict=True):
        partial_axes = sorted(split_axes(around) - split_axes([output]))
        summed = mtf.LazyAllreduceSum(mesh_impl, value, partial_axes) if partial_axes else value
        lowering.set_tensor_lowering(output, summed)


class _Local(mtf.Operation):
    def __init__(self, kernel: Kernel, inputs: Sequence[mtf.Tensor], results: Sequence[Result], name: str) -> None:
        super().__init__(list(inputs), name=name)
        self._kernel = kernel
        self._outputs = [
            mtf.Tensor(self, mtf.Shape(list(dims)), dtype, index=index) for index, (dims, dtype) in enumerate(results)
        ]

    def gradient(self, output_gradients: list[mtf.Tensor | None]) -> list[mtf.Tensor | None]:
        gradients = iter(_LocalGradient(self, output_gradients).outputs)
        return [next(gradients) if x.dtype.is_floating else None for x in self.inputs]

    def lower(self, lowering: mtf.Lowering) -> None:
        # Kept with the lowering, not with the operation, which recomputation copies.
        backwards = lowering.operations[self] = []

        def run(*slices: tf.Tensor) -> tuple[tf.Tensor, ...]:
            results, backward = self._kernel(*map(_read, slices))
            backwards.append(backward)
            return tuple(tf.nest.flatten(results))

        _lower(self, lowering, run, self.inputs + self.outputs)


class _LocalGradient(mtf.Operation):
    def __init__(self, forward: _Local, output_gradients: list[mtf.Tensor | None]) -> None:
        given = [
            mtf.zeros(y.mesh, y.shape, y.dtype) if dy is None else dy
            for y, dy in zip(forward.outputs, output_gradients, strict=True)
        ]
        super().__init__(given, name="gradient")
        self._forward = forward
        floats = [x for x in forward.inputs if x.dtype.is_floating]
        self._outputs = [mtf.Tensor(self, x.shape, x.dtype, index=index) for index, x in enumerate(floats)]

    def lower(self, lowering: mtf.Lowering) -> None:
        backwards = iter(lowering.operations[self._forward])  # one for each device, in order
        slice_shape = lowering.mesh_impl(self).slice_shape

        def run(*slices: tf.Tensor) -> tuple[tf.Tensor, ...]:
            pairs = zip(self._forward.inputs, next(backwards)(*slices), strict=True)
            return tuple(
                tf.zeros(slice_shape(x.shape), x.dtype) if dx is None else tf.ensure_shape(dx, slice_shape(x.shape))
                for x, dx in pairs
                if x.dtype.is_floating
            )

        _lower(self, lowering, run, self._forward.inputs + self._forward.outputs)


def custom(kernel: Kernel, inputs: Sequence[mtf.Tensor], *results: Result) -> list[mtf.Tensor]:
    """Runs a kernel that returns its results together with its own backward function."""
    return _Local(kernel, inputs, results, kernel.__name__.strip("<_>")).outputs


def apply_many(function: Callable[..., Any], inputs: Sequence[mtf.Tensor], *results: Result) -> list[mtf.Tensor]:
    """Runs a function that TensorFlow differentiates."""

    def kernel(*slices: tf.Tensor) -> tuple[list[tf.Tensor], Backward]:
        watched = {id(x): x for x in slices if x.dtype.is_floating}
        # A tape, because each call of tf.gradients walks the whole graph.
        with tf2.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(watched)
            outputs = tf.nest.flatten(function(*slices))

        def backward(*output_gradients: tf.Tensor) -> list[tf.Tensor | None]:
            floats = [index for index, y in enumerate(outputs) if y.dtype.is_floating]
            targets, given = [outputs[i] for i in floats], [output_gradients[i] for i in floats]
            found = tape.gradient(targets, watched, given)
            return [found.pop(id(x), None) for x in slices]  # an input that is given twice gets its gradient once

        return outputs, backward

    kernel.__name__ = function.__name__
    return custom(kernel, inputs, *results)


def apply(
    function: Callable[..., tf.Tensor],
    inputs: Sequence[mtf.Tensor],
    dims: Sequence[mtf.Dimension] | None = None,
    dtype: tf.DType | None = None,
) -> mtf.Tensor:
    """`apply_many` for one result, which is like the first input unless told otherwise."""
    return apply_many(function, inputs, (inputs[0].shape.dims if dims is None else dims, dtype or inputs[0].dtype))[0]


def on_slices(function: Callable[..., tf.Tensor]) -> Callable[..., mtf.Tensor]:
    """`function` as a mesh operation whose result is like its first input. Keywords reach it as they are."""

    def operation(*inputs: mtf.Tensor, **settings: Any) -> mtf.Tensor:
        return apply(update_wrapper(partial(function, **settings), function), inputs)

    return operation
