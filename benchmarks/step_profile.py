"""Where a float32 training step's time goes: python -m benchmarks.step_profile"""

import re
from collections import Counter
from typing import Any

from benchmarks import commands, ours, workloads

KINDS = {  # by TensorFlow's name for the operation; the first match counts
    "Attention's products": "BatchMatMul",
    "Weights' products": "MatMul",
    "Softmax and exponentials": "Softmax|Exp$",
    "Adam": "ApplyAdam",
    "Copies: slices, pads, transposes": "Slice|Pad|Transpose|Concat|Split|Gather|Segment",
    "Other element-wise work and sums": "",
}


def _kind(node: Any) -> str:
    operation = node.timeline_label.partition(" = ")[2].partition("(")[0]
    return next(kind for kind, pattern in KINDS.items() if re.search(pattern, operation))


def _seconds_by_kind(nodes: list[Any]) -> Counter:
    """Operations that run at the same time share it equally, so that the kinds add up to the step."""
    events = [(node.all_start_micros, 1, _kind(node)) for node in nodes]
    events += [(node.all_start_micros + node.all_end_rel_micros, -1, _kind(node)) for node in nodes]
    seconds, running, last = Counter(), Counter(), 0
    for micros, change, kind in sorted(events):
        active = +running
        for other, count in active.items():
            seconds[other] += (micros - last) / 1e6 * count / active.total()
        running[kind] += change
        last = micros
    return seconds


def fastest_step(shape: dict[str, int]) -> Counter:
    _, steps = ours.traced_steps(ours.transformer_config(shape, bf_16=False), ours.random_tokens(shape), 5)
    return min(map(_seconds_by_kind, steps), key=Counter.total)


if __name__ == "__main__":
    steps = [fastest_step(shape) for shape in workloads.TRAINING.values()]
    commands.print_header("Operations", *(f"`{name}`" for name in workloads.TRAINING))
    for kind in KINDS:
        commands.print_row(kind, *(f"{step[kind]:.2f} s, {step[kind] / step.total():.0%}" for step in steps))
