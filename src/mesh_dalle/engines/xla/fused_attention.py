"""Causal attention that never stores its scores: splash attention on a TPU, and cuDNN's on a GPU.

A kernel takes q, k and v as [batch, heads, positions, head size].
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from mesh_dalle.config.schema import Config, DalleConfig

Kernel = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]

SHORTEST = 512  # positions. The scores of fewer are small, and blocks would be mostly padding.
_BLOCKS = (512, 384, 256, 128)
_TOLERANCE = 0.03  # several times what bfloat16 costs


def splash(q: jax.Array, k: jax.Array, v: jax.Array, *, interpret: bool = False) -> jax.Array:
    from jax.experimental.pallas.ops.tpu import splash_attention as library

    _, heads, length, size = q.shape
    padded = length + -length % _BLOCKS[-1]  # at the end, where no real position sees it
    block = next(each for each in _BLOCKS if padded % each == 0)
    names = ("q", "kv", "kv_compute", "q_dkv", "kv_dkv", "kv_dkv_compute", "q_dq", "kv_dq")
    kernel = library.make_splash_mha_single_device(
        library.MultiHeadMask([library.CausalMask((padded, padded))] * heads),
        block_sizes=library.BlockSizes(**{f"block_{name}": block for name in names}),  # type: ignore[arg-type]
        interpret=interpret,
    )
    inputs = (jnp.pad(x, [(0, 0), (0, 0), (0, padded - length), (0, 0)]) for x in (q * size**-0.5, k, v))
    return jnp.asarray(jax.vmap(kernel)(*inputs))[:, :, :length]


def _by_jax(q: jax.Array, k: jax.Array, v: jax.Array, *, with_cudnn: bool) -> jax.Array:
    inputs = (x.swapaxes(1, 2) for x in (q, k, v))
    out = jax.nn.dot_product_attention(*inputs, is_causal=True, implementation="cudnn" if with_cudnn else "xla")
    return out.swapaxes(1, 2)


KERNELS: dict[str, Kernel] = {"tpu": splash, "gpu": partial(_by_jax, with_cudnn=True)}


def kernel_for(platform: str, config: Config) -> Kernel | None:
    """Neither has our dropout, and cuDNN's has no float32."""
    if not isinstance(config, DalleConfig) or not config.fused_attention or config.attention_dropout:
        return None
    is_of_use = "dense" in config.attention_kinds and config.sequence_length >= SHORTEST
    return KERNELS.get(platform) if is_of_use and (config.bf_16 or platform != "gpu") else None


def check(kernel: Kernel, config: Config, device: jax.Device) -> None:
    """Its result and gradients against plain attention's, at the job's length and head size. The plain one is large."""
    assert isinstance(config, DalleConfig)
    shape = 2, 2, config.sequence_length, config.n_embd // config.n_heads
    noise = np.random.default_rng(0).standard_normal([4, *shape], np.float32)
    rounded = noise.astype(jnp.bfloat16 if config.bf_16 else np.float32)

    def results(attend: Kernel, inputs: np.ndarray) -> np.ndarray:
        def both_ways(x: jax.Array) -> jax.Array:
            out, backward = jax.vjp(attend, *x[:3])
            return jnp.stack([out, *backward(x[3])])

        return np.asarray(jax.jit(both_ways)(jax.device_put(inputs, device)), np.float32).reshape(4, -1)

    found, expected = results(kernel, rounded), results(partial(_by_jax, with_cudnn=False), rounded.astype(np.float32))
    error = np.max(np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1))
    if not error <= _TOLERANCE:
        raise ArithmeticError(f"its results differ from plain attention's by {error:.0%}")
