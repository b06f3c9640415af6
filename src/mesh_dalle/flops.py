"""The useful arithmetic in a training step: what utilisation is measured against.

A multiply-add is 2 FLOPs, and the backward pass costs twice the forward one. Recomputation, lookups, element-wise
work and masked attention scores are not counted.
"""

from mesh_dalle.config.schema import AttentionKind, Config, DalleConfig, VaeConfig

BOTTLENECK_CODE_WIDTH = 128


def attended_pairs(kind: AttentionKind, text: int, grid: int, conv_kernel: int) -> float:
    """Query-key pairs in one head of one layer."""
    cells, half = grid * grid, conv_kernel // 2
    image_keys = {"dense": cells / 2, "row": grid + 1, "column": grid / 2, "conv": half * conv_kernel + half + 1}
    return text * text / 2 + cells * (text + min(image_keys[kind], cells / 2))


def _transformer_multiplies(config: DalleConfig) -> float:
    width, text, grid = config.n_embd, config.text_seq_len, config.image_grid
    blocks = 12 * config.sequence_length * width**2 * config.n_layers
    outputs = width * (text * config.text_vocab_size + grid**2 * config.image_vocab_size)
    pairs = sum(attended_pairs(kind, text, grid, config.conv_kernel) for kind in config.attention_kinds)
    return blocks + outputs + 2 * width * pairs


def _vae_multiplies(config: VaeConfig) -> float:
    side, pixels = config.dataset.image_size // config.stack_factor, config.n_channels * config.stack_factor**2
    outputs = pixels * (2 if config.reconstruction_loss == "logit_laplace" else 1)
    widths = [width for _, width, _ in config.convblocks]
    if config.block_type == "residual":
        total = 0.0
        for index, (layers, width, stride) in enumerate(config.convblocks):
            side //= stride
            resampling = (1 if stride == 1 else 2 * stride) ** 2 * (
                2 * widths[index - 1] if index else pixels + outputs
            )
            total += side**2 * width * (resampling + 2 * (layers - 1) * 10 * width)
        return total + side**2 * widths[-1] * (2 * config.num_tokens + 10 * widths[-1])

    total = side**2 * widths[0] * (49 * pixels + outputs)
    before_encoder, before_decoder = [widths[0], *widths], [*widths[1:], BOTTLENECK_CODE_WIDTH]
    for (layers, width, stride), encoder, decoder in zip(
        config.convblocks, before_encoder, before_decoder, strict=False
    ):
        side //= stride
        inner = width // 4
        for _ in range(layers - 1):
            skips = sum(before * width for before in (encoder, decoder) if before != width)
            total += side**2 * (skips + inner * (9 * encoder + decoder + 36 * inner + 10 * width))
            encoder = decoder = width
    return total + side**2 * config.num_tokens * (widths[-1] + BOTTLENECK_CODE_WIDTH)


def model_flops(config: Config) -> float:
    """FLOPs of one step on the whole batch."""
    multiplies = _vae_multiplies(config) if isinstance(config, VaeConfig) else _transformer_multiplies(config)
    return 6.0 * config.train_batch_size * multiplies
