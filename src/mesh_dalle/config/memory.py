"""What a training step holds on one device, by arithmetic: a true lower bound, and an estimate.

The bound is what exists together when the loss is taken, even with `recompute_grad`. The estimate adds the gradients,
and each result of a matmul or convolution that the backward pass reads. It takes element-wise work to be fused.
"""

import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from mesh_dalle.config import sizes
from mesh_dalle.config.loading import replace
from mesh_dalle.config.mesh import MeshPlan, choose_mesh
from mesh_dalle.config.networks import describe
from mesh_dalle.config.networks.layers import Layers
from mesh_dalle.config.schema import Config
from mesh_dalle.errors import UserError
from mesh_dalle.runtime.console import warn

GIB = 2**30


class Activations(NamedTuple):
    """Bytes for one example."""

    between_blocks: int
    inside_blocks: int
    inside_the_largest_block: int
    logits: int
    copies_of_the_logits: int
    image_logits: int  # the only ones that are certain: training computes none past the longest caption
    largest_layer: int


class Memory(NamedTuple):
    state: int
    least: int
    estimate: int


def activations(config: Config, plan: MeshPlan) -> Activations:
    model, width = describe(config), 2 if config.bf_16 else 4

    def sizes_in(network: Layers) -> list[list[int]]:
        return [[width * plan.slice_size(shape) for shape in block] for block in network.results]

    blocks = sizes_in(model.networks[0])
    insides = [sum(block[:-1]) for block in blocks]
    beside = sum(network.kept * sum(block) for network in model.networks[1:] for block in sizes_in(network))
    logits = [model.logit_bytes * plan.slice_size(shape) for shape in model.logits]
    return Activations(
        between_blocks=sum(block[-1] for block in blocks),
        inside_blocks=sum(insides) + beside,
        inside_the_largest_block=max(insides) + beside,
        logits=sum(logits),
        copies_of_the_logits=model.logit_copies,
        image_logits=logits[0],
        largest_layer=max(map(max, blocks)),
    )


def _gathered_bytes(config: Config, plan: MeshPlan) -> int:
    if not config.split_weights:
        return 0
    outside, *blocks = sizes.gathered(config, plan)
    passing = sum(outside) + 2 * max(map(sum, blocks), default=0)  # one block's, and the next one's on their way
    # A loop over the blocks stacks a copy of the device's parts. Without recomputation, all stay gathered.
    return passing + (4 * sizes.parameters(config, plan) if config.recompute_grad else sum(x.weights for x in blocks))


def memory(config: Config, plan: MeshPlan) -> Memory:
    each, state, microbatches = activations(config, plan), sizes.state_bytes(config, plan), plan.microbatches(config)
    examples = config.train_batch_size // plan.ways("batch_dim") // microbatches
    gradients = 4 * sizes.parameters(config, plan) * (2 if microbatches > 1 else 1)  # a microbatch's, and their sum
    kept = each.between_blocks + (each.inside_the_largest_block if config.recompute_grad else each.inside_blocks)
    passing = each.copies_of_the_logits * each.logits + 2 * each.largest_layer  # a layer's gradient in, and out
    least = state + examples * (each.between_blocks + each.image_logits)
    working = max(examples * (kept + passing) + _gathered_bytes(config, plan), sizes.muon_cost(config, plan).bytes_held)
    return Memory(state, least, state + gradients + working)


def as_flags(changes: Mapping[str, Any]) -> list[str]:
    texts = {key: value if isinstance(value, str) else json.dumps(value) for key, value in changes.items()}
    return [word for key, text in texts.items() for word in ("--set", f"{key}={text}")]


def in_microbatches(config: Config, examples: int) -> dict[str, Any]:
    """The keys for that many examples at a time on a device."""
    return {"tokens_per_mb_per_replica": examples * max(1, config.sequence_length)}


def _savings(config: Config, plan: MeshPlan, *, can_split: bool) -> Iterator[tuple[dict[str, Any], str]]:
    yield {"bf_16": True}, "halves the activations, and their precision"
    yield {"recompute_grad": True}, "keeps only the input of each block"
    yield {"split_optimizer_state": True}, "divides the optimizer's state among the devices"
    yield {"split_weights": True, "recompute_grad": True}, "divides the weights too, and gathers a block's at a time"
    yield {"optimizer": "adafactor", "beta_1": 0, "lr": 0.01}, "trains another way, without Adam's two moments"
    yield {"ema_decay": 0}, "gives up the weights' moving average"
    if can_split:
        ways = 2 * plan.ways("heads")
        yield {"mesh_shape": f"data:{plan.devices // ways},model:{ways}", "layout": None}, "splits the weights further"


def advice(config: Config, plan: MeshPlan, capacity: int, *, can_split: bool = True) -> list[str]:
    """Changes that are valid and save memory, the most first."""
    before, helpful = memory(config, plan).estimate, []
    examples = config.train_batch_size // plan.ways("batch_dim") // plan.microbatches(config)
    fewer = [in_microbatches(config, examples >> halvings) for halvings in range(1, examples.bit_length())]
    enough = [keys for keys in fewer if memory(replace(config, keys), plan).estimate <= capacity] or fewer[-1:]
    microbatches = [(keys, "takes fewer examples at a time") for keys in enough[:1]]
    for changes, effect in (*microbatches, *_savings(config, plan, can_split=can_split)):
        try:
            changed = replace(config, changes)
            after = memory(changed, choose_mesh(changed, plan.devices)).estimate
        except UserError:
            continue
        if after < 0.99 * before:
            helpful.append((after, f"{' '.join(as_flags(changes))} {effect}: about {after / GIB:,.1f} GiB"))
    smaller = describe(config).size_keys
    return [*(tip for _, tip in sorted(helpful)), f"more memory, or a smaller train_batch_size, {smaller}"]


def check_fits(
    config: Config, plan: MeshPlan, needed: Memory, capacity: int, where: str, *, can_split: bool = True
) -> None:
    """Refuses only by the bound. The estimate may be wrong either way, so it warns."""
    if needed.estimate <= capacity:
        return
    tips = "\n  ".join(["These would help:", *advice(config, plan, capacity, can_split=can_split)])
    has = f"{where} has {capacity / GIB:,.1f}. {tips}"
    if needed.least > capacity:
        raise UserError(f"Training needs at least {needed.least / GIB:,.1f} GiB, and {has}")
    warn(f"training may need about {needed.estimate / GIB:,.1f} GiB, and {has}")
