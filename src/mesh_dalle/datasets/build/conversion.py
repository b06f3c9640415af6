"""Source images to stored pictures, a numbered part at a time."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from itertools import groupby, tee
from typing import IO, NamedTuple

import cv2
from PIL import ImageFile

from mesh_dalle import storage
from mesh_dalle.datasets.build import identity, images, sources
from mesh_dalle.datasets.build.index import Entry
from mesh_dalle.datasets.build.settings import Settings
from mesh_dalle.datasets.build.sources.rows import Location, Problem

_BATCH, _BATCH_BYTES = 32, 4 << 20

Content = str | bytes | Problem  # a local file's path, or an image's bytes
Batch = list[tuple[bytes | None, Content]]  # with each one's `Location.built`


class Stored(NamedTuple):
    image: bytes
    identity: bytes  # packed
    is_blank: bool


@dataclass(frozen=True)
class Converter:
    settings: Settings
    by_source: bool  # or else by the stored picture, which is all that the records of earlier releases are known by

    def __call__(self, batch: Batch) -> list[Stored | Problem]:
        _tune_libraries()
        return [content if isinstance(content, Problem) else self.image(built, content) for built, content in batch]

    def image(self, built: bytes | None, content: str | bytes) -> Stored | Problem:
        settings, size, stored_format = self.settings, max(self.settings.size), self.settings.stored_format
        background = None if settings.transparent else images.parse_colour(settings.background)
        content = storage.read_bytes(content) if isinstance(content, str) else content
        try:
            source = images.Decoded(content, images.IDENTIFYING_SIZE if self.by_source else size)
            sharp = images.Decoded(content, size) if self.by_source and source.is_reduced_below(size) else source
            pixels = sharp.fitted(settings.size, settings.fit, background, settings.resample)
        except images.BadImage as error:
            return Problem(error.reason, error.detail)
        is_kept = built is not None and images.is_stored(content, pixels, stored_format)
        image = content if is_kept else images.encode(pixels, stored_format)  # a JPEG would lose more each time
        known = source.identity() if self.by_source else stored_identity(image)
        if built and self.by_source:
            first = identity.Identity.unpacked(built)  # whose sides may have been stored in either order
            sides = first.at_most(known.short_side) if settings.size.is_square else known
            known = first._replace(width=sides.width, height=sides.height)
        known = known.lying() if settings.size.is_square else known
        return Stored(image, known.packed(), identity.is_blank(pixels))


def stored_identity(image: bytes) -> identity.Identity:
    return images.Decoded(image, images.IDENTIFYING_SIZE).identity()


@cache
def _tune_libraries() -> None:
    cv2.setNumThreads(1)
    bytes(30 << 20)  # once glibc has freed a block this large, it stops handing each picture's pages back to the kernel
    ImageFile.MAXBLOCK = 4 << 20  # or Pillow hands a picture over in 64 KiB pieces, and copies it again to join them


def _with_file(location: Location) -> tuple[Location, Content]:
    return location, storage.read_bytes(location.path) if storage.is_slow(location.path) else location.path


def _with_contents(locations: Iterable[Location]) -> Iterator[tuple[Location, Content]]:
    """Each archive is opened once, and read forwards."""
    for archive, group in groupby(locations, lambda location: location.is_embedded and location.path):
        if archive:
            own, located = tee(group)
            yield from zip(own, sources.contents(archive, located), strict=True)
        else:
            yield from storage.concurrently(_with_file, group, lambda location: storage.is_slow(location.path))


def _batches(entries: Iterable[Entry]) -> Iterator[Batch]:
    batch: Batch = []
    size = 0
    for location, content in _with_contents(entry.image for entry in entries if isinstance(entry.image, Location)):
        batch.append((location.built, content))
        size += len(content)
        if len(batch) == _BATCH or size >= _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    yield batch


def convert(converter: Converter, entries: Iterable[Entry], mapped: Callable = map) -> Iterator[Stored | Problem]:
    """A result for each entry that has an image, in their order."""
    return (result for results in mapped(converter, _batches(entries)) for result in results)


def write_part(file: IO[bytes], entries: list[Entry], results: Iterator[Stored | Problem]) -> dict[str, list]:
    """Writes the pictures end to end, and returns the part's note."""
    pictures, skipped, start = [], [], 0
    for image, rows in entries:
        if isinstance(result := image if isinstance(image, Problem) else next(results), Problem):
            skipped.append((*result, rows))
        else:
            file.write(result.image)
            pictures.append((result.identity.hex(), result.is_blank, start, len(result.image), rows))
            start += len(result.image)
    return {"pictures": pictures, "skipped": skipped}
