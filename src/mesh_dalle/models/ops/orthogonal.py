"""Muon's orthogonalisation (Jordan and others, 2024), for matrices that a mesh may split.

It needs each matrix whole. So those of one form are stacked, dealt out among the devices, and sent back afterwards.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from mesh_dalle.config import muon
from mesh_dalle.runtime.compat import mtf, tf

_ADAMS_SIZE = 0.2  # the usual root mean square of Adam's step, which this one gets too, so that its rate carries over


def newton_schulz(x: tf.Tensor) -> tf.Tensor:
    """Brings the singular values of [matrices, rows, columns] near to one value. Zeros stay zeros."""
    x *= tf.rsqrt(tf.reduce_sum(tf.square(x), [1, 2], keepdims=True) + 1e-30)
    for number, (a, b, c) in enumerate(muon.PASSES, 1):
        gram = tf.matmul(x, x, transpose_b=True)
        square, scale = tf.matmul(gram, gram), 1.0
        if number == 1:  # a far closer bound on the largest value than the matrix's own norm, and nearly free
            scale = (tf.reduce_sum(tf.square(square), [1, 2], keepdims=True) + 1e-24) ** -0.125
        size = _ADAMS_SIZE * x.shape[2] ** 0.5 if number == len(muon.PASSES) else 1.0
        terms = tf.eye(x.shape[1]) * (a * size * scale) + gram * (b * size * scale**3) + square * (c * size * scale**5)
        x = tf.matmul(terms, x)
    return x


class _Orthogonalised(mtf.Operation):
    def __init__(self, matrices: Sequence[mtf.Tensor], row_dims: Sequence[int]) -> None:
        super().__init__(list(matrices), name="orthogonalised")
        self._row_dims = row_dims
        self._outputs = [mtf.Tensor(self, x.shape, x.dtype, index=index) for index, x in enumerate(matrices)]

    def _stacked(self, members: list[tuple[int, bool]], count: int, *slices: tf.Tensor) -> tf.Tensor:
        matrices = []
        for (number, is_turned), x in zip(members, slices, strict=True):
            x = tf.reshape(x, [math.prod(x.shape[: self._row_dims[number]]), -1])
            matrices.append(tf.transpose(x) if is_turned else x)
        return tf.stack(matrices + [tf.zeros_like(matrices[0])] * (count - len(members)))

    def _unstacked(self, members: list[tuple[int, bool]], impl: Any, stack: tf.Tensor) -> tuple[tf.Tensor, ...]:
        return tuple(
            tf.reshape(tf.transpose(x) if is_turned else x, impl.slice_shape(self.inputs[number].shape))
            for (number, is_turned), x in zip(members, tf.unstack(stack), strict=False)
        )

    def lower(self, lowering: mtf.Lowering) -> None:
        impl = lowering.mesh_impl(self)
        sizes = impl.shape.to_integer_list
        layout = (pair for x in self.inputs for pair in zip(x.shape, impl.tensor_layout(x), strict=True))
        axes = {dim.name: axis for dim, axis in layout if axis is not None and sizes[axis] > 1}
        shapes = zip((x.shape.dims for x in self.inputs), self._row_dims, strict=True)
        for form, members in muon.by_form(shapes, axes).items():
            shares, sides = muon.shares(len(members), sizes), dict(form.splits)
            count = math.ceil(len(members) / math.prod(shares)) * math.prod(shares)
            x = impl.slicewise(
                partial(self._stacked, members, count), *(lowering.tensors[self.inputs[n]] for n, _ in members)
            )
            # For each mesh axis, the axis of the stack that it splits at first, and the one that it splits meanwhile.
            moves = [
                (axis, sides[axis] + 1 if axis in sides else None, 0 if n > 1 else None)
                for axis, n in enumerate(shares)
            ]
            for axis, before, after in moves:
                x = _resplit(impl, x, axis, before, after)
            x = impl.slicewise(newton_schulz, x)
            for axis, before, after in reversed(moves):
                x = _resplit(impl, x, axis, after, before)
            results = impl.slicewise(partial(self._unstacked, members, impl), x)
            for (number, _), result in zip(members, results, strict=True):
                lowering.set_tensor_lowering(self.outputs[number], result)


def _resplit(impl: Any, x: Any, mesh_axis: int, old: int | None, new: int | None) -> Any:
    """Rows or columns may come together in another order, which the result follows and the way back undoes."""
    if old is None:
        return x if new is None else impl.allsplit(x, mesh_axis, new)
    return impl.allconcat(x, mesh_axis, old) if new is None else impl.alltoall(x, mesh_axis, new, old)


def orthogonalised(matrices: Sequence[mtf.Tensor], row_dims: Sequence[int]) -> list[mtf.Tensor]:
    return _Orthogonalised(matrices, row_dims).outputs if matrices else []
