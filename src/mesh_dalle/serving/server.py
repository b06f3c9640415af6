"""The page and the API on a port, served from a thread."""

import asyncio
import html
import logging
import secrets
import socket
import sys
import threading
from collections.abc import Mapping
from typing import Any

import gradio as gr
import uvicorn
from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from mesh_dalle.engines.interface import Engine
from mesh_dalle.errors import Failure, UserError, failure_of
from mesh_dalle.runs.stored_model import StoredModel
from mesh_dalle.serving import files, images_api, limits, page
from mesh_dalle.serving.guard import Guard
from mesh_dalle.serving.refusals import Refusal
from mesh_dalle.serving.studio import Studio

_SECONDS_BETWEEN_SWEEPS = 30
_FRAME_HEIGHT = 760


async def _refusal(_: Request, error: Exception) -> Response:
    if isinstance(error, Refusal):
        return error.response()
    if isinstance(error, HTTPException):
        return Refusal(error.status_code, error.detail).response()
    if isinstance(error, limits.Busy):
        return Refusal(429, str(error), code="rate_limit_exceeded").response()
    failure = failure_of(error) or Failure("The server met a bug. Its console has the details.")
    return Refusal(400 if isinstance(failure, UserError) else 500, Exception.__str__(failure)).response()


def _app(studio: Studio, secret: str) -> FastAPI:
    files.folder()  # before Gradio looks for its own
    handlers: Any = dict.fromkeys([Refusal, HTTPException, Failure, Exception], _refusal)
    app = FastAPI(openapi_url=None, exception_handlers=handlers)
    app.include_router(images_api.router(studio), prefix=secret)
    off: dict[str, Any] = dict.fromkeys(["ssr_mode", "mcp_server", "enable_monitoring", "run_history", "pwa"], False)
    return gr.mount_gradio_app(
        app, page.build(studio), secret or "/", footer_links=[], show_error=False, theme=page.THEME, css=page.CSS, **off
    )


def listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise UserError(f"Cannot listen on {host}, port {port} ({error}). Choose another --port or --host.") from error


class Server:
    def __init__(self, studio: Studio, listener: socket.socket, key: str = "", secret: str = "") -> None:
        self._studio, self._listener, self._secret = studio, listener, secret
        host, self.port = listener.getsockname()[:2]
        host = socket.gethostname() if host in ("0.0.0.0", "::") else f"[{host}]" if ":" in host else host
        self.url = f"http://{host}:{self.port}{secret}/"
        options: dict[str, Any] = {
            "ws": "none",
            "limit_concurrency": limits.CONNECTIONS,
            "timeout_graceful_shutdown": 1,
        }
        self._http = uvicorn.Server(
            uvicorn.Config(Guard(_app(studio, secret), key, secret), log_level="error", **options)
        )
        self._thread = threading.Thread(target=asyncio.run, args=(self._serve(),), daemon=True)
        self._thread.start()
        while not self._http.started:
            self._thread.join(0.02)
            if not self._thread.is_alive():
                raise Failure("The server did not start.")

    async def _serve(self) -> None:
        serving = asyncio.create_task(self._http.serve([self._listener]))
        while not (await asyncio.wait([serving], timeout=_SECONDS_BETWEEN_SWEEPS))[0]:
            await asyncio.to_thread(files.sweep)

    def wait(self) -> None:
        self._thread.join()

    def close(self) -> None:
        logging.getLogger("uvicorn.error").setLevel(logging.CRITICAL)  # an open page's streams end only when cancelled
        self._http.should_exit = True
        self._thread.join()
        self._studio.close()

    def _repr_html_(self) -> str:
        if "google.colab" in sys.modules:  # whose machine the browser reaches only through its proxy
            show = sys.modules["google.colab"].output.serve_kernel_port_as_iframe
            show(self.port, path=f"{self._secret}/", height=_FRAME_HEIGHT)
            return ""
        return (
            f'<iframe src="{html.escape(self.url)}" width="100%" height="{_FRAME_HEIGHT}" style="border: 0"></iframe>'
        )


def in_a_notebook(source: StoredModel, engine: Engine, settings: Mapping[str, Any], port: int) -> Server:
    """With a `Model` of its own, since the notebook may go on using the other."""
    listener, studio = listen("127.0.0.1", port), Studio(engine, settings)
    studio.add(source.folder, source)
    return Server(studio, listener, secret=f"/{secrets.token_hex(16)}")
