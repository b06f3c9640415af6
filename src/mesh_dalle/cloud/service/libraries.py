"""The cloud libraries are optional: says how to get them."""

from collections.abc import Iterator
from contextlib import contextmanager

from mesh_dalle.errors import UserError


@contextmanager
def needs_tpu_extra() -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise UserError(
            f"This needs the cloud libraries ({error}). In a checkout of mesh-dalle, run: pip install '.[tpu]'"
        ) from error
