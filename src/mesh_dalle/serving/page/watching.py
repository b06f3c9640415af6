"""The tab that follows a run while it trains."""

import asyncio
import hashlib
import math
from typing import Any

import gradio as gr
import pandas as pd

from mesh_dalle.serving import files
from mesh_dalle.serving.page import parts
from mesh_dalle.serving.page.parts import Values
from mesh_dalle.serving.studio import Studio

_SECONDS = 5
_STAGES, _SHEETS = ("VAE", "Transformer"), ("samples", "reconstructions")
_COLOURS = {"train": "#f97316", "eval": "#3b82f6"}


def add(studio: Studio, page: gr.Blocks) -> Any:
    """It returns the event that loads a checkpoint."""
    runs, seen = list(studio.watched), gr.State({})
    with gr.Row():
        run = gr.Dropdown(runs, value=runs[0], label="Run", container=False, visible=len(runs) > 1)
        metric = gr.Dropdown(["loss"], value="loss", label="Metric", container=False, allow_custom_value=True)
        load = gr.Button("Load the newest checkpoint", variant="primary")
    status, outcome = parts.note(), parts.note()
    with gr.Row():
        axes: dict[str, Any] = {"x": "step", "y": "value", "color": "split", "color_map": _COLOURS, "y_title": ""}
        plots = {
            x: gr.LinePlot(title=x, show_label=False, height=260, min_width=280, visible=False, **axes) for x in _STAGES
        }
    with gr.Row():
        sheets = {x: gr.Image(label=x.title(), buttons=["download"], min_width=280, visible=False) for x in _SHEETS}

    @parts.errors_in(status)
    async def look(name: str, wanted: str, before: dict[int, str]) -> Values:
        curves, pictures = await asyncio.to_thread(studio.watched[name].look)
        tags = sorted({tag.partition("/")[2] for stage in curves.values() for tag in stage} | {"loss"})
        steps = [f"{x}: step {max(y[-1][0] for y in own.values()):,}." for x, own in curves.items() if own]
        drawn = [f"Drawing with step {studio.loaded[name].model.step:,}."] if name in studio.loaded else []
        updates: Values = {metric: gr.update(choices=tags)}
        curves_seen = {}  # a frame's repr leaves out most of its rows
        for stage, plot in plots.items():
            points = {split: curves.get(stage, {}).get(f"{split}/{wanted}", []) for split in _COLOURS}
            rows = [(step, x, split) for split, own in points.items() for step, x in own if math.isfinite(x)]
            curves_seen[plot._id] = str(hash(tuple(rows)))
            updates[plot] = gr.update(value=pd.DataFrame(rows, columns=["step", "value", "split"]), visible=bool(rows))
        for kind, sheet in sheets.items():
            png = pictures.get(kind)
            file = png and str(files.save(f"{kind}.png", png, hashlib.sha256(png).hexdigest()))
            updates[sheet] = gr.update(value=file, visible=bool(file))
        # What has not changed is not sent, or it would flicker.
        now = {part._id: repr(update) for part, update in updates.items()} | curves_seen
        updates = {part: update for part, update in updates.items() if now[part._id] != before.get(part._id)}
        return updates | {seen: now, status: parts.sentences([" ".join([*steps, *drawn]) or "Nothing is logged yet."])}

    @parts.errors_in(outcome)
    async def load_newest(name: str) -> Values:
        return {outcome: parts.sentences([f"Loaded step {(await studio.load_newest(name)).model.step:,}."])}

    events = [page.load, gr.Timer(_SECONDS).tick, run.change, metric.input]
    outputs = [seen, status, metric, *plots.values(), *sheets.values()]
    gr.on(events, look, [run, metric, seen], outputs, show_progress="hidden", trigger_mode="always_last")
    return load.click(load_newest, run, [outcome])
