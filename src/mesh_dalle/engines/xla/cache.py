"""JAX's cache of compiled programs, which spares a restart its compilation."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import jax

from mesh_dalle import storage

_FOLDER = "jax_compilation_cache_dir"


def turn_on() -> None:
    if jax.config.values[_FOLDER] is None:
        jax.config.update(_FOLDER, storage.cache_folder("xla"))


@contextmanager
def mended() -> Iterator[None]:
    """JAX writes an entry in place and never again, so one that a kill cut short would fail at every start."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", "Error reading persistent")
        yield
    for each in caught:
        is_cut = "cache entry for 'jit_mesh_step'" in str(each.message) and "ompress" in str(each.message)
        if is_cut and jax.config.values[_FOLDER] == (own := storage.cache_folder("xla")):
            for file in Path(own).glob("jit_mesh_step-*"):  # the warning does not say which
                file.unlink(missing_ok=True)
        else:
            warnings.warn_explicit(each.message, each.category, each.filename, each.lineno)
