"""`mesh_dalle.train_on`: from pictures to a model in a given time, through the ordinary builder and trainer."""

import os
import time
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field

from mesh_dalle import storage
from mesh_dalle.api.datasets import OPTIONS
from mesh_dalle.config.arguments import Path, Paths, listed, public
from mesh_dalle.config.loading import Keywords, Overrides
from mesh_dalle.config.validation import must_be
from mesh_dalle.engines import choice
from mesh_dalle.errors import UserError
from mesh_dalle.runs import export_folder

if TYPE_CHECKING:
    from mesh_dalle.engines.interface import Engine
    from mesh_dalle.inference.model import Model
    from mesh_dalle.runs.stored_model import StoredDalle

MOST_MINUTES = 100_000
Minutes = Annotated[
    float, Field(gt=0, le=MOST_MINUTES), must_be(f"a number of minutes, above 0 and at most {MOST_MINUTES:,}")
]
BUILD_KEYWORDS = (*OPTIONS, "eval_source", "caption_column", "append", "beam")


def run_job(
    sources: list[str],
    out: str,
    minutes: float,
    base: str | None,
    build_options: Mapping[str, Any],
    settings: Overrides,
    open_engine: Callable[[], "Engine"],
    *,
    may_exit: bool,
) -> tuple["StoredDalle", "Engine"]:
    """It refuses what it can before it loads TensorFlow or makes a folder."""
    started = time.monotonic()

    from mesh_dalle.api.from_folder.data import Material
    from mesh_dalle.api.from_folder.folder import JobFolder, check_settings

    check_settings(settings, is_fine_tuning=bool(base))
    folder = JobFolder(out, started)
    material = Material(sources, build_options, folder.file("dataset"))
    if not folder.state.dataset:
        material.check_captions()
    if (engine := open_engine()).processes.count > 1:
        raise UserError("`train` runs on one host. On this slice, use train-vae and train-dalle with gs:// paths.")

    from mesh_dalle.api.from_folder.fine_tuning import FineTuning
    from mesh_dalle.api.from_folder.from_scratch import FromScratch
    from mesh_dalle.runs.stored_model import StoredDalle, StoredModel

    common, model = (folder, material, minutes, settings, engine, may_exit), StoredModel.open(base) if base else None
    if folder.state.build_options and folder.state.base != (model and model.fingerprint):
        how = "with another --from, or before that model changed" if folder.state.base else "without --from"
        raise UserError(f"{folder.path} was begun {how}. Give what it was begun with, or choose another --out.")
    if model is None or base is None:
        return FromScratch(*common).run(), engine
    if not isinstance(model, StoredDalle):
        raise UserError(f"--from {base} is a VAE, which knows no text. Give a transformer's run or export.")
    export_folder.check_outside(model.folder, folder.path)
    folder.state.base = model.fingerprint
    return FineTuning(*common, model, storage.absolute(base)).run(), engine


@public()
def train_on(
    sources: Paths,
    out: Path,
    *,
    minutes: Minutes,
    base: Path | None = None,
    gpu_ids: choice.GpuIds = None,
    tpu: choice.TpuName | None = None,
    engine: str | None = None,
    **options: Any,
) -> "Model":
    """`mesh-dalle train`, whose --from is `base`. It uses the GPUs or TPU that it finds, unless `gpu_ids` is [].

    `options` are keywords of `build_dataset`, and config keys. `vae` and `dalle` take a dict of keys for one model.
    """
    building = {name: value for name, value in options.items() if name in BUILD_KEYWORDS and value is not None}
    groups = {kind: options.pop(kind) for kind in ("vae", "dalle") if isinstance(options.get(kind), Mapping)}
    settings = Keywords.of({key: value for key, value in options.items() if key == "seed" or key not in BUILD_KEYWORDS})
    settings.update({f"{kind}.{key}": x for kind, keys in groups.items() for key, x in Keywords.of(keys).items()})

    def open_engine() -> "Engine":
        return choice.engine_for_python(
            *choice.found_devices() if gpu_ids is None and not tpu else (gpu_ids, tpu), engine
        )

    where = listed(sources), os.fspath(out), minutes, os.fspath(base) if base else None
    run, devices = run_job(*where, building, settings, open_engine, may_exit=False)

    from mesh_dalle.inference.model import Model
    from mesh_dalle.runs.stored_model import StoredModel

    return Model(StoredModel.open(run.folder), devices)
