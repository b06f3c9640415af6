"""The tab that draws a prompt."""

import shlex
from dataclasses import fields
from typing import Any

import gradio as gr

from mesh_dalle.config.options import flag_of
from mesh_dalle.config.sampling import Sampling
from mesh_dalle.serving import limits
from mesh_dalle.serving.page import parts
from mesh_dalle.serving.page.parts import Values
from mesh_dalle.serving.studio import EXAMPLES, Order, Studio

_ALL = "The command that draws these again"


def command_of(order: Order, path: str, flags: list[str]) -> str:
    def words(flag: str, value: object) -> list[str]:
        return [f"{flag}={value}"] if str(value).startswith("-") else [flag, str(value)]

    changed = {x.name: value for x in fields(Sampling) if (value := getattr(order.sampling, x.name)) != x.default}
    settings = [word for key, x in {"prompt": order.prompt, **changed}.items() for word in words(flag_of(key), x)]
    return shlex.join(["mesh-dalle", "sample", path, *settings, *flags, "--out", "samples"])


class DrawTab:
    def __init__(self, studio: Studio, name: gr.Dropdown) -> None:
        self._studio, self._name, self.chosen = studio, name, gr.State()
        with gr.Row():
            with gr.Column():
                self.controls, unseen = parts.Controls(), parts.note()
                with gr.Row(elem_classes="examples"):
                    examples = [gr.Button(size="sm", min_width=0, visible=False) for _ in range(EXAMPLES)]
                self.controls.lay_out("Draw")
            with gr.Column():
                self._gallery = parts.gallery("Pictures", show_label=False)
                self.edit = gr.Button("Edit this picture", visible=False)
                self._command = gr.Textbox(label=_ALL, buttons=["copy"], interactive=False, elem_classes="command")
        prompt, self.offered = self.controls.prompt, [self.controls.prompt, *examples]
        how = self.controls.run(self._draw, [name], [self._gallery, self._command, self.edit])
        for button in examples:
            button.click(None, button, prompt, js="text => text").then(**how)
        typed = [prompt.change, name.change]
        gr.on(typed, self._unseen, [name, prompt], unseen, show_progress="hidden", trigger_mode="always_last")
        self._gallery.select(self._choose, None, [self.chosen, self._command, self.edit], show_progress="hidden")

    def examples_of(self, name: str, prompt: str) -> list[Any]:
        texts = self._studio.loaded[name].examples if name in self._studio.loaded else []
        buttons = [gr.update(value=text, visible=bool(text)) for text in [*texts, *[""] * EXAMPLES][:EXAMPLES]]
        return [gr.skip() if prompt or not texts else texts[0], *buttons]

    def _unseen(self, name: str, prompt: str) -> str:
        served = self._studio.loaded.get(name)
        words = served.model.unseen_words(prompt[: limits.PROMPT]) if served and prompt else []
        marks = " ".join(f"<mark>{parts.as_text(word)}</mark>" for word in words)
        return marks and f"<p>The model never saw {marks}</p>"

    async def _draw(self, values: Values) -> Values:
        drawing = await self._studio.draw(order := self.controls.order(values[self._name], values))
        return {
            self._gallery: parts.shown(order, drawing),
            self._command: gr.update(value=command_of(order, drawing.served.path, [*self._studio.flags]), label=_ALL),
            self.edit: gr.update(visible=False),
            self.controls.note: parts.warnings_of([drawing], marked=True),
        }

    def _choose(self, event: gr.SelectData) -> list[Any]:
        label = f"The command that draws it again, as picture {int(event.index) + 1}"
        return [event.value["image"]["path"], gr.update(label=label), gr.update(visible=True)]
