"""The trainer's own step, lowered for a TPU mesh and written as XLA's HLO. It needs no TPU."""

import functools
import itertools
import json
from collections.abc import Sequence
from typing import Any

from mesh_dalle.compat import exporting, hlo_pb2, mtf, tf, tf2, xla_ops
from mesh_dalle.config.mesh import MeshPlan
from mesh_dalle.config.schema import Config, VaeConfig
from mesh_dalle.training.mesh import feeds_slices
from mesh_dalle.training.step import Placement, training_step

_MARKER = "sum_across_replicas"


def _marked_sum(x: tf.Tensor, groups: list[list[int]]) -> tf.Tensor:
    """Only a TPU build of TensorFlow can compile the real operation, so this stands in until the step is HLO."""
    return xla_ops.xla_custom_call([x], _MARKER, json.dumps(groups), x.dtype, x.shape)


def _restore_sums(module: hlo_pb2.HloModuleProto) -> None:
    instructions = [instruction for computation in module.computations for instruction in computation.instructions]
    ids = itertools.count(max(part.id for part in (*instructions, *module.computations)) + 1)

    @functools.cache
    def adder(element_type: int) -> int:
        scalar, (x, y, total, own) = {"element_type": element_type, "layout": {}}, itertools.islice(ids, 4)
        parts = [
            {"id": x, "name": f"x.{x}", "opcode": "parameter", "shape": scalar},
            {"id": y, "name": f"y.{y}", "opcode": "parameter", "shape": scalar, "parameter_number": 1},
            {"id": total, "name": f"sum.{total}", "opcode": "add", "shape": scalar, "operand_ids": [x, y]},
        ]
        computation = hlo_pb2.HloComputationProto(id=own, name=f"add.{own}", instructions=parts, root_id=total)
        module.computations.insert(0, computation)  # ahead of its callers
        return own

    for marker in (instruction for instruction in instructions if instruction.custom_call_target == _MARKER):
        kept = {name: getattr(marker, name) for name in ("id", "name", "shape", "operand_ids")}
        groups = [{"replica_ids": group} for group in json.loads(marker.backend_config)]
        calls = [adder(marker.shape.element_type)]
        marker.CopyFrom(
            hlo_pb2.HloInstructionProto(
                opcode="all-reduce", replica_groups=groups, called_computation_ids=calls, **kept
            )
        )


class _Slice:
    """One device's part of a variable: an argument of the program, and a result that takes its place."""

    def __init__(self, variable: mtf.Variable, impl: "_OfflineMesh") -> None:
        self.variable = variable
        self.before = self.after = tf.placeholder(variable.slice_dtype, impl.slice_shape(variable.shape))
        self.laid_out_tensor = impl.LaidOutTensor([self.before])

    def assign_to_slices(self, assign_fn: Any, values: list[tf.Tensor]) -> tf.Operation:
        assert assign_fn is mtf.assign_slice
        (self.after,) = values
        return tf.no_op()


class _OfflineMesh(mtf.simd_mesh_impl.SimdMeshImpl):
    LaidOutVariable = _Slice

    def __init__(self, plan: MeshPlan) -> None:
        super().__init__(plan.shape, plan.layout)
        self._pnum_tensor = tf.placeholder(tf.int32, [])


def _features(config: Config, plan: MeshPlan) -> dict[str, tf.Tensor]:
    size = config.train_batch_size // (plan.devices if feeds_slices(config, plan) else 1)
    if isinstance(config, VaeConfig):
        return {"image": tf.placeholder(tf.uint8, [size, *[config.dataset.image_size] * 2, config.n_channels])}
    lengths = {"text": config.text_seq_len, "tokens": config.image_grid**2}
    return {name: tf.placeholder(tf.int32, [size, length]) for name, length in lengths.items()}


def _to_hlo(graph: tf.Graph, arguments: Sequence[tf.Tensor], results: Sequence[tf.Tensor]) -> hlo_pb2.HloModuleProto:
    definition = tf.graph_util.extract_sub_graph(graph.as_graph_def(), [x.op.name for x in (*arguments, *results)])
    for node in definition.node:
        node.device = ""
    with tf2.__internal__.eager_context.eager_mode():
        imported = tf.wrap_function(lambda: tf.import_graph_def(definition, name=""), [])
        step = imported.prune([x.name for x in arguments], [x.name for x in results])
        function = tf2.function(lambda *values: step(*values), jit_compile=True, autograph=False)
        stages = function.experimental_get_compiler_ir(*(tf.TensorSpec(x.shape, x.dtype) for x in arguments))
        # Not as text, which leaves out the values of large constants and reads back with zeros in their place.
        return hlo_pb2.HloModuleProto.FromString(stages("hlo_serialized"))


class OfflineStep:
    """Its program takes (device number, step, *features, *slices) to (*outputs, *new slices)."""

    def __init__(self, config: Config, plan: MeshPlan) -> None:
        self._graph = tf.Graph()
        with self._graph.as_default(), exporting(_marked_sum):
            self.impl = _OfflineMesh(plan)
            features, step = _features(config, plan), tf.placeholder(tf.int32, [])
            placement = Placement(mtf.Mesh(mtf.Graph(), "mesh"), self.impl)
            lowering, self.outputs, _ = training_step(config, placement, plan.microbatches(config), features, step)
        self.slices: list[_Slice] = list(lowering.variables.values())
        self._inputs = [self.impl.pnum_tensor, step, *features.values()]

    def program(self) -> bytes:
        arguments = [*self._inputs, *(part.before for part in self.slices)]
        results = [*self.outputs.values(), *(part.after for part in self.slices)]
        module = _to_hlo(self._graph, arguments, results)
        _restore_sums(module)
        for index in range(len(self.slices)):  # a variable is updated where it lies, so it must not count twice
            place = {"output_shape_index": [len(self.outputs) + index], "parameter_number": len(self._inputs) + index}
            module.input_output_alias.entries.add(kind="MAY_ALIAS", **place)
        return module.SerializeToString()
