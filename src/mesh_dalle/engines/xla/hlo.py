"""One device's part of a mesh graph as XLA's HLO, with its collectives. TensorFlow only translates."""

import functools
import itertools
import json
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from mesh_dalle.config.mesh import LARGEST_BFLOAT16_GROUP, MeshPlan
from mesh_dalle.models.ops.kernels import Kernel
from mesh_dalle.models.ops.splitting import Mesh
from mesh_dalle.runtime.compat import hlo_pb2, mtf, tf, tf2, xla_ops
from mesh_dalle.steps.placement import Features, Lowered, Placement

Build = Callable[[Placement, Features], Lowered]
_MARKER = "collective"
_SUMS = ("all-reduce", "reduce-scatter")


class Variable(NamedTuple):
    name: str
    shape: tuple[int, ...]
    axes: tuple[str | None, ...]  # the mesh axis that splits each dimension
    initializer: Callable[..., tf.Tensor]

    def first_value(self) -> np.ndarray:
        """Made on the host by TensorFlow's own kernels, since XLA's give other random numbers."""
        with tf.device("CPU:0"):
            return np.asarray(self.initializer(list(self.shape), dtype=tf.float32))


class Translation(NamedTuple):
    """The module takes (device number, *features, *variables) to (*outputs, *updated variables), all as slices."""

    module: bytes
    variables: list[Variable]
    outputs: list[str]
    updated: list[str]
    results: list[tf.TensorSpec]


class _Slice:
    """One device's part of a variable: an argument of the program, and a result that takes its place."""

    def __init__(self, variable: mtf.Variable, impl: "_ExportedMesh") -> None:
        self.before = self.after = tf.placeholder(variable.slice_dtype, impl.slice_shape(variable.shape))
        self.laid_out_tensor = impl.LaidOutTensor([self.before])

    def assign_to_slices(self, assign_fn: Any, values: list[tf.Tensor]) -> tf.Operation:
        assert assign_fn is mtf.assign_slice
        (self.after,) = values
        return tf.no_op()


class _ExportedMesh(mtf.simd_mesh_impl.SimdMeshImpl):
    """The TPU's mesh, without TPU operations."""

    LaidOutVariable = _Slice

    def __init__(self, plan: MeshPlan) -> None:
        super().__init__(plan.shape, plan.layout)
        self._pnum_tensor = tf.placeholder(tf.int32, [])

    def allreduce(self, x: Any, mesh_axes: Sequence[int], reduction: str) -> Any:
        mesh_axes = [axis for axis in mesh_axes if self.shape[axis].size > 1]
        if not mesh_axes or reduction != "SUM":
            return super().allreduce(x.to_laid_out_tensor(), mesh_axes, reduction)
        return self._collective("all-reduce", x, mesh_axes)

    def allconcat(self, x: Any, mesh_axis: int, concat_axis: int, stack: bool = False) -> Any:
        """Mesh-TensorFlow's own is an all-reduce of padded parts, which sends twice as much."""
        if stack or self.shape[mesh_axis].size == 1:
            return super().allconcat(x, mesh_axis, concat_axis, stack)
        return self._collective("all-gather", x, [mesh_axis], concat_axis)

    def allsplit(self, x: Any, mesh_axis: int, split_axis: int, which: Any = None) -> Any:
        """Of a sum that is still to be taken, each device receives only its own part."""
        is_pending = isinstance(x, mtf.LazyAllreduceSum) and mesh_axis in x.mesh_axes
        if not is_pending or which is not None or self.shape[mesh_axis].size == 1:
            return super().allsplit(x, mesh_axis, split_axis, which)
        part = self._collective("reduce-scatter", x.laid_out_input, [mesh_axis], split_axis)
        return self.allreduce(part, [axis for axis in x.mesh_axes if axis != mesh_axis], "SUM")

    def alltoall(self, x: Any, mesh_axis: int, split_axis: int, concat_axis: int) -> Any:
        parts = tf.stack(tf.split(x.to_laid_out_tensor().one_slice, self.shape[mesh_axis].size, split_axis))
        received = self._collective("all-to-all", self.LaidOutTensor([parts]), [mesh_axis], 0).one_slice
        return self.LaidOutTensor([tf.concat(tf.unstack(received), concat_axis)])

    def _collective(self, opcode: str, x: Any, mesh_axes: Sequence[int], *along: int) -> Any:
        part, groups = x.to_laid_out_tensor().one_slice, self._create_group_assignment(mesh_axes)
        is_sum, ways, shape = opcode in _SUMS, len(groups[0]), part.shape.as_list()
        for axis in along if opcode != "all-to-all" else ():
            shape[axis] = shape[axis] // ways if is_sum else shape[axis] * ways
        widen = is_sum and part.dtype == tf.bfloat16 and ways > LARGEST_BFLOAT16_GROUP
        term = tf.cast(part, tf.float32) if widen else part
        # Only a TPU build of TensorFlow can translate the real operation, so this stands in until the step is HLO.
        result = xla_ops.xla_custom_call([term], _MARKER, json.dumps([opcode, groups, along]), term.dtype, shape)
        return self.LaidOutTensor([tf.cast(result, part.dtype)])


def _restore_collectives(module: hlo_pb2.HloModuleProto) -> None:
    instructions = [instruction for computation in module.computations for instruction in computation.instructions]
    ids = itertools.count(max(part.id for part in module.computations) + 1)

    @functools.cache
    def adder(element_type: int) -> int:
        scalar, own = {"element_type": element_type, "layout": {}}, next(ids)
        x, y, total = range(own << 32, (own << 32) + 3)  # an instruction's id begins with its computation's
        parts = [
            {"id": x, "name": f"x.{x}", "opcode": "parameter", "shape": scalar},
            {"id": y, "name": f"y.{y}", "opcode": "parameter", "shape": scalar, "parameter_number": 1},
            {"id": total, "name": f"sum.{total}", "opcode": "add", "shape": scalar, "operand_ids": [x, y]},
        ]
        computation = hlo_pb2.HloComputationProto(id=own, name=f"add.{own}", instructions=parts, root_id=total)
        module.computations.insert(0, computation)  # ahead of its callers
        return own

    for marker in (instruction for instruction in instructions if instruction.custom_call_target == _MARKER):
        opcode, groups, along = json.loads(marker.backend_config)
        collective = hlo_pb2.HloInstructionProto(
            **{name: getattr(marker, name) for name in ("id", "name", "shape", "operand_ids")},
            opcode=opcode,
            dimensions=along,
            replica_groups=[{"replica_ids": group} for group in groups],
            called_computation_ids=[adder(marker.shape.element_type)] if opcode in _SUMS else [],
            # Inside `shard_map` the devices are partitions, not replicas. JAX's own collectives share this channel.
            channel_id=1,
            use_global_device_ids=opcode != "all-to-all",
        )
        marker.CopyFrom(collective)


def _forget_source_files(module: hlo_pb2.HloModuleProto) -> None:
    """Their paths would go into portable exports."""
    module.ClearField("stack_frame_index")
    for instruction in (instruction for computation in module.computations for instruction in computation.instructions):
        instruction.metadata.ClearField("source_file")
        instruction.metadata.ClearField("stack_frame_id")


class _Graph:
    """The TensorFlow graph of one device. Its variables are only placeholders, so it holds no values."""

    def __init__(self, mesh: Mesh, build: Build, features: Mapping[str, tf.TensorSpec]) -> None:
        self._initializers: dict[str, Callable[..., tf.Tensor]] = {}
        # As a function, where loops take the form that XLA can translate.
        self.function = tf.wrap_function(functools.partial(self._build, mesh, build, features), [], name="mesh")

    def _without_master(self, getter: object, name: str, initializer: Any, **_: object) -> SimpleNamespace:
        self._initializers[name] = initializer
        return SimpleNamespace(name=f"{name}:0")

    def _build(self, mesh: Mesh, build: Build, features: Mapping[str, tf.TensorSpec]) -> None:
        impl, axes = _ExportedMesh(mesh.plan), list(mesh.plan.axes)
        inputs = {name: tf.placeholder(spec.dtype, spec.shape) for name, spec in features.items()}
        self.arguments = [impl.pnum_tensor, *inputs.values()]
        with tf.variable_scope(tf.get_variable_scope(), custom_getter=self._without_master):
            lowering, self.outputs, _ = build(Placement(mesh, impl), inputs)
        self.variables, self.updated = [], {}
        for variable, part in lowering.variables.items():
            name, shape = variable.name, tuple(variable.shape.to_integer_list)
            split_by = tuple(None if axis is None else axes[axis] for axis in impl.tensor_layout(variable.shape))
            self.variables.append(Variable(name, shape, split_by, self._initializers[name]))
            self.arguments.append(part.before)
            if part.after is not part.before:
                self.updated[name] = part.after


def translate(
    plan: MeshPlan, build: Build, features: Mapping[str, tf.TensorSpec], attention: Kernel | None
) -> Translation:
    """`features` describes what one device is fed."""
    graph = _Graph(Mesh(plan, may_loop=True, fused_attention=attention), build, features)
    results = [*graph.outputs.values(), *graph.updated.values()]
    pruned = graph.function.prune(graph.arguments, results, name="step")

    def step(*arguments: tf.Tensor) -> list[tf.Tensor]:
        return pruned(*arguments)

    stages = tf2.function(step, jit_compile=True, autograph=False).experimental_get_compiler_ir(
        *(tf.TensorSpec(x.shape, x.dtype) for x in graph.arguments)
    )
    # Not as text, which leaves out the values of large constants and reads back with zeros in their place.
    module = hlo_pb2.HloModuleProto.FromString(stages("hlo_serialized"))
    _restore_collectives(module)
    _forget_source_files(module)
    specs = [tf.TensorSpec(x.shape, x.dtype) for x in results]
    return Translation(module.SerializeToString(), graph.variables, list(graph.outputs), list(graph.updated), specs)
