"""A dataset of what a model itself writes and draws, to remind it of that while it is fine-tuned on other things."""

from contextlib import closing

import numpy as np

from mesh_dalle import storage
from mesh_dalle.config.sampling import Sampling
from mesh_dalle.datasets import records
from mesh_dalle.datasets.build import images, vocabulary
from mesh_dalle.datasets.manifest import Manifest
from mesh_dalle.datasets.pixels import in_colour
from mesh_dalle.datasets.prompts import features_of_ids
from mesh_dalle.datasets.tokenizer import HIDDEN, Tokenizer
from mesh_dalle.engines.interface import Engine
from mesh_dalle.inference.captions import Ids, written_captions
from mesh_dalle.runs.stored_model import StoredDalle
from mesh_dalle.runtime.console import progress
from mesh_dalle.training.assessment import vae_runner

_BATCH, _SHARD = 128, 4096


def _in_new_words(ids: Ids, old: Tokenizer, new: Tokenizer) -> list[int]:
    """A hidden word cannot be spelt, and keeps its ids in a tokenizer that has grown."""
    return list(ids) if HIDDEN in (text := old.decode(ids)) else new.encode(text)


def write(model: StoredDalle, tokenizer: Tokenizer, engine: Engine, count: int, folder: str) -> None:
    """`count` examples, whose captions are in `tokenizer`, which extends the model's."""
    config, job = model.config, engine.job_for_stored(model.config, {"predict_batch_size": _BATCH})
    storage.make_folder(folder)
    with (
        closing(engine.runner(job, model.checkpoint)) as runner,
        closing(vae_runner(model, engine, _BATCH)) as vae,
        progress("Drawing", count) as advance,
    ):
        written = written_captions(model, runner, count)
        captions = [written[number % len(written)] for number in np.random.default_rng(0).permutation(count)]
        payloads: list[bytes] = []
        for part in runner.predict_in_parts("sample", features_of_ids(config, captions, Sampling())):
            pictures = vae.decode(part["tokens"].reshape(-1, *config.grid))
            for tokens, picture in zip(part["tokens"], pictures, strict=True):
                caption = _in_new_words(captions[len(payloads)], model.tokenizer, tokenizer)
                image = images.encode(picture if config.n_channels == 4 else in_colour(picture), "png")
                payloads.append(records.encode_example({"image": image, "caption": caption, "tokens": tokens.tolist()}))
            advance(len(pictures))
    shards = [
        records.write_shard(folder, f"train-{number:05}.tfrecords", payloads[start : start + _SHARD])
        for number, start in enumerate(range(0, count, _SHARD))
    ]
    Manifest(
        image_size=model.vae.config.dataset.image_size,
        transparent=config.n_channels == 4,
        tokenizer=vocabulary.save(folder, "replay", tokenizer),
        shards={"train": shards, "eval": []},
        vae_fingerprint=model.vae.fingerprint,
    ).write(folder)
