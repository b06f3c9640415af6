"""What the tabs share: the sampling controls, galleries, and notes in which text stays text."""

import functools
import re
import secrets
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

import gradio as gr

from mesh_dalle.config.sampling import Sampling
from mesh_dalle.datasets.sheets import png_bytes
from mesh_dalle.datasets.words import UNSEEN
from mesh_dalle.errors import failure_of
from mesh_dalle.inference.picture_folder import stem_of
from mesh_dalle.serving import files, limits
from mesh_dalle.serving.studio import FEW, Drawing, Order

Values = dict[Any, Any]  # by component
_GUIDANCE = 2


def as_text(text: str) -> str:
    """Gradio also reads HTML as a template, in which braces and dollars mean something."""
    return re.sub(r"[^\w ]", lambda found: f"&#{ord(found[0])};", text)


def sentences(texts: Iterable[str], kind: str = "") -> str:
    return "".join(f'<p class="{kind}">{as_text(text[:1].upper() + text[1:])}</p>' for text in dict.fromkeys(texts))


def warnings_of(drawings: Iterable[Drawing], *, marked: bool = False) -> str:
    """`marked` says that the tab already marks the unseen words."""
    return sentences(text for each in drawings for text in each.warnings if not (marked and UNSEEN in text))


def note() -> gr.HTML:
    return gr.HTML(elem_classes="note")


def errors_in(place: gr.HTML) -> Callable[[Callable[..., Awaitable[Values]]], Callable[..., Awaitable[Values]]]:
    def decorate(handler: Callable[..., Awaitable[Values]]) -> Callable[..., Awaitable[Values]]:
        @functools.wraps(handler)
        async def handle(*arguments: Any) -> Values:
            try:
                return {place: ""} | await handler(*arguments)
            except Exception as error:
                if not (failure := failure_of(error)):
                    raise
                return {place: sentences([Exception.__str__(failure)], "error")}

        return handle

    return decorate


def gallery(label: str, **more: Any) -> gr.Gallery:
    options: dict[str, Any] = {"columns": 2, "object_fit": "contain", "buttons": ["download"], "interactive": False}
    return gr.Gallery(label=label, elem_classes="pictures", height="auto", **options | more)


def shown(order: Order, drawing: Drawing, *, in_a_row: bool = False) -> Any:
    """A gallery's update. The files have the pictures' true size, and the browser enlarges them."""
    stem, count = f"{stem_of(order.prompt)}-seed-{order.sampling.seed}"[:100], len(drawing.images)
    saved = [str(files.save(f"{stem}-{x}.png", png_bytes(image))) for x, image in enumerate(drawing.images, 1)]
    return gr.update(value=saved, columns=min(count, 4 if in_a_row or count > 4 else 2), selected_index=None)


class Controls:
    """A prompt and its settings. `lay_out` puts all but the prompt on the page."""

    def __init__(self) -> None:
        self.prompt = gr.Textbox(label="Prompt", max_length=limits.PROMPT, max_lines=1)

    def lay_out(self, verb: str) -> None:
        with gr.Row():
            self.button, self._dice = (
                gr.Button(verb, variant="primary", min_width=120),
                gr.Button("New seed", min_width=120),
            )
        self.note, usual = note(), Sampling()
        with gr.Row():
            self._settings: dict[str, Any] = {
                "guidance": gr.Number(_GUIDANCE, label="Guidance", step=0.5, min_width=90),
                "n": gr.Number(FEW, label="Count", min_width=90),
                "seed": gr.Number(usual.seed, label="Seed", min_width=90),
            }
        with gr.Accordion("More settings", open=False):
            self._settings |= {
                "negative_prompt": gr.Textbox(label="Negative prompt", max_length=limits.PROMPT, max_lines=1),
                "temperature": gr.Slider(0, 2, usual.temperature, step=0.05, label="Temperature"),
                "top_p": gr.Slider(0.05, 1, usual.top_p, step=0.05, label="Top-p"),
                "plausibility": gr.Slider(0, 1, usual.plausibility, step=0.01, label="Plausibility"),
                "top_k": gr.Number(usual.top_k, label="Top-k", info="0 is off"),
                "best_of": gr.Number(
                    usual.best_of, label="Best of", info="Draws this many, and keeps the best. 0 is off"
                ),
            }

    def order(self, name: str, values: Values) -> Order:
        given = {key: values[box] for key, box in self._settings.items()}
        whole = {key: int(x) if isinstance(x, float) and x.is_integer() else x for key, x in given.items()}
        return Order(name, values[self.prompt] or "", Sampling(**Sampling.given_in(whole)))

    def run(self, handler: Callable[[Values], Awaitable[Values]], inputs: Iterable[Any], outputs: list[Any]) -> Values:
        """At the button, at Enter, and after a new seed. It returns how, for other events that should do the same."""
        how = {"fn": errors_in(self.note)(handler), "inputs": {self.prompt, *self._settings.values(), *inputs}}
        how |= {"outputs": [*outputs, self.note], "show_progress": "minimal", "show_progress_on": outputs[:1]}
        gr.on([self.button.click, self.prompt.submit], **how)
        self._dice.click(lambda: secrets.randbelow(10**6), None, self._settings["seed"], show_progress="hidden").then(
            **how
        )
        return how
