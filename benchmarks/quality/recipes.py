"""The settings that did best in each side's trials. Ours are keys of a config. The peer's are for `peer_side.py`."""

VAE_SHARE = 0.2  # of the time
TEMPERATURE = 0.9

_OURS = {"optimizer": "muon", "lr_decay": "cooldown", "lr_final_fraction": 0.02, "warmup_steps": 100}
RECIPES = {
    "mesh-dalle": {
        "vae": _OURS
        | {
            "n_channels": 1,
            "stack_factor": 4,
            "convblocks": [[2, 64, 1]],
            "quantizer": "fsq",
            "num_tokens": 8**6,
            "reconstruction_loss": "l1",
            "lr": 0.008,
        },
        "dalle": _OURS
        | {
            "n_embd": 96,
            "n_layers": 3,
            "n_heads": 3,
            "text_seq_len": 8,
            "positions": "rotary",
            "lr": 0.008,
            "weight_decay": 0.03,
        },
    },
    "peer": {
        "vae": {
            "stack": 4,
            "width": 64,
            "blocks": 2,
            "levels": [8] * 4,
            "codebooks": 1,
            "lr": 0.008,
            "weight_decay": 0,
            "compile": False,
            "batch": 32,
        },
        "dalle": {
            "sizes": {"dim": 96, "heads": 3, "depth": 3},
            "lr": 0.008,
            "weight_decay": 0.03,
            "compile": False,
            "batch": 32,
        },
    },
}
