"""The README.md of a portable export, in the form that the Hugging Face Hub shows."""

import json
import math
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from mesh_dalle.config.schema import NO_PATH
from mesh_dalle.runs.exporting import public_config
from mesh_dalle.runs.logs import line_at
from mesh_dalle.runs.stored_model import StoredModel

CARD_FILE, SHEET_FILE = "README.md", "samples.png"
_LOGS = {"eval": "At the last evaluation", "train": "On the last training batches"}
_SPEEDS = ("step_seconds", "model_flops_per_second", "utilisation")
_INSTALL = "On Python 3.12 or later, with neither TensorFlow nor mesh-dalle:"
_USE_OF_A_VAE = """from pathlib import Path
from sample import run

tokens = run(Path("."), "encode", image=pixels)["tokens"]  # from uint8 [height, width, channels]
again = run(Path("."), "decode", tokens=tokens)["image"]"""


def _code(text: str) -> str:
    """Indented, since no text can end such a block, as three backticks would end a fenced one."""
    return "\n".join(f"    {line}" for line in text.splitlines())


def _keys(keys: Mapping[str, Any]) -> str:
    return _code("\n".join(f"{key}: {json.dumps(x, ensure_ascii=False)}" for key, x in keys.items()))


def _metrics(model: StoredModel) -> list[str]:
    parts = []
    for kind, title in _LOGS.items():
        if line := line_at(model.folder, kind, model.step):
            kept = {key: x for key, x in line.items() if key not in _SPEEDS}
            parts += [
                f"{title}:",
                _keys({k: float(f"{x:.4g}") if isinstance(x, float) else x for k, x in kept.items()}),
            ]
    return parts or ["The folder that this was exported from holds no logs."]


def _config(model: StoredModel) -> str:
    keys = _keys({key: x for key, x in public_config(model.config).flat().items() if x not in (NO_PATH, None)})
    if model.earlier:
        return f"{keys}\n\nThe first {model.earlier[-1].last_step:,} steps had other settings: see history.json."
    return keys


def _facts(model: StoredModel) -> str:
    vae, weights = model.vae.config, sum(map(math.prod, model.checkpoint.weight_shapes().values()))
    size, grid = vae.dataset.size, vae.grid
    return (
        f"{size} pixels as {grid} tokens, of {vae.num_tokens:,} codes. "
        f"It has {weights:,} weights, from step {model.step:,} of its training with mesh-dalle."
    )


def _card(model: StoredModel, task: str, opening: Sequence[str], ending: Sequence[str] = ()) -> bytes:
    parts = [
        f"---\nlibrary_name: mesh-dalle\npipeline_tag: {task}\ntags:\n- jax\n- discrete-vae\n---",
        *opening,
        "For a GPU or a TPU, install `jax[cuda13]` or `jax[tpu]` at the same version. `mesh_dalle.load` opens it too.",
        *("## Metrics", *_metrics(model), "## Config", _config(model), *ending),
    ]
    return ("\n\n".join(parts) + "\n").encode(errors="replace")


def of_vae(model: StoredModel) -> bytes:
    opening = [
        *("# An image tokenizer", f"A discrete VAE, which writes {_facts(model)}"),
        *("## Use", _INSTALL, _code("pip install -r requirements.txt"), "Then:", _code(_USE_OF_A_VAE)),
    ]
    return _card(model, "image-to-image", opening)


def of_dalle(model: StoredModel, prompts: Sequence[str], guidance: float) -> bytes:
    """`prompts` are those on the sheet."""
    flags = [f"--prompt={prompts[0] or 'your prompt'}", "--guidance", f"{guidance:g}", "--out", "out.png"]
    opening = [
        *("# A text-to-image model", f"A DALL-E-style transformer, which draws {_facts(model)}"),
        f"![Its pictures, {'each above its prompt' if any(prompts) else 'with no prompt'}]({SHEET_FILE})",
        f"These are the first draws of seed 0 with guidance {guidance:g}. None was chosen.",
        *("## Use", _INSTALL, _code(f"pip install -r requirements.txt\npython sample.py {shlex.join(flags)}")),
    ]
    return _card(model, "text-to-image", opening, ["Its VAE:", _config(model.vae)])
