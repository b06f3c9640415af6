"""Errors as OpenAI's API words them."""

from dataclasses import dataclass

from starlette.responses import JSONResponse

_TYPES = {429: "rate_limit_error", 500: "server_error"}
_HEADERS = {401: {"www-authenticate": 'Basic realm="mesh-dalle", charset="UTF-8"'}, 429: {"retry-after": "1"}}


@dataclass
class Refusal(Exception):
    status: int
    message: str
    param: str | None = None
    code: str | None = None

    def response(self) -> JSONResponse:
        texts = {"message": self.message, "param": self.param, "code": self.code}
        error = {name: text and text.encode(errors="replace").decode() for name, text in texts.items()}
        error["type"] = _TYPES.get(self.status, "invalid_request_error")
        return JSONResponse({"error": error}, self.status, _HEADERS.get(self.status))
