"""A dataset with each image replaced by its VAE tokens: made once, a shard at a time, and found again by content."""

import hashlib
import itertools
import json
from collections import Counter
from collections.abc import Iterator
from contextlib import closing

import numpy as np

from mesh_dalle import storage
from mesh_dalle.config.schema import DalleConfig
from mesh_dalle.console import progress, say, warn
from mesh_dalle.datasets import input_fns, manifest, records
from mesh_dalle.datasets.manifest import Manifest, Shard, TokenizerInfo
from mesh_dalle.datasets.splits import File, SplitFiles, Splits, from_manifest, home_folder
from mesh_dalle.errors import Failure, UserError
from mesh_dalle.training import estimators
from mesh_dalle.training.cluster import Cluster
from mesh_dalle.training.inputs import Inputs, check_visible
from mesh_dalle.training.mesh import job_for_stored

_PIXELS_PER_BATCH = 2**17  # on a device. Each TPU core is sent the whole batch, so that is capped as well.
_LARGEST_BATCH = 128


class _Cache:
    """Of one split."""

    def __init__(self, inputs: Inputs, split: SplitFiles) -> None:
        assert isinstance(inputs.config, DalleConfig) and inputs.vae and inputs.tokenizer
        self.config, self.vae, self.tokenizer, self.split = inputs.config, inputs.vae, inputs.tokenizer, split
        self.recipe = {
            "dataset_fingerprint": split.fingerprint,
            "image_size": self.config.dataset.image_size,
            "crops_per_image": self.config.crops_per_image,
            "random_crop": self.config.dataset.random_crop,
        }
        content = [manifest.FORMAT_VERSION, self.vae.fingerprint, self.tokenizer.fingerprint, self.recipe]
        name = f"tokens-{split.name}-{hashlib.sha256(json.dumps(content).encode()).hexdigest()[:16]}"
        self.folder = storage.join(self.config.token_cache or home_folder(self.config.dataset), name)

    def _receipt(self, shard: int) -> str:
        """Written after a shard, and so marks it as done."""
        return storage.join(self.folder, f"{self.split.name}-{shard:05}.json")

    def _records(self, source: File, tokens: Iterator[np.ndarray], lengths: Counter[int]) -> Iterator[bytes]:
        for number, payload in enumerate(records.read_records(source.path), 1):
            example = records.decode_example(payload)
            ids = [*example.get("caption", [b""]), *example.get("more_captions", [])]
            if not all(isinstance(token, int) and 0 <= token < self.tokenizer.vocab_size for token in ids):
                raise UserError(
                    f"{source.path}, record {number:,}: `caption` must hold ids below {self.tokenizer.vocab_size:,}. "
                    "Set tokenizer to the one that wrote them, or convert the files with `mesh-dalle build-dataset`."
                )
            captions: dict = {name: example[name] for name in input_fns.CAPTION_FEATURES if name in example}
            lengths.update([len(captions["caption"]), *captions.get("more_caption_lengths", [])])
            crops = list(itertools.islice(tokens, self.config.crops_per_image))
            if len(crops) < self.config.crops_per_image:
                raise Failure(f"Encoding stopped in {source.path}, at record {number:,}. Run the command again.")
            yield records.encode_example(captions | {"tokens": np.ravel(crops).tolist()})

    def _encode(self, shards: list[int], cluster: Cluster) -> None:
        check_visible(cluster, {"the VAE": self.vae.folder})
        job = job_for_stored(self.vae.config, cluster)
        each = max(1, _PIXELS_PER_BATCH // self.config.dataset.image_size**2)
        size = job.plan.whole_batch(min(each * job.plan.devices, _LARGEST_BATCH))
        crops, left = self.config.crops_per_image, sum(self.split.files[shard].records for shard in shards)
        images = lambda: input_fns.encoding_batches(self.vae.vae_config, self.config, self.split, shards, size)  # noqa: E731
        with (
            progress("Encoding", self.split.records * crops, (self.split.records - left) * crops) as advance,
            closing(estimators.predict(job, self.vae.checkpoint, "encode", images, size)) as batches,
        ):

            def grids() -> Iterator[np.ndarray]:
                for batch in batches:
                    yield from batch["tokens"]
                    advance(size)

            tokens = grids()
            for shard in shards:
                lengths, name = Counter[int](), f"{self.split.name}-{shard:05}.tfrecords"
                written = records.write_shard(
                    self.folder, name, self._records(self.split.files[shard], tokens, lengths)
                )
                storage.write_json(self._receipt(shard), {"shard": written.model_dump(), "caption_lengths": lengths})
            list(batches)  # a TPU shuts its feeds down at the end of the input

    def _build(self, cluster: Cluster) -> Manifest:
        shards = range(len(self.split.files))
        left = [shard for shard in shards if not storage.exists(self._receipt(shard))]
        resuming = (
            f"; {len(shards) - len(left):,} of {len(shards):,} shards are done" if len(left) < len(shards) else ""
        )
        say(f"Encoding {self.split.records:,} {self.split.name} images into {self.folder}{resuming}.")
        if left:
            self._encode(left, cluster)
        receipts = [storage.read_json(self._receipt(shard)) for shard in shards]
        lengths = sum((Counter(receipt["caption_lengths"]) for receipt in receipts), Counter())
        source = self.split.manifest and self.split.manifest.tokenizer
        name, size = self.config.tokenizer or "gpt2", self.tokenizer.vocab_size
        done = Manifest(
            kind="tokens",
            image_size=self.config.dataset.image_size,
            tokenizer=source or TokenizerInfo(name=name, vocab_size=size, fingerprint=self.tokenizer.fingerprint),
            shards={self.split.name: [Shard(**receipt["shard"]) for receipt in receipts]},
            vae_fingerprint=self.vae.fingerprint,
            build=self.recipe | {"caption_lengths": dict(lengths)},
        )
        done.write(self.folder)
        for shard in shards:
            storage.remove(self._receipt(shard))
        return done

    def files(self, cluster: Cluster) -> SplitFiles:
        found = manifest.read_manifest(self.folder)
        if found is None:
            try:
                storage.make_folder(self.folder)
            except OSError as error:
                raise UserError(f"Cannot keep tokens in {self.folder} ({error.strerror}). Set token_cache.") from error
            waiting = f"Waiting for another process that is writing {self.folder}."
            with storage.locked(self.folder, waiting, wait=True):
                found = manifest.read_manifest(self.folder) or self._build(cluster)
        made_with = found.vae_fingerprint, found.tokenizer and found.tokenizer.fingerprint
        files = from_manifest(self.folder, found, self.split.name)
        if not files or made_with != (self.vae.fingerprint, self.tokenizer.fingerprint):
            raise UserError(f"{self.folder} holds tokens of another VAE or tokenizer. Delete it to have it made again.")

        lengths, limit = (
            {int(n): count for n, count in found.build["caption_lengths"].items()},
            self.config.text_seq_len,
        )
        if cut := sum(count for length, count in lengths.items() if length > limit):
            warn(
                f"{cut:,} of {sum(lengths.values()):,} {self.split.name} captions are cut to text_seq_len, which is "
                f"{limit}. The longest has {max(lengths):,} tokens."
            )
        return files


def split_tokens(inputs: Inputs, split: SplitFiles, cluster: Cluster) -> SplitFiles:
    return _Cache(inputs, split).files(cluster)


def cached_tokens(inputs: Inputs, cluster: Cluster) -> Splits:
    train, held_out = inputs.splits
    return Splits(split_tokens(inputs, train, cluster), held_out and split_tokens(inputs, held_out, cluster))
