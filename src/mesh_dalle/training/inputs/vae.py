"""A VAE's inputs."""

import itertools

from mesh_dalle.config.loading import fit_to_dataset
from mesh_dalle.config.schema import VaeConfig
from mesh_dalle.datasets.splits import SplitFiles
from mesh_dalle.engines.interface import Engine
from mesh_dalle.errors import UserError
from mesh_dalle.models.pretrained import resnet
from mesh_dalle.runs import checkpoints
from mesh_dalle.runs.checkpoints import Checkpoint
from mesh_dalle.runs.stored_model import StoredModel
from mesh_dalle.training.assessment import Reconstructions, Sheets
from mesh_dalle.training.inputs.common import Inputs


class VaeInputs(Inputs):
    config: VaeConfig

    def _complete(self, config: VaeConfig) -> VaeConfig:
        manifest = self.splits.train.manifest
        if not manifest and not config.dataset.image_size:
            raise UserError("dataset.image_size: missing, and the data has no manifest to give it. Add it.")
        return fit_to_dataset(config, manifest.image_size if manifest else 0, bool(manifest and manifest.transparent))

    def first_weights(self) -> Checkpoint | None:
        source = self.init_from.checkpoint if self.init_from else None
        if not self.config.perceptual_weight and not (source and self.config.discriminator_weight):
            return source
        pretrained = resnet.read_weights(self.config.perceptual_model) if self.config.perceptual_weight else ()
        return checkpoints.temporary(0, itertools.chain(source.weights() if source else (), pretrained))

    def sheets(self, model: StoredModel, engine: Engine, split: SplitFiles, images: SplitFiles) -> Sheets:
        return Reconstructions(split)
