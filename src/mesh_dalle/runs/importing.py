"""A diffusers `VQModel`, written as the export of a VAE."""

import uuid
from typing import Any

import numpy as np

from mesh_dalle.config.extent import Extent, Spelt
from mesh_dalle.config.loading import parse_config
from mesh_dalle.config.schema import NO_PATH, VaeConfig
from mesh_dalle.config.sizes import weight_shapes
from mesh_dalle.models.pretrained.files import ModelFiles, Named
from mesh_dalle.runs import exporting, history
from mesh_dalle.runs.info import Info, Preparation, format_version

# diffusers' own, for the keys that a config.json leaves out.
_DEFAULTS: dict[str, Any] = {
    "in_channels": 3,
    "out_channels": 3,
    "down_block_types": ["DownEncoderBlock2D"],
    "up_block_types": ["UpDecoderBlock2D"],
    "block_out_channels": [64],
    "layers_per_block": 1,
    "act_fn": "silu",
    "latent_channels": 3,
    "num_vq_embeddings": 256,
    "norm_num_groups": 32,
    "norm_type": "group",
    "mid_block_add_attention": True,
}
_OLDER_NAMES = {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"}


def find(name: str) -> ModelFiles:
    """The model itself, or the one inside a pipeline."""
    files = ModelFiles(name, "import-vae")
    return ModelFiles(name, "import-vae", "vqvae") if files.find("model_index.json") else files


def config_of(files: ModelFiles, name: str, image_size: Spelt, signed: bool | None) -> VaeConfig:
    keys = _DEFAULTS | files.config()
    widths = keys["block_out_channels"]
    levels = {
        f"{side}.{way}_blocks.{level}": (kind, plain)
        for side, way, plain in (("encoder", "down", "DownEncoderBlock2D"), ("decoder", "up", "UpDecoderBlock2D"))
        for level, kind in enumerate(keys[f"{way}_block_types"])
    }
    implemented = {"_class_name": ["VQModel"], "act_fn": ["silu"], "norm_type": ["group", "spatial"]}
    implemented |= {"out_channels": [keys["in_channels"]]}
    choices = {key: (keys.get(key), allowed) for key, allowed in implemented.items()}
    choices |= {name: (kind, [plain, f"Attn{plain}"]) for name, (kind, plain) in levels.items()}
    for key, (value, allowed) in choices.items():
        if value not in allowed:
            raise files.refusal(f"its {key} is {value}, and only {' or '.join(map(str, allowed))} is implemented.")
    if any(side % 2 ** (len(widths) - 1) for side in Extent.of(image_size)):
        raise files.refusal(f"--image-size must be a multiple of {2 ** (len(widths) - 1)}, by which it shrinks a side.")
    shape = {
        "latent_channels": keys["latent_channels"],
        "code_channels": keys.get("vq_embed_dim") or keys["latent_channels"],
        "norm_groups": keys["norm_num_groups"],
        "attention": keys["mid_block_add_attention"],
        "attending": [name for name, (kind, plain) in levels.items() if kind != plain],
        "spatial_norm": keys["norm_type"] == "spatial",
        # No key gives the range. This one was added for aMUSEd, whose pipeline feeds pixels from 0 to 1.
        "signed": not keys.get("lookup_from_codebook") if signed is None else signed,
    }
    ours = {
        "model_path": NO_PATH,
        "dataset": {"train_path": NO_PATH, "image_size": image_size},
        "train_steps": 1,
        "eval_batch_size": 8,
        "n_channels": keys["in_channels"],
        "num_tokens": keys["num_vq_embeddings"],
        "convblocks": [[keys["layers_per_block"], width, 2 if level else 1] for level, width in enumerate(widths)],
        "usage_weight": 0,
        "vqgan": shape,
    }
    config = parse_config(ours, f"the config of {name}")
    assert isinstance(config, VaeConfig)
    return config


def _weights(files: ModelFiles, config: VaeConfig) -> Named:
    def convert(ours: str) -> np.ndarray:
        _, layer, part = ours.split("/")
        if part == "codebook":
            return tensors["quantize.embedding.weight"].T
        for new, old in _OLDER_NAMES.items():
            layer = layer if f"{layer}.weight" in tensors else layer.replace(new, old)
        x = tensors[f"{layer}.{'bias' if part == 'bias' else 'weight'}"]
        return x[None, None] if x.ndim == 2 else x

    tensors, shapes = files.tensors("diffusion_pytorch_model"), weight_shapes(config)
    if len(tensors) > len(shapes):
        raise files.refusal(f"it has {len(tensors)} weights, and its config.json describes only {len(shapes)}.")
    return tensors.checked(shapes, convert)


def write(files: ModelFiles, config: VaeConfig, out: str) -> None:
    exporting.write_weights(out, 0, _weights(files, config), as_safetensors=False)
    history.write(out, config)
    facts = {"format_version": format_version(config, Preparation()), "architecture": config.architecture}
    Info(kind="export", run_id=uuid.uuid4().hex, dataset_fingerprint="").model_copy(update=facts).write(out)
