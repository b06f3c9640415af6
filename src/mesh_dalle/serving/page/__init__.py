"""The web page: a tab for each job."""

import gradio as gr

from mesh_dalle.serving import limits
from mesh_dalle.serving.page import comparing, drawing, editing, watching
from mesh_dalle.serving.studio import Studio

THEME = gr.themes.Default(font=["system-ui", "sans-serif"], font_mono=["ui-monospace", "monospace"])
CSS = """
.pictures img { image-rendering: pixelated; }
.pictures .thumbnail-item { background: repeating-conic-gradient(#aaa 0 25%, #d7d7d7 0 50%) 0 0 / 16px 16px; }
.pictures .grid-wrap { min-height: 0 !important; max-height: none !important; }
.pictures .preview { background: var(--block-background-fill); }
.block.note:not(:has(p)) { display: none; }
.note .html-container { padding: 0; }
.note p { margin: 0 0 4px; overflow-wrap: anywhere; }
.note .error { color: #b91c1c; }
.dark .note .error { color: #fca5a5; }
.note mark { padding: 0 4px; border-radius: 4px; background: #fde68a; color: #000; }
.examples { gap: 6px; }
.examples button { flex: 0 1 auto !important; width: auto; font-weight: normal; }
.command textarea { font-family: var(--font-mono); font-size: 12px; }
@media (max-width: 640px) { .fillable { padding: 8px !important; } }
h2 { white-space: nowrap; }
"""


def build(studio: Studio) -> gr.Blocks:
    sweeps = limits.FILE_SECONDS // 10, limits.FILE_SECONDS  # so that Gradio also forgets the files' names
    with gr.Blocks(title="mesh-dalle", analytics_enabled=False, delete_cache=sweeps) as page:
        with gr.Row(equal_height=True):
            gr.Markdown("## mesh-dalle")
            several, first = len(studio.names) > 1, next(iter(studio.names), None)
            name = gr.Dropdown(studio.names, value=first, label="Model", container=False, visible=several)
        with gr.Tabs(selected="draw" if studio.loaded else "watch") as tabs:
            with gr.Tab("Draw", id="draw"):
                draw = drawing.DrawTab(studio, name)
            with gr.Tab("Edit", id="edit"):
                editing.add(studio, name, draw, tabs)
            with gr.Tab("Compare", id="compare", visible=several):
                comparing.add(studio)
            with gr.Tab("Watch", id="watch", visible=bool(studio.watched)):
                loaded = watching.add(studio, page) if studio.watched else None
        for event in (page.load, name.change, *([loaded.then] if loaded else [])):
            event(draw.examples_of, [name, draw.controls.prompt], draw.offered, show_progress="hidden")
    return page.queue(api_open=False, max_size=limits.CONNECTIONS, default_concurrency_limit=None)
