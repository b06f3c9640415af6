"""A mesh graph as a JAX function over arrays that are sharded as the layout says."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.extend.mlir import hlo_to_stablehlo, ir
from jax.extend.mlir.dialects import func
from jax.interpreters import mlir

from mesh_dalle.config.mesh import MeshPlan
from mesh_dalle.engines.xla import cache, hlo
from mesh_dalle.engines.xla.splicing import Splice
from mesh_dalle.runtime.compat import tf

DeviceArrays = dict[str, jax.Array]
AnyMesh = jax.sharding.Mesh | jax.sharding.AbstractMesh
# By default XLA hands a CPU's matmuls and sums to YNNPACK, and a training step takes up to a quarter longer.
_CPU_OPTIONS = {"xla_cpu_experimental_ynn_fusion_type": ""}


def _as_primitive(translation: hlo.Translation, attention: Splice | None) -> Callable[..., list[jax.Array]]:
    def lower(context: mlir.LoweringRuleContext, *arguments: ir.Value) -> Any:
        inner, outer = ir.Module.parse(hlo_to_stablehlo(translation.module)), context.module_context
        types = ir.SymbolTable(inner.operation)["main"].type.results  # type: ignore[attr-defined]
        name = mlir.merge_mlir_modules(outer.module, "step", inner, dst_symtab=outer.symbol_table)
        if attention:
            attention.replace_markers(context)
        return func.CallOp(types, ir.FlatSymbolRefAttr.get(name), list(arguments)).results

    results = [jax.core.ShapedArray(tuple(x.shape), x.dtype.as_numpy_dtype) for x in translation.results]
    primitive = Primitive("mesh_step")
    primitive.multiple_results = True
    primitive.def_abstract_eval(lambda *_: results)
    mlir.register_lowering(primitive, lower)
    return primitive.bind


class Program:
    """`function(features, variables)` gives the outputs and the updated variables, which take the old ones' memory.

    Each device is sent only its own part of a batch. Outputs are whole on every device.
    """

    def __init__(
        self,
        mesh: AnyMesh,
        plan: MeshPlan,
        build: hlo.Build,
        example: Mapping[str, Any],
        attention: Splice | None = None,
    ) -> None:
        self._mesh = mesh
        by_batch = jax.P(plan.rules.get("batch_dim"))
        self._features = {
            name: jax.ShapeDtypeStruct(
                x.shape, x.dtype, sharding=jax.NamedSharding(mesh, by_batch if x.ndim else jax.P())
            )
            for name, x in example.items()
        }
        slices = {name: tf.TensorSpec(x.sharding.shard_shape(x.shape), x.dtype) for name, x in self._features.items()}
        translation = hlo.translate(plan, build, slices, attention)
        self.variables, self.module = translation.variables, translation.module
        state = {
            each.name: jax.ShapeDtypeStruct(each.shape, np.float32, sharding=jax.NamedSharding(mesh, jax.P(*each.axes)))
            for each in self.variables
        }
        self.arguments = self._features, state
        call, outputs, updated = _as_primitive(translation, attention), translation.outputs, translation.updated

        def mesh_step(features: DeviceArrays, variables: DeviceArrays) -> tuple[DeviceArrays, DeviceArrays]:
            device = jax.lax.axis_index(mesh.axis_names)
            results = call(device, *(features[name] for name in slices), *(variables[name] for name in state))
            new = dict(zip(updated, results[len(outputs) :], strict=True))
            return dict(zip(outputs, results, strict=False)), variables | new if updated else {}  # frozen ones too

        specs = jax.tree.map(lambda x: x.sharding.spec, self.arguments)
        out_specs = jax.P(), specs[1] if updated else {}
        sharded = jax.shard_map(mesh_step, mesh=mesh, in_specs=specs, out_specs=out_specs, check_vma=False)
        self.function = jax.jit(sharded, donate_argnums=1 if updated else ())

    @cached_property
    def compiled(self) -> jax.stages.Compiled:
        """It refuses other shapes and shardings, where `function` would compile again in silence."""
        on_cpus = isinstance(self._mesh, jax.sharding.Mesh) and self._mesh.devices.flat[0].platform == "cpu"
        with cache.mended():
            return self.function.lower(*self.arguments).compile(_CPU_OPTIONS if on_cpus else None)

    def __call__(self, features: Mapping[str, Any], variables: DeviceArrays) -> tuple[DeviceArrays, DeviceArrays]:
        """Takes whole features, or this host's rows. Returns at once: the copy and the step join the devices' queue."""
        placed = {
            name: jax.make_array_from_process_local_data(whole.sharding, np.asarray(features[name]), whole.shape)
            for name, whole in self._features.items()
        }
        return self.compiled(placed, variables)
