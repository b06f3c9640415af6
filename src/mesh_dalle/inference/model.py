"""The Python API: a trained model, loaded once, on NumPy arrays."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from mesh_dalle.compat import short_errors
from mesh_dalle.config.sampling import Sampling
from mesh_dalle.config.schema import DalleConfig
from mesh_dalle.errors import UserError
from mesh_dalle.training import drawing
from mesh_dalle.training.cluster import Cluster, gpus
from mesh_dalle.training.estimators import Progress
from mesh_dalle.training.inputs import check_visible
from mesh_dalle.training.mesh import job_for_stored
from mesh_dalle.training.predictor import Predictor
from mesh_dalle.training.stored import StoredModel


class Pictures(NamedTuple):
    images: np.ndarray
    scores: np.ndarray


def _checked(array: np.ndarray, what: str, shape: list[int], limit: int) -> np.ndarray:
    array = np.asarray(array)
    if list(array.shape[1:]) != shape or not len(array) or array.dtype.kind not in "iu":
        raise UserError(f"{what} must be integers of shape {['N', *shape]}, not {array.dtype} {list(array.shape)}.")
    if array.min() < 0 or array.max() >= limit:
        raise UserError(f"{what} must lie from 0 to {limit - 1}, not from {array.min()} to {array.max()}.")
    return array


class Model:
    """A run or an export of either kind. A VAE has `encode` and `decode`; a DALL-E model has `generate` as well."""

    def __init__(self, stored: StoredModel, cluster: Cluster, settings: Mapping[str, Any] = {}) -> None:
        check_visible(cluster, {"the run": stored.folder})
        self._stored, vae = stored, stored.vae_config
        self._predictor = Predictor(job_for_stored(stored.config, cluster, settings), stored.checkpoint)
        self._vae = self._predictor if stored.vae is stored else drawing.vae_predictor(stored, cluster)
        self.step = stored.step
        self.image_size, self.channels = vae.dataset.image_size, vae.n_channels
        self.grid, self.codes = vae.image_grid, vae.num_tokens

    def encode(self, images: np.ndarray) -> np.ndarray:
        """uint8 [N, image_size, image_size, channels] to int32 [N, grid, grid]."""
        images = _checked(images, "images", [self.image_size, self.image_size, self.channels], 256)
        with short_errors():
            return self._vae("encode", {"image": images.astype(np.uint8)})["tokens"]

    def decode(self, tokens: np.ndarray) -> np.ndarray:
        """The other way."""
        tokens = _checked(tokens, "tokens", [self.grid, self.grid], self.codes)
        with short_errors():
            return self._vae("decode", {"tokens": tokens.astype(np.int32)})["image"].astype(np.uint8)

    def generate(
        self,
        prompts: str | Sequence[str],
        n: int = 1,
        *,
        prime: np.ndarray | None = None,
        prime_rows: int | None = None,
        **sampling: Any,
    ) -> np.ndarray:
        """uint8 [prompts x n, image_size, image_size, channels], a prompt's pictures together.

        `sampling` takes seed, guidance, temperature, top_k, top_p and best_of. `prime` is one image whose first
        `prime_rows` rows of tokens, half of them by default, every picture keeps.
        """
        prompts = [prompts] if isinstance(prompts, str) else prompts
        return self.draw(prompts, Sampling(n, **sampling), prime, prime_rows).images

    def draw(
        self,
        prompts: Sequence[str],
        sampling: Sampling,
        prime: np.ndarray | None = None,
        prime_rows: int | None = None,
        advance: Progress = lambda _: None,
    ) -> Pictures:
        """`generate`, with progress and the scores that `best_of` ranks by."""
        if not isinstance(self._stored.config, DalleConfig):
            raise UserError(f"{self._stored.folder} is a VAE, which knows no text. Give a DALL-E run or export.")
        if prime_rows is not None and (prime is None or not 0 < prime_rows <= self.grid):
            raise UserError(f"prime_rows needs an image to prime with, and must lie from 1 to {self.grid}.")
        top = None if prime is None else self.encode(np.asarray(prime)[None])[0, : prime_rows or self.grid // 2]
        with short_errors():
            drawn = drawing.draw_tokens(self._predictor, self._stored.tokenizer, prompts, sampling, top, advance)
        return Pictures(self.decode(drawn.tokens), drawn.scores)

    def close(self) -> None:
        """Frees the loaded graphs. A later call loads them again."""
        self._predictor.close()
        self._vae.close()


def load(path: str | os.PathLike[str], *, gpu_ids: Sequence[str] = (), **settings: Any) -> Model:
    """Opens a run or an export. `settings` are config keys about hardware: predict_batch_size, bf_16, mesh_shape."""
    return Model(StoredModel.open(os.fspath(path)), gpus(gpu_ids) if gpu_ids else Cluster(), settings)
