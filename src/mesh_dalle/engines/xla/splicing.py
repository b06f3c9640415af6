"""A JAX function and its gradient inside TensorFlow's graph: custom calls, which give way as the step is lowered."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

from mesh_dalle.models.ops.kernels import Backward
from mesh_dalle.runtime.compat import tf, xla_ops


class _Call(NamedTuple):
    function: Callable[..., Sequence[jax.Array]]
    inputs: list[jax.core.ShapedArray]
    results: list[jax.core.ShapedArray]


class Splice:
    """It is called as a kernel is, and always with the same shapes."""

    def __init__(self, function: Callable[..., jax.Array]) -> None:
        self._function, self._calls = function, dict[str, _Call]()
        self._trees: list[Any] = []

    def _forward(self, *inputs: jax.Array) -> list[jax.Array]:
        out, pullback = jax.vjp(self._function, *inputs)
        kept, tree = jax.tree.flatten(pullback)
        self._trees.append(tree)
        return [out, *kept]

    def _backward(self, d_out: jax.Array, *kept: jax.Array) -> Sequence[jax.Array]:
        return jax.tree.unflatten(self._trees[0], kept)(d_out)

    def _marker(self, function: Callable[..., Sequence[jax.Array]], *inputs: tf.Tensor) -> list[tf.Tensor]:
        if (name := f"spliced{function.__name__}") not in self._calls:
            shapes = [jax.core.ShapedArray(tuple(x.shape), x.dtype.as_numpy_dtype) for x in inputs]
            results = [jax.core.ShapedArray(x.shape, x.dtype) for x in jax.eval_shape(function, *shapes)]
            self._calls[name] = _Call(jax.jit(function), shapes, results)  # so that the program holds it once
        results = self._calls[name].results
        return xla_ops.xla_custom_call_v2(
            inputs, name, "", False, [x.dtype for x in results], [x.shape for x in results]
        )

    def __call__(self, *inputs: tf.Tensor) -> tuple[tf.Tensor, Backward]:
        out, *kept = self._marker(self._forward, *inputs)
        return out, lambda d_out: self._marker(self._backward, d_out, *kept)

    def replace_markers(self, context: mlir.LoweringRuleContext) -> None:
        markers = []

        def note(operation: ir.Operation) -> ir.WalkResult:
            if operation.name == "stablehlo.custom_call":
                markers.append((operation, ir.StringAttr(operation.attributes["call_target_name"]).value))
            return ir.WalkResult.ADVANCE

        context.module_context.module.operation.walk(note)
        for marker, call in ((marker, self._calls[name]) for marker, name in markers if name in self._calls):
            with ir.InsertionPoint(marker):
                inner = context.replace(primitive=None, avals_in=call.inputs, avals_out=call.results)
                results = mlir.lower_fun(call.function)(inner, *marker.operands)
                marker.result.replace_all_uses_with(stablehlo.tuple(results))
            marker.erase()
