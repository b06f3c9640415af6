"""Completes a config without its dataset or trained VAE. What is on this machine is read; the rest is assumed."""

from mesh_dalle import storage
from mesh_dalle.config.extent import Spelt
from mesh_dalle.config.loading import fit_to_dataset, fit_to_vae, replace, resized_for, vae_config_of
from mesh_dalle.config.schema import Config, DalleConfig, VaeConfig
from mesh_dalle.datasets.manifest import Manifest, read_manifest
from mesh_dalle.errors import UserError

_GPT2_VOCABULARY = 50_258
_USUAL_GRID = 16


def _local_manifest(config: Config) -> Manifest | None:
    path = config.dataset.train_path
    return None if storage.is_remote(path) else read_manifest(storage.absolute(path))


def _sized_vae(vae: VaeConfig, size: Spelt, assumed: dict[str, int]) -> VaeConfig:
    manifest = _local_manifest(vae)
    size = vae.dataset.image_size or size or (manifest.image_size if manifest else 0)
    size = size or assumed.setdefault("dataset.image_size", _USUAL_GRID * vae.downsampling)
    return fit_to_dataset(vae, size, bool(manifest and manifest.transparent))


def _vae_of(config: DalleConfig) -> VaeConfig:
    vae = vae_config_of(config) or vae_config_of(replace(config, {"vae_model": f"{config.vae_model}/config.json"}))
    if vae is None:
        raise UserError(
            f"vae_model: {config.vae_model} is neither a config nor a run on this machine. "
            "Name the VAE's config, or set image_grid and image_vocab_size."
        )
    return vae


def completed(config: Config) -> tuple[Config, dict[str, int]]:
    """With the keys that had to be assumed."""
    assumed: dict[str, int] = {}
    if isinstance(config, VaeConfig):
        return _sized_vae(config, 0, assumed), assumed
    if not (config.image_grid and config.image_vocab_size):
        vae = _sized_vae(_vae_of(config), config.dataset.image_size, assumed)
        config = fit_to_vae(config, resized_for(config, vae))
    if config.text_encoder and not config.text_encoder_shape:
        from mesh_dalle.models.pretrained import t5

        config = replace(config, {"text_encoder_shape": t5.read_shape(config.text_encoder).model_dump()})
    if not config.text_vocab_size:
        manifest = _local_manifest(config)
        tokenizer = manifest.tokenizer if manifest else None
        size = tokenizer.vocab_size if tokenizer else assumed.setdefault("text_vocab_size", _GPT2_VOCABULARY)
        config = replace(config, {"text_vocab_size": size})
    return config, assumed
