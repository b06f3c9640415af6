"""Weights that are stored in parts, among the devices that split the batch, and gathered where they are used."""

from typing import Any

from mesh_dalle.config.mesh import MeshPlan
from mesh_dalle.models.ops.dimensions import BATCH
from mesh_dalle.models.ops.kernels import Kernel
from mesh_dalle.runtime.compat import mtf, tf


class Mesh(mtf.Mesh):
    def __init__(
        self,
        plan: MeshPlan,
        variable_placer: Any = None,
        *,
        may_loop: bool = False,
        fused_attention: Kernel | None = None,
    ) -> None:
        """The last two are the XLA engine's: a deep model's blocks may be one loop, and dense attention one kernel."""
        super().__init__(mtf.Graph(), "mesh", variable_placer)
        self.plan, self.may_loop, self.fused_attention = plan, may_loop, fused_attention


class _Gathered(mtf.Operation):
    def __init__(self, parts: mtf.Tensor, shape: mtf.Shape, sent_as: tf.DType) -> None:
        super().__init__([parts], name="gathered")
        self._sent_as, self._outputs = sent_as, [mtf.Tensor(self, shape, parts.dtype)]

    def gradient(self, output_gradients: list[mtf.Tensor]) -> list[mtf.Tensor]:
        return [mtf.reshape(output_gradients[0], self.inputs[0].shape)]  # each device receives only its part of the sum

    def lower(self, lowering: mtf.Lowering) -> None:
        impl, (parts,) = lowering.mesh_impl(self), self.inputs
        axis = parts.shape.dimension_names.index(BATCH)
        sent = impl.slicewise(lambda x: tf.cast(x, self._sent_as), lowering.tensors[parts])
        whole = impl.allconcat(sent, impl.tensor_layout(parts)[axis], axis)
        lowering.set_tensor_lowering(self.outputs[0], impl.slicewise(lambda x: tf.cast(x, parts.dtype), whole))


def gathered(parts: mtf.Tensor, shape: mtf.Shape, sent_as: tf.DType) -> mtf.Tensor:
    """Where a layer would round the weight anyway, rounding it first halves the traffic. The gradient stays exact."""
    return parts if parts.shape == shape else _Gathered(parts, shape, sent_as).outputs[0]
