"""Decides which requests reach the page and the API."""

import base64
import ipaddress
import json
import re
import secrets
from contextlib import suppress
from typing import Any

from starlette.datastructures import MutableHeaders
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mesh_dalle.serving import files, limits
from mesh_dalle.serving.refusals import Refusal

KEY_VARIABLE = "MESH_DALLE_API_KEY"
# Gradio has many more, which proxy, redirect, record and edit code.
_ROUTES = re.compile(
    r"/(|config|theme\.css|favicon\.ico|manifest\.json|(assets|static|svelte|v1|pictures)/.*"
    r"|gradio_api/(app_id|info|cancel|upload|upload_progress|component_server/?|queue/(join|data)|heartbeat/\w+))"
)
_FILE = "/gradio_api/file="
_UPLOADS = re.compile(r"/v1/images/edits|/gradio_api/(upload|component_server/?)")
_POLICY = "default-src 'self' data: blob: 'unsafe-inline' 'unsafe-eval'"


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def _key_in(authorization: str) -> bytes:
    """Clients of the API send a bearer token. A browser asks for a password."""
    scheme, _, value = authorization.partition(" ")
    with suppress(ValueError):
        if scheme.lower() == "basic":
            return base64.b64decode(value).partition(b":")[2]
    return value.strip().encode("latin-1")


def _check_site(request: Request, path: str) -> None:
    """Another site may link to the page, and no more."""
    site, origin = request.headers.get("sec-fetch-site"), request.headers.get("origin")
    if site in ("same-origin", "none") or (request.method == "GET" and path == "/" and not origin):
        return
    if site or (origin and origin.partition("://")[2] != request.headers.get("host")):
        raise Refusal(403, "Other web sites may not call this server.")


def _check_paths(value: dict[str, Any]) -> None:
    """Gradio would copy a file that an event names, or download it."""
    if "path" in value and not files.is_own(value["path"]):
        raise Refusal(403, "This server reads no file but those that it was sent.")


async def _body(request: Request, path: str) -> bytes:
    most, body = limits.UPLOAD_BYTES if _UPLOADS.fullmatch(path) else limits.BODY_BYTES, bytearray()
    too_large = Refusal(413, f"This request may have {most // 2**20} MiB.")
    if int(request.headers.get("content-length", 0)) > most:
        raise too_large
    async for part in request.stream():
        body += part
        if len(body) > most:
            raise too_large
    if path == "/gradio_api/queue/join":
        try:
            json.loads(body, object_hook=_check_paths)
        except (ValueError, RecursionError) as error:
            raise Refusal(400, "The request is not JSON.") from error
    return bytes(body)


class Guard:
    def __init__(self, app: ASGIApp, key: str, secret: str) -> None:
        """A `secret`, such as /5f0c, starts every path. It stands in for the key where a notebook frames the page."""
        self._app, self._key, self._secret = app, key, secret
        self._headers = {"x-content-type-options": "nosniff", "referrer-policy": "same-origin"}
        self._headers["content-security-policy"] = _POLICY if secret else f"{_POLICY}; frame-ancestors 'none'"

    def _checked_path(self, request: Request) -> str:
        whole = request.scope["path"]
        start, path = whole[: len(self._secret)], whole[len(self._secret) :]
        if not secrets.compare_digest(start.encode(), self._secret.encode()):
            raise Refusal(404, "There is nothing at this address.")
        if not (
            self._key or self._secret or is_loopback(request.url.hostname or "")
        ):  # a site's own name for 127.0.0.1
            raise Refusal(403, f"Without {KEY_VARIABLE}, this server answers only as localhost or 127.0.0.1.")
        if path.startswith("/pictures/"):  # whose names cannot be guessed, and which clients fetch with no key
            return path
        _check_site(request, path)
        given = _key_in(request.headers.get("authorization", ""))
        if self._key and not secrets.compare_digest(given, self._key.encode()):
            raise Refusal(
                401, f"Give the server's {KEY_VARIABLE} as the API key or the password.", code="invalid_api_key"
            )
        if not (files.is_own(path.removeprefix(_FILE)) if path.startswith(_FILE) else _ROUTES.fullmatch(path)):
            raise Refusal(404, "There is nothing at this address.")
        return path

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)

        async def replay() -> Message:
            return {"type": "http.request", "body": unread.pop()} if unread else await receive()

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(self._headers)
            await send(message)

        try:
            unread = [await _body(request := Request(scope, receive), self._checked_path(request))]
        except Refusal as refusal:
            return await refusal.response()(scope, receive, send_with_headers)
        except ClientDisconnect:
            return None
        await self._app(scope, replay, send_with_headers)
