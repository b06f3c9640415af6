"""Measures a stored model on a dataset."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from mesh_dalle.config.loading import replace
from mesh_dalle.config.schema import DalleConfig
from mesh_dalle.console import progress
from mesh_dalle.datasets.manifest import Split
from mesh_dalle.errors import UserError
from mesh_dalle.training import drawing, estimators, token_cache
from mesh_dalle.training.cluster import Cluster
from mesh_dalle.training.inputs import check_visible, find_inputs
from mesh_dalle.training.mesh import job_for_stored
from mesh_dalle.training.metrics import Figures
from mesh_dalle.training.stored import StoredModel

_KEYS = (
    *("dataset.train_path", "dataset.eval_path", "dataset.tfrecords", "token_cache"),
    *("eval_batch_size", "eval_gumbel_hard", "predict_steps", "sample_prompts"),
)


class Evaluation(NamedTuple):
    split: Split
    figures: Figures
    sheet: np.ndarray


def evaluate(
    model: StoredModel,
    cluster: Cluster,
    settings: Mapping[str, Any],
    split_name: Split | None,
    most_batches: int | None,
) -> Evaluation:
    """On the evaluation split by default, or on the training split if there is none."""
    check_visible(cluster, {"the run": model.folder})
    job = job_for_stored(model.config, cluster, settings, _KEYS)
    own: dict[str, Any] = {"model_path": model.folder, "init_from": None}
    if isinstance(model.config, DalleConfig):
        own |= {"vae_model": model.vae.folder, "vae_checkpoint_path": None}
    inputs = find_inputs(replace(job.config, own), cluster, model)
    split = getattr(inputs.splits, split_name or "for_evaluation")
    if split is None:
        raise UserError("The dataset has no eval split. Pass --split train, or --set dataset.eval_path=DIR.")
    if inputs.vae:
        split = token_cache.split_tokens(inputs, split, cluster)
    batches = estimators.evaluation_batches(job, split, most_batches)
    with progress("Evaluating", batches) as advance:
        figures = estimators.evaluate(job, model.checkpoint, split, batches, advance)
    return Evaluation(split.name, figures, drawing.progress_sheet(model, job, split))
