"""The Python API: a trained model, loaded once, on NumPy arrays."""

import importlib
import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields
from typing import Annotated, Any

import numpy as np
from pydantic import Field, SkipValidation

from mesh_dalle import storage
from mesh_dalle.config.arguments import Count, Path, Switch, Texts, listed, public
from mesh_dalle.config.loading import Keywords
from mesh_dalle.config.quality import Quality
from mesh_dalle.config.sampling import Sampling
from mesh_dalle.config.validation import must_be
from mesh_dalle.datasets.manifest import Split
from mesh_dalle.datasets.sheets import save_if_possible
from mesh_dalle.engines import choice
from mesh_dalle.engines.interface import Engine, Progress
from mesh_dalle.errors import UserError
from mesh_dalle.inference import arrays, captions, drawing, editing, evaluation
from mesh_dalle.inference import portable as portable_export
from mesh_dalle.inference.arrays import Picture
from mesh_dalle.inference.drawing import Pictures, Request
from mesh_dalle.inference.editing import Kept
from mesh_dalle.inference.judges import PromptJudge
from mesh_dalle.runs import export_folder, exporting
from mesh_dalle.runs.stored_model import StoredDalle, StoredModel
from mesh_dalle.runtime import stack
from mesh_dalle.runtime.console import collected_warnings
from mesh_dalle.training.assessment import vae_runner


class Model:
    """A run or an export of either kind. A VAE has `encode` and `decode`; a DALL-E model has `generate` as well."""

    def __init__(self, source: StoredModel, engine: Engine, settings: Mapping[str, Any] = {}) -> None:
        engine.processes.check_same({"The run": source.info.run_id, "Its step": source.step})
        self._source, vae = source, source.vae.config
        self._runner = engine.runner(engine.job_for_stored(source.config, settings), source.checkpoint)
        self._vae = self._runner if source.vae is source else vae_runner(source, engine)
        self._engine, self._settings, self._judges = engine, settings, dict[str, PromptJudge]()
        self.step = source.step
        self.image_size, self.channels = vae.dataset.image_size, vae.n_channels
        self.height, self.width = vae.dataset.size
        self.grid, self.codes = vae.image_grid, vae.num_tokens

    @public()
    def encode(self, images: SkipValidation[Picture | Sequence[Picture]]) -> np.ndarray:
        """int32 [N, rows, columns], from paths or PIL images of any size, or uint8 [N, height, width, channels]."""
        pixels = arrays.pixels("images", images, self._source)
        return self._vae.predict("encode", {"image": pixels})["tokens"]

    @public()
    def decode(self, tokens: SkipValidation[np.ndarray]) -> np.ndarray:
        """The other way."""
        tokens = arrays.integers("tokens", tokens, [*self._source.vae.config.grid], self.codes)
        return self._vae.decode(tokens.astype(np.int32))

    @public(*(field.name for field in fields(Sampling) if field.name != "n"))
    def generate(
        self,
        prompts: Texts,
        n: Count = 1,
        *,
        prime: SkipValidation[Picture | None] = None,
        prime_rows: Count | None = None,
        inpaint: SkipValidation[Picture | None] = None,
        mask: SkipValidation[Picture | None] = None,
        **sampling: Any,
    ) -> np.ndarray:
        """uint8 [prompts x n, height, width, channels], a prompt's pictures together.

        `sampling` takes seed, guidance, plausibility, negative_prompt, temperature, top_k, top_p, best_of and rerank.
        `prime` is one image whose first `prime_rows` rows of tokens, half of them by default, every picture keeps.
        `inpaint` is one image to redraw where `mask` is white or, with no mask, where it is transparent.
        """
        if not (texts := listed(prompts)):
            raise UserError("prompts is empty, but must be one text or more.")
        return self.draw(texts, Sampling(n, **sampling), self.keeping(prime, prime_rows, inpaint, mask)).images

    @property
    def _dalle(self) -> StoredDalle:
        if not isinstance(self._source, StoredDalle):
            raise UserError(f"{self._source.folder} is a VAE, which knows no text. Give a DALL-E run or export.")
        return self._source

    def keeping(
        self, prime: Picture | None, prime_rows: int | None, inpaint: Picture | None, mask: Picture | None
    ) -> Kept | None:
        """What `draw` needs of those arguments of `generate`."""
        if prime is None and prime_rows is not None:
            raise UserError("prime_rows needs an image to prime with.")
        if inpaint is None and mask is not None:
            raise UserError("A mask needs an image to inpaint.")
        if inpaint is None:
            return None if prime is None else editing.primed(self._dalle, self.encode, prime, prime_rows)
        if prime is not None:
            raise UserError("prime and inpaint each say what to keep. Leave one out.")
        return editing.masked(self._dalle, self.encode, inpaint, mask)

    def draw(self, prompts: Sequence[str], sampling: Sampling, kept: Kept | None = None) -> Pictures:
        """`generate`, with the scores that `best_of` and `rerank` rank by."""
        return Pictures(*map(np.concatenate, zip(*self.draw_in_parts(prompts, sampling, kept), strict=True)))

    def draw_in_parts(
        self, prompts: Sequence[str], sampling: Sampling, kept: Kept | None = None, advance: Progress = lambda _: None
    ) -> Iterator[Pictures]:
        def decode(tokens: np.ndarray) -> np.ndarray:
            return request.pasted_on(self.decode(tokens))

        request = self.request(prompts, sampling, kept)
        if sampling.rerank and sampling.rerank not in self._judges:
            self._judges = {sampling.rerank: PromptJudge(sampling.rerank, self._engine.gpus)}
        match = self._judges[sampling.rerank].match if sampling.rerank else None
        parts = drawing.draw_tokens(self._dalle, self._runner, [request], advance)
        if sampling.is_ranked:
            return drawing.best_pictures(parts, prompts, sampling, decode, match)
        return (Pictures(decode(tokens), scores) for tokens, scores in parts)

    def request(self, prompts: Sequence[str], sampling: Sampling, kept: Kept | None = None) -> Request:
        sampling.check_count(len(prompts))
        drawing.warn_of_prompts(self._dalle, prompts, sampling)
        return Request.of(self._dalle, prompts, sampling, kept)

    def draw_together(self, requests: Sequence[Request]) -> list[np.ndarray]:
        """In one batch. They must agree on `needs_second_pass`, and have no `rerank`."""
        tokens = list(drawing.chosen_tokens(drawing.draw_tokens(self._dalle, self._runner, requests), requests))
        images = np.split(self.decode(np.concatenate(tokens)), np.cumsum([len(x) for x in tokens])[:-1])
        return [request.pasted_on(own) for request, own in zip(requests, images, strict=True)]

    def warm_up(self, few: int) -> None:
        """Builds every graph for `few` pictures and for a full batch, so that no later call waits for one."""
        self._runner.small_batch = self._vae.small_batch = few
        with collected_warnings():
            for count, guidance in itertools.product([few, few + 1], [1, 2]):
                images = self.draw([""], Sampling(count, guidance=guidance)).images
        self.encode(images[:1])

    def fitted(self, picture: Picture) -> np.ndarray:
        """As the model sees it."""
        return arrays.fitted(arrays.decoded("image", picture, self._source), self._source)

    def unseen_words(self, prompt: str) -> list[str]:
        return self._dalle.words.unseen_in(prompt, self._dalle.tokenizer)

    def example_prompts(self, count: int) -> list[str]:
        return captions.examples(self._dalle, self._runner, count)

    @public()
    def serve(self, port: Annotated[int, Field(ge=0, lt=2**16), must_be("from 0 to 65535")] = 0) -> Any:
        """Shows the page of `mesh-dalle serve` in a notebook. It returns the server, with its `url` and `close()`."""
        stack.require_extra("serve", "gradio", "Model.serve")
        server = importlib.import_module("mesh_dalle.serving.server")  # the one call up the packages
        return server.in_a_notebook(self._dalle, self._engine, self._settings, port)

    @public()
    def evaluate(
        self,
        split: Split | None = None,
        batches: Count | None = None,
        *,
        sheet: Path | None = None,
        quality: Switch = False,
        samples: int | None = None,
        guidance: float | Sequence[float] | None = None,
        seed: int | None = None,
        feature_judge: Path | None = None,
        prompt_judge: Path | None = None,
        **settings: Any,
    ) -> dict[str, Any]:
        """What `mesh-dalle evaluate --json` prints. The arguments after `quality` imply it."""
        file = None if sheet is None else storage.absolute(os.fspath(sheet))
        export_folder.check_outside(self._source.folder, file)
        rows = None if guidance is None else listed(guidance)
        judges = {"feature_judge": feature_judge, "prompt_judge": prompt_judge}
        given = Quality.given_in({"samples": samples, "guidance": rows, "seed": seed, **judges})
        wanted = Quality(**given) if quality or given else None
        self._runner.close()  # or the devices would hold the weights twice
        changes = Keywords.of({**self._settings, **settings})
        result = evaluation.evaluate(self._source, self._engine, changes, split, batches, wanted)
        return result.report(file and save_if_possible(result.sheet, file))

    @public()
    def export(self, out: Path, *, portable: Switch = False, prompts: Texts = ()) -> str:
        """`mesh-dalle export`. It returns the folder's full path. `prompts` are for a portable export's card."""
        out, texts = os.fspath(out), listed(prompts)
        if not (portable and isinstance(self._source, StoredDalle)) and texts:
            raise UserError("Prompts are for the card of a transformer's --portable export. Leave them out.")
        export_folder.check_outside(self._source.folder, out)
        export_folder.check_free(out)
        with export_folder.writing(out) as folder:
            if portable:
                portable_export.write(folder, self._source, texts, lambda *how: self.draw(*how).images)
            else:
                exporting.export(self._source, folder)
        return folder

    @public()
    def close(self) -> None:
        """Frees the loaded graphs. A later call loads them again."""
        self._runner.close()
        self._vae.close()
        self._judges.clear()


@public()
def load(
    path: Path,
    *,
    gpu_ids: choice.GpuIds = (),
    tpu: choice.TpuName | None = None,
    engine: str | None = None,
    **settings: Any,
) -> Model:
    """Opens a run or an export. `settings` are config keys about hardware: predict_batch_size, bf_16, mesh_shape."""
    folder, changes = os.fspath(path), Keywords.of(settings)
    devices = choice.engine_for_python(gpu_ids, tpu, engine)
    return Model(StoredModel.open(folder), devices, changes)
