"""The tab that draws one prompt, with the same seeds, on every model."""

import asyncio

import gradio as gr

from mesh_dalle.serving.page import parts
from mesh_dalle.serving.page.parts import Values
from mesh_dalle.serving.studio import Studio


def add(studio: Studio) -> None:
    (controls := parts.Controls()).lay_out("Draw all")
    labels, galleries = {}, {}
    with gr.Row():
        for name in studio.names:
            with gr.Column(min_width=150):
                labels[name], galleries[name] = parts.note(), parts.gallery(name, show_label=False)

    async def compare(values: Values) -> Values:
        orders = [controls.order(name, values) for name in studio.loaded or studio.names]
        drawings = await asyncio.gather(*map(studio.draw, orders))
        updates: Values = {label: parts.sentences([f"Not loaded yet: {name}"]) for name, label in labels.items()}
        for order, drawing in zip(orders, drawings, strict=True):
            title = parts.as_text(f"{order.name}, step {drawing.served.model.step:,}")
            updates[labels[order.name]] = f"<p><b>{title}</b></p>{parts.warnings_of([drawing])}"
            updates[galleries[order.name]] = parts.shown(order, drawing)
        return updates

    controls.run(compare, [], [*galleries.values(), *labels.values()])
