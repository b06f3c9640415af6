"""The tab that redraws what the user paints over."""

import asyncio
import os

import gradio as gr
import numpy as np

from mesh_dalle.config.extent import Extent
from mesh_dalle.datasets.pixels import resized
from mesh_dalle.datasets.sheets import png_bytes
from mesh_dalle.errors import UserError
from mesh_dalle.serving import files
from mesh_dalle.serving.page import parts
from mesh_dalle.serving.page.drawing import DrawTab
from mesh_dalle.serving.page.parts import Values
from mesh_dalle.serving.studio import Studio

_CANVAS = 512


def add(studio: Studio, name: gr.Dropdown, draw: DrawTab, tabs: gr.Tabs) -> None:
    original, chosen = gr.State(), gr.State()  # files: the one under the brush, and a selected result
    with gr.Row():
        with gr.Column():
            upload, problem = gr.UploadButton("Upload a picture", size="md"), parts.note()
            editor = gr.ImageEditor(
                label="Paint a mask",
                placeholder="Upload a picture, or select one under Draw.",
                sources=(),
                transforms=(),
                layers=False,
                buttons=[],
                brush=gr.Brush(_CANVAS // 12, ["#ff00c8"], color_mode="fixed"),
                canvas_size=(_CANVAS, _CANVAS),
                format="png",
                height=420,
                elem_id="editor",
            )
        with gr.Column():
            (controls := parts.Controls()).lay_out("Redraw")
            gallery, again = parts.gallery("Redrawn", show_label=False), gr.Button("Edit this one", visible=False)

    def still_there(path: str | None) -> str:
        if not path or not os.path.exists(path):
            raise UserError("Upload a picture, or select one under Draw. The server keeps one for an hour at most.")
        return path

    @parts.errors_in(problem)
    async def take(model_name: str, path: str) -> Values:
        """The editor shows it as the model will see it, enlarged without blur."""
        model = studio.served(model_name).model
        try:
            picture = await asyncio.to_thread(model.fitted, still_there(path))
        except UserError as error:
            raise UserError(str(error).removeprefix("image: ").replace(path or "\0", "that file")) from error
        factor = max(1, _CANVAS // max(picture.shape[:2]))
        small, large = (
            str(files.save("edited.png", png_bytes(picture.repeat(x, 0).repeat(x, 1)))) for x in (1, factor)
        )
        return {original: small, editor: large}

    async def redraw(values: Values) -> Values:
        order = controls.order(values[name], values)
        order.inpaint = picture = studio.served(order.name).model.fitted(still_there(values[original]))
        strokes = [resized(x[..., 3:], Extent(*picture.shape[:2])) for x in (values[editor] or {}).get("layers", ())]
        order.mask = mask = np.any([x >= 128 for x in strokes], 0)
        if not mask.any():
            raise UserError("Nothing is painted. Paint over the part of the picture to redraw.")
        drawing = await studio.draw(order)
        updates = {gallery: parts.shown(order, drawing, in_a_row=True), again: gr.update(visible=False)}
        return updates | {controls.note: parts.warnings_of([drawing])}

    def choose(event: gr.SelectData) -> Values:
        return {chosen: event.value["image"]["path"], again: gr.update(visible=True)}

    taken = [original, editor, problem]
    upload.upload(take, [name, upload], taken)
    opened = draw.edit.click(
        lambda text: (gr.Tabs(selected="edit"), text), draw.controls.prompt, [tabs, controls.prompt]
    )
    opened.then(take, [name, draw.chosen], taken)
    again.click(take, [name, chosen], taken)
    gallery.select(choose, None, [chosen, again], show_progress="hidden")
    controls.run(redraw, [name, original, editor], [gallery, again])
