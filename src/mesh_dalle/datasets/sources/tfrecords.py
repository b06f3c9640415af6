"""img2dataset's TFRecord output: the image file under `jpg`, `png` or `webp`, and its caption under `txt`."""

from collections.abc import Iterator, Sequence

from mesh_dalle.datasets import records
from mesh_dalle.datasets.settings import SourceOptions
from mesh_dalle.datasets.sources.rows import Location, Problem, Row
from mesh_dalle.datasets.sources.text import wrong_encoding
from mesh_dalle.errors import UserError

_IMAGE_FEATURES = ("jpg", "png", "webp", "image")
_CAPTION_FEATURES = ("txt", "caption")


def read(path: str, options: SourceOptions) -> Iterator[Row]:
    start = records.HEADER_BYTES
    for number, payload in enumerate(_payloads(path), 1):
        row = Row(path, number)
        if isinstance(payload, Problem):
            yield row._replace(problem=payload)
            return
        try:
            yield _filled(row, payload, start, options)
        except UnicodeError:
            yield row._replace(problem=wrong_encoding(options.encoding))
        except ValueError as error:
            yield row._replace(problem=Problem("broken line", str(error)))
        start += len(payload) + records.FRAME_BYTES


def _payloads(path: str) -> Iterator[bytes | Problem]:
    try:
        yield from records.read_records(path)
    except UserError as error:
        yield Problem("damaged archive", f"unreadable from this record on ({str(error).partition('. Copy')[0]})")


def _filled(row: Row, payload: bytes, start: int, options: SourceOptions) -> Row:
    features = records.decode_example(payload)

    def first_of(names: Sequence[str]) -> list[bytes]:
        values = next((features[name] for name in names if name in features), [])
        if values and isinstance(values[0], int):
            raise UserError(
                f"{row.source} holds numbers where text or an image should be. If those are token ids, it needs "
                "no building: give it to training as dataset.train_path."
            )
        return [value for value in values if isinstance(value, bytes)]

    held = f"among its features ({', '.join(features)})"
    images = first_of([options.image_column] if options.image_column else _IMAGE_FEATURES)
    if not images:
        return row._replace(problem=Problem("missing image", f"none {held}: pass --image-column"))
    # An Example holds bytes as they are, so the image is a plain span of the file.
    row = row._replace(location=Location(row.source, start + payload.index(images[0]), len(images[0])))
    if options.no_captions:
        return row
    groups: list[Sequence[str]] = [[name] for name in options.caption_columns] or [_CAPTION_FEATURES]
    captions = [value.decode(options.encoding) for names in groups for value in first_of(names)]
    if not captions:
        return row._replace(problem=Problem("no caption", f"none {held}: pass --caption-column or --no-captions"))
    return row._replace(captions=captions)
