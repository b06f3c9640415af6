"""The useful arithmetic in a training step: what utilisation is measured against.

A multiply-add is 2 FLOPs, and the backward pass costs twice the forward one. Recomputation, lookups, element-wise
work and masked attention scores are not counted.
"""

from mesh_dalle.config.schema import AttentionKind, Config, DalleConfig, VaeConfig
from mesh_dalle.config.side_networks import discriminator_layers, perceptual_layers, text_encoder_matrices
from mesh_dalle.config.sizes import convolutions


def attended_pairs(kind: AttentionKind, text: int, grid: int, conv_kernel: int) -> float:
    """Query-key pairs in one head of one layer."""
    cells, half = grid * grid, conv_kernel // 2
    image_keys = {"dense": cells / 2, "row": grid + 1, "column": grid / 2, "conv": half * conv_kernel + half + 1}
    return text * text / 2 + cells * (text + min(image_keys[kind], cells / 2))


def _transformer_multiplies(config: DalleConfig, longest_caption: int | None) -> float:
    width, text, grid = config.n_embd, config.text_seq_len, config.image_grid
    blocks = 12 * config.sequence_length * width**2 * config.n_layers
    text_logits = config.predicted_text_positions(longest_caption) * config.predicted_text_ids
    outputs = width * (text_logits + grid**2 * config.image_vocab_size)
    pairs = sum(attended_pairs(kind, text, grid, config.conv_kernel) for kind in config.attention_kinds)
    return blocks + outputs + 2 * width * pairs


def _vae_multiplies(config: VaeConfig) -> float:
    from_codes = config.image_grid**2 * config.latent_channels * config.code_width
    return from_codes + sum(layer.multiplies for layer in convolutions(config))


def model_flops(config: Config, longest_caption: int | None = None) -> float:
    """FLOPs of one step on the whole batch."""
    if isinstance(config, VaeConfig):
        # The perceptual network sees both pictures, and passes one gradient back. The discriminator learns from both,
        # and then does as the perceptual network does for one.
        multiplies = 3 * (_vae_multiplies(config) + sum(layer.multiplies for layer in perceptual_layers(config)))
        multiplies += 8 * sum(layer.multiplies for layer in discriminator_layers(config))
    else:
        multiplies = 3 * _transformer_multiplies(config, longest_caption)
        multiplies += config.text_seq_len * text_encoder_matrices(config)
    return 2.0 * config.train_batch_size * multiplies
