"""TFRecord files and `tf.train.Example` messages, read and written without loading TensorFlow."""

import hashlib
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import IO, Any

import google_crc32c
from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory

from mesh_dalle import storage
from mesh_dalle.datasets.manifest import REBUILD, Shard
from mesh_dalle.errors import Damaged

# A record is its length (8 bytes), the length's checksum (4), the payload, and the payload's checksum (4).
HEADER_BYTES = 12
FRAME_BYTES = 16


def checksum(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def frame(payload: bytes) -> bytes:
    length = struct.pack("<Q", len(payload))
    return b"".join([length, checksum(length), payload, checksum(payload)])


def _bad_file(path: str, state: str, number: int) -> Damaged:
    return Damaged(f"{path} is {state} at record {number:,}. Copy it again, or {REBUILD}.")


def _lengths(path: str, file: IO[bytes]) -> Iterator[int]:
    """Each payload's length. The caller moves `file` past the payload and its checksum."""
    left, number = storage.size(path), 0
    while left:
        number += 1
        header = file.read(HEADER_BYTES)
        if len(header) < HEADER_BYTES:
            raise _bad_file(path, "truncated", number)
        if header[8:] != checksum(header[:8]):
            raise _bad_file(path, "damaged" if number > 1 else "compressed, damaged or not a TFRecord file", number)
        (length,) = struct.unpack("<Q", header[:8])
        left -= length + FRAME_BYTES
        if left < 0:
            raise _bad_file(path, "truncated", number)
        yield length


def read_records(path: str) -> Iterator[bytes]:
    with storage.open_file(path) as file:
        for number, length in enumerate(_lengths(path, file), 1):
            payload = file.read(length)
            if file.read(4) != checksum(payload):
                raise _bad_file(path, "damaged", number)
            yield payload


def count_records(path: str) -> int:
    """Reads only the headers, so it notices a truncated file but not a damaged payload."""
    count = 0
    with storage.open_file(path) as file:
        for length in _lengths(path, file):
            file.seek(length + 4, 1)
            count += 1
    return count


def write_shard(folder: str, name: str, payloads: Iterable[bytes]) -> Shard:
    """Writes `folder/name`, which appears whole or not at all."""
    digest, count, size = hashlib.sha256(), 0, 0
    with storage.writing(storage.join(folder, name)) as file:
        for record in map(frame, payloads):
            file.write(record)
            digest.update(record)
            count += 1
            size += len(record)
    return Shard(file=name, records=count, bytes=size, sha256=digest.hexdigest())


def _example_class() -> Any:
    """TensorFlow's example.proto, less the float lists. Its map is a list here: the same bytes, in an order we set."""
    field = descriptor_pb2.FieldDescriptorProto
    one, many = field.LABEL_OPTIONAL, field.LABEL_REPEATED
    messages: dict[str, list[dict[str, Any]]] = {
        "BytesList": [{"name": "value", "number": 1, "label": many, "type": field.TYPE_BYTES}],
        "Int64List": [{"name": "value", "number": 1, "label": many, "type": field.TYPE_INT64}],
        "Feature": [
            {"name": "bytes_list", "number": 1, "label": one, "type_name": "BytesList"},
            {"name": "int64_list", "number": 3, "label": one, "type_name": "Int64List"},
        ],
        "Entry": [
            {"name": "key", "number": 1, "label": one, "type": field.TYPE_STRING},
            {"name": "value", "number": 2, "label": one, "type_name": "Feature"},
        ],
        "Features": [{"name": "feature", "number": 1, "label": many, "type_name": "Entry"}],
        "Example": [{"name": "features", "number": 1, "label": one, "type_name": "Features"}],
    }
    schema = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    for name, fields in messages.items():
        schema.message_type.add(name=name, field=fields)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(schema)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))


_Example = _example_class()


def encode_example(features: Mapping[str, bytes | Sequence[int]]) -> bytes:
    """Equal features give equal bytes, whatever their order."""
    example = _Example(features={})
    for key in sorted(features):
        value, feature = features[key], example.features.feature.add(key=key).value
        if isinstance(value, bytes):
            feature.bytes_list.value.append(value)
        else:
            feature.int64_list.SetInParent()  # an empty list keeps its type
            feature.int64_list.value.extend(value)
    return example.SerializeToString()


def decode_example(payload: bytes) -> dict[str, list[bytes] | list[int]]:
    """Float features come back empty. Raises ValueError for a payload that is not an Example."""
    try:
        entries = _Example.FromString(payload).features.feature
    except message.DecodeError as error:
        raise ValueError("not a tf.train.Example") from error
    return {entry.key: list(entry.value.bytes_list.value or entry.value.int64_list.value) for entry in entries}


def caption_ids(example: Mapping[str, Any]) -> Iterator[list[int]]:
    yield example["caption"]
    for start, end in pairwise(accumulate(example.get("more_caption_lengths", []), initial=0)):
        yield example.get("more_captions", [])[start:end]
