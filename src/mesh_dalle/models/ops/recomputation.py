"""Blocks that keep only their input for the backward pass, and run again there. Noise is a hash, so it repeats."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from mesh_dalle.models.ops import kernels
from mesh_dalle.models.ops.dimensions import BATCH
from mesh_dalle.runtime.compat import mtf, tf, xla_ops

Block = Callable[[mtf.Tensor], mtf.Tensor]
_SHORTEST_ROUND = 4  # of a loop's blocks. Within one, the next block's weights can be gathered while this one works.


class _Later(mtf.Operation):
    """Its inputs, once the first is there. Or the recomputation would merge with the forward pass, or run early."""

    def __init__(self, tensors: Sequence[mtf.Tensor]) -> None:
        super().__init__(list(tensors), name="later")
        self._outputs = [mtf.Tensor(self, x.shape, x.dtype, index=index) for index, x in enumerate(tensors)]

    def lower(self, lowering: mtf.Lowering) -> None:
        impl = lowering.mesh_impl(self)

        def together(*slices: tf.Tensor) -> tuple[tf.Tensor, ...]:
            if kernels.is_compiled(impl):
                return tuple(xla_ops.xla_optimization_barrier(slices))
            with tf.control_dependencies(slices[:1]):
                return tuple(map(tf.identity, slices))

        results = impl.slicewise(together, *(lowering.tensors[x] for x in self.inputs))
        for output, result in zip(self.outputs, results, strict=True):
            lowering.set_tensor_lowering(output, result)


class _Trace(NamedTuple):
    """A block's operations, which can be copied for other inputs."""

    operations: list[mtf.Operation]
    x: mtf.Tensor
    y: mtf.Tensor

    @classmethod
    def taken_out(cls, block: Block, x: mtf.Tensor) -> "_Trace":
        """Only its variables stay in the graph."""
        y, operations = x.graph.capture_operations(lambda: block(x))
        x.graph.operations[-len(operations) :] = [each for each in operations if isinstance(each, mtf.Variable)]
        return cls(operations, x, y)

    @property
    def weights(self) -> list[mtf.Tensor]:
        read = dict.fromkeys(x for operation in self.operations for x in operation.inputs)
        return [x for x in read if isinstance(x.operation, mtf.Variable)]

    def again(self, x: mtf.Tensor, weights: Sequence[mtf.Tensor]) -> tuple[mtf.Tensor, list[mtf.Operation]]:
        replaced = dict(zip([self.x, *self.weights], [x, *weights], strict=True))
        copies, copy_of = x.graph.clone_operations(self.operations, replaced)
        return copy_of[self.y], copies


def recomputed(block: Block, x: mtf.Tensor) -> mtf.Tensor:
    def gradient(
        all_inputs: list[mtf.Tensor],
        forward_operations: list[mtf.Operation],
        outputs: list[mtf.Tensor],
        output_grads: list[mtf.Tensor],
        **_: Any,
    ) -> list[mtf.Tensor | None]:
        trace = _Trace(forward_operations, x, outputs[0])
        held_back = [x, *(each for each in trace.weights if BATCH in each.shape.dimension_names)]  # gathered anew
        dy, *results = _Later([output_grads[0], *held_back]).outputs
        later = dict(zip(held_back, results, strict=True))
        y, copies = trace.again(later[x], [later.get(each, each) for each in trace.weights])
        return mtf.gradients([y], [later.get(each, each) for each in all_inputs], [dy], copies)

    return mtf.custom_gradient(block, gradient, [x])


def rounds_of(kinds: Sequence[str]) -> tuple[int, int]:
    """The blocks in a round, and how many rounds from the start are alike, or no blocks if none repeats."""
    for size in range(_SHORTEST_ROUND, len(kinds) // 2 + 1):
        rounds = [kinds[start : start + size] for start in range(0, len(kinds) + 1, size)]
        if (alike := next(number for number, each in enumerate(rounds) if each != rounds[0])) > 1:
            return size, alike
    return 0, 0


def _taken(stack: mtf.Tensor, index: mtf.Tensor) -> mtf.Tensor:
    return kernels.apply(tf.gather, [stack, index], stack.shape.dims[1:])


@kernels.on_slices
def _with_entry(stack: tf.Tensor, index: tf.Tensor, entry: tf.Tensor) -> tf.Tensor:
    return xla_ops.xla_dynamic_update_slice(stack, entry[None], tf.stack([index, *[0] * entry.shape.rank]))


def _loop(
    rounds: int, body: Callable[..., list[mtf.Tensor]], x: mtf.Tensor, stacks: list[mtf.Tensor]
) -> list[mtf.Tensor]:
    """`body(count, x)` gives an index, the next `x`, and what each stack is to hold at that index."""

    def step(count: mtf.Tensor, x: mtf.Tensor, *stacks: mtf.Tensor) -> list[mtf.Tensor]:
        index, x, *entries = body(count, x)
        return [count + 1, x, *(_with_entry(stack, index, entry) for stack, entry in zip(stacks, entries, strict=True))]

    start = [mtf.constant(x.mesh, 0, dtype=tf.int32), x, *stacks]
    return mtf.WhileLoopOperation(lambda count, *_: mtf.less(count, rounds), step, start).outputs[1:]


def looped(blocks: Sequence[Block], size: int, x: mtf.Tensor) -> mtf.Tensor:
    """`recomputed` for each, as a loop over rounds of `size`. Blocks at one place in a round differ only in weights."""
    traces, rounds = [_Trace.taken_out(block, x) for block in blocks], len(blocks) // size
    alike = [zip(*(trace.weights for trace in traces[place::size]), strict=True) for place in range(size)]
    stacks = [[mtf.stack(list(weights), "round") for weights in each] for each in alike]
    every_stack = [stack for each in stacks for stack in each]

    def forward(index: mtf.Tensor, x: mtf.Tensor) -> list[mtf.Tensor]:
        inputs = []
        for trace, own in zip(traces, stacks, strict=False):
            inputs.append(x)
            x, _ = trace.again(x, [_taken(stack, index) for stack in own])
        return [index, x, *inputs]

    def all_rounds(*_: mtf.Tensor) -> tuple[mtf.Tensor, ...]:
        empty = mtf.zeros(x.mesh, [mtf.Dimension("round", rounds), *x.shape.dims], x.dtype)
        return tuple(_loop(rounds, forward, x, [empty] * size))

    def gradient(outputs: list[mtf.Tensor], output_grads: list[mtf.Tensor], **_: Any) -> list[mtf.Tensor]:
        def backward(count: mtf.Tensor, dx: mtf.Tensor) -> list[mtf.Tensor]:
            index, found = rounds - 1 - count, list[mtf.Tensor]()
            for trace, own, inputs in reversed(list(zip(traces, stacks, outputs[1:], strict=False))):
                (dy, x), weights = _Later([dx, _taken(inputs, index)]).outputs, [_taken(each, index) for each in own]
                y, copies = trace.again(x, weights)
                dx, *found[:0] = mtf.gradients([y], [x, *weights], [dy], copies)
            return [index, dx, *found]

        return _loop(rounds, backward, output_grads[0], list(map(mtf.zeros_like, every_stack)))

    return mtf.custom_gradient(all_rounds, gradient, [x, *every_stack])[0]
