"""Each side's settings, from its trials. Ours are keys of a config, and the peer's are for `peer_side.py`."""

VAE_SHARE = 0.2  # of the time
TEMPERATURE = 0.9

_OURS = {"optimizer": "muon", "lr_decay": "cooldown", "lr_final_fraction": 0.02, "warmup_steps": 100}
_OUR_VAE = {"n_channels": 1, "stack_factor": 4, "convblocks": [[2, 96, 1]], "quantizer": "fsq", "num_tokens": 8**6}
_OUR_DALLE = {"n_embd": 128, "n_layers": 4, "n_heads": 4, "text_seq_len": 8, "positions": "rotary"}
_PEERS_VAE = {"stack": 4, "width": 64, "blocks": 2, "levels": [8, 5, 5, 5], "codebooks": 1}
RECIPES = {
    "mesh-dalle": {
        "vae": _OURS | _OUR_VAE | {"reconstruction_loss": "l1", "lr": 0.008},
        "dalle": _OURS | _OUR_DALLE | {"lr": 0.006, "weight_decay": 0.03},
    },
    "peer": {
        "vae": _PEERS_VAE | {"lr": 0.008, "weight_decay": 0},
        "dalle": {"sizes": {"dim": 96, "heads": 3, "depth": 3}, "lr": 0.008, "weight_decay": 0.03},
    },
}
