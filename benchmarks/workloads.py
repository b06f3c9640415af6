"""The sizes that both sides are timed at. This file is also read in the peer's environment."""

WIDTH, HEADS, TEXT_VOCABULARY = 512, 4, 50_258
TRAINING = {
    "example": {"layers": 6, "text": 256, "grid": 4, "codes": 512, "batch": 8},
    "long": {"layers": 4, "text": 256, "grid": 32, "codes": 2048, "batch": 2},
}
SHORT_CAPTION = 32
SAMPLING = {"layers": 6, "text": 64, "grid": 16, "codes": 2048, "batch": 8}
GUIDANCE, TOP_K = 3.0, 1024
# The network of `vae_example`, on 64-pixel images.
VAE = {"size": 64, "stack": 2, "layers": 3, "channels": 96, "codes": 512, "batch": 32}
