"""OpenAI's Images API: /v1/images/generations, /v1/images/edits and /v1/models."""

import base64
import io
import json
import re
import secrets
import time
from typing import Annotated, Any, Literal

import numpy as np
from fastapi import APIRouter, Request, Response
from fastapi.responses import FileResponse, JSONResponse
from pydantic import BaseModel, Field, ValidationError
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import UploadFile

from mesh_dalle.config.sampling import Sampling
from mesh_dalle.datasets.build.images import IDENTIFYING_SIZE, BadImage, Decoded
from mesh_dalle.datasets.pixels import in_colour, pil_image
from mesh_dalle.inference.model import Model
from mesh_dalle.serving import files, limits
from mesh_dalle.serving.refusals import Refusal
from mesh_dalle.serving.studio import Drawing, Order, Studio

_OPENAIS_MODELS = ("dall-e", "gpt-image", "chatgpt-image")  # which stand for the first model
_WITHOUT_EFFECT = {
    *("quality", "style", "complexity", "moderation", "input_fidelity", "partial_images", "store"),
    *("user", "safety_identifier"),
}
_USAGE = {"input_tokens": 0, "output_tokens": 0, "total_tokens": 0}


class Generation(BaseModel, extra="forbid"):
    """A form's fields are all text. `Sampling` has the limits, and the defaults of those that are None."""

    prompt: str
    model: str = ""
    n: int | None = None
    size: str = "auto"
    response_format: Literal["b64_json", "url"] | None = None
    output_format: Literal["png", "jpeg", "webp"] = "png"
    output_compression: Annotated[int, Field(ge=0, le=100)] = 100
    background: Literal["auto", "opaque", "transparent"] = "auto"
    stream: bool = False
    seed: int = Field(default_factory=lambda: secrets.randbelow(2**31))
    guidance: float | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    best_of: int | None = None
    plausibility: float | None = None
    negative_prompt: str | None = None

    @classmethod
    def of(cls, fields: dict[str, Any]) -> "Generation":
        try:
            return cls(**{key: x for key, x in fields.items() if x is not None and key not in _WITHOUT_EFFECT})
        except ValidationError as error:
            first = error.errors()[0]
            name = str(next(iter(first["loc"]), "a name"))[:100]
            problem = "this server does not know it" if first["type"] == "extra_forbidden" else first["msg"]
            raise Refusal(400, f"{name}: {problem}.", name) from error

    def factor(self, model: Model) -> int:
        """By which its pictures are enlarged."""
        most = max(1, limits.SIDE // max(model.width, model.height))
        sizes = {f"{model.width * factor}x{model.height * factor}": factor for factor in range(1, most + 1)}
        if not (factor := (sizes | {"auto": 1}).get(self.size)):
            usual = ", ".join(size for size, factor in sizes.items() if factor.bit_count() == 1)
            message = f"This model gives {next(iter(sizes))}, or that enlarged up to {most} times, such as {usual}."
            raise Refusal(400, message, "size", "invalid_value")
        if factor > 1 and (self.n or 1) * factor**2 * model.width * model.height > limits.ANSWER_PIXELS:
            raise Refusal(400, f"An answer may have {limits.ANSWER_PIXELS:,} pixels. Lower n or size.", "size")
        return factor

    def is_transparent(self, model: Model) -> bool:
        possible = model.channels == 4 and self.output_format != "jpeg"
        if self.background == "transparent" and not possible:
            raise Refusal(400, "That needs a model that was trained with --transparent, and png or webp.", "background")
        return possible and self.background != "opaque"

    def file_of(self, image: np.ndarray, factor: int, is_transparent: bool) -> bytes:
        shown, file = image if is_transparent or image.shape[2] < 4 else in_colour(image), io.BytesIO()
        enlarged = pil_image(shown.repeat(factor, 0).repeat(factor, 1))
        enlarged.save(
            file, self.output_format, quality=self.output_compression, lossless=self.output_compression == 100
        )
        return file.getvalue()


async def _json_fields(request: Request) -> dict[str, Any]:
    try:
        fields = json.loads(await request.body())
    except (ValueError, RecursionError) as error:
        raise Refusal(400, f"The body is not JSON: {error}.") from error
    if not isinstance(fields, dict):
        raise Refusal(400, "The body must be a JSON object.")
    return fields


def _from_data_url(name: str, reference: Any) -> bytes:
    url = reference.get("image_url") if isinstance(reference, dict) else None
    if not (found := isinstance(url, str) and re.fullmatch(r"data:[^,]*;base64,([\w+/=\s]*)", url, re.ASCII)):
        raise Refusal(400, "Send a file in a form, or a data URL as image_url. This server fetches nothing.", name)
    try:
        return base64.b64decode(found[1])
    except ValueError as error:
        raise Refusal(400, f"The data URL is not base64: {error}.", name) from error


async def _fields_and_files(request: Request) -> tuple[dict[str, Any], list[bytes], bytes | None]:
    """Of an edit: its settings, its images and its mask."""
    if not request.headers.get("content-type", "").startswith("multipart/"):
        fields = await _json_fields(request)
        references, mask = fields.pop("images", None), fields.pop("mask", None)
        images = [_from_data_url("images", x) for x in references] if isinstance(references, list) else []
        return fields, images, None if mask is None else _from_data_url("mask", mask)
    async with request.form() as form:
        sent: list[tuple[str, Any]] = [
            (key, await x.read() if isinstance(x, UploadFile) else x) for key, x in form.multi_items()
        ]
    fields, images = dict(sent), [x for key, x in sent if key in ("image", "image[]")]
    *_, mask = (fields.pop(key, None) for key in ("image", "image[]", "mask"))
    if any(isinstance(x, str) for x in (*images, mask)):
        raise Refusal(400, "image and mask must be files, and not their names.", "image")
    return fields, images, mask


def _image_and_mask(model: Model, image: bytes, mask: bytes | None) -> tuple[Decoded, np.ndarray]:
    """To OpenAI, a mask is where its file is fully transparent or, without one, where the image is."""
    decoded = {}
    for name, file in {"image": image, "mask": mask}.items():
        try:
            if file is not None:
                decoded[name] = Decoded(file, max(model.width, model.height, IDENTIFYING_SIZE))
        except BadImage as error:
            raise Refusal(400, f"Cannot use the {name} ({error}).", name) from error
    name = "image" if mask is None else "mask"
    if (opacity := decoded[name].opacity()) is None or opacity.all():
        raise Refusal(400, f"The {name} has no fully transparent pixel. Those say what to redraw.", name)
    return decoded["image"], opacity == 0


def router(studio: Studio) -> APIRouter:
    routes, started = APIRouter(), int(time.time())

    def name_of(asked: str) -> str:
        if asked in studio.loaded:
            return asked
        if studio.loaded and (not asked or asked.startswith(_OPENAIS_MODELS)):
            return next(iter(studio.loaded))
        known = f"These are: {', '.join(studio.loaded)}." if studio.loaded else "None has a checkpoint loaded yet."
        raise Refusal(404, f"The model {asked[:100]!r} is not served. {known}", "model", "model_not_found")

    def entry(name: str) -> dict[str, Any]:
        model = studio.loaded[name].model
        own = {"size": f"{model.width}x{model.height}", "step": model.step}
        return {"id": name, "object": "model", "created": started, "owned_by": "mesh-dalle", **own}

    def response(request: Request, asked: Generation, drawing: Drawing, name: str) -> Response:
        model, now = drawing.served.model, int(time.time())
        factor, is_transparent = asked.factor(model), asked.is_transparent(model)
        pictures = [asked.file_of(image, factor, is_transparent) for image in drawing.images]
        facts = {"model": name, "size": f"{model.width * factor}x{model.height * factor}"}
        facts |= {"background": "transparent" if is_transparent else "opaque", "output_format": asked.output_format}
        own = {"seed": asked.seed, "warnings": drawing.warnings}
        form = asked.response_format or ("url" if asked.model.startswith("dall-e") else "b64_json")
        if form == "url" and not asked.stream:
            saved = (files.save(f"picture.{asked.output_format}", picture) for picture in pictures)
            data = [{"url": str(request.url_for("picture", place=x.parent.name, name=x.name))} for x in saved]
        else:
            data = [{"b64_json": base64.b64encode(picture).decode()} for picture in pictures]
        if not asked.stream:
            return JSONResponse({"created": now, "data": data, **facts, **own})
        kind = "image_edit.completed" if request.url.path.endswith("edits") else "image_generation.completed"
        usage = _USAGE | {"input_tokens_details": {"image_tokens": 0, "text_tokens": 0}}
        events = (
            {"type": kind, "created_at": now, "quality": "auto", "usage": usage, **x, **facts, **own} for x in data
        )
        return Response(
            "".join(f"event: {kind}\ndata: {json.dumps(x)}\n\n" for x in events), media_type="text/event-stream"
        )

    async def answer(request: Request, fields: dict[str, Any], *edited: Any) -> Response:
        asked = Generation.of(fields)
        order = Order(name_of(asked.model), asked.prompt, Sampling(**Sampling.given_in(vars(asked))))
        model = studio.served(order.name).model
        asked.factor(model), asked.is_transparent(model)  # refused before the work, and not after
        if edited:
            order.inpaint, order.mask = await run_in_threadpool(_image_and_mask, model, *edited)
        return await run_in_threadpool(response, request, asked, await studio.draw(order), order.name)

    @routes.post("/v1/images/generations")
    async def generations(request: Request) -> Response:
        return await answer(request, await _json_fields(request))

    @routes.post("/v1/images/edits")
    async def edits(request: Request) -> Response:
        fields, images, mask = await _fields_and_files(request)
        if len(images) != 1:
            raise Refusal(400, f"An edit takes one image, and this has {len(images)}.", "image")
        return await answer(request, fields, images[0], mask)

    @routes.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [entry(name) for name in studio.loaded]}

    @routes.get("/v1/models/{name:path}")
    async def one_model(name: str) -> dict[str, Any]:
        return entry(name_of(name))

    @routes.get("/pictures/{place}/{name}")
    async def picture(place: str, name: str) -> Response:
        file = files.folder() / place / name
        if not (re.fullmatch(r"[0-9a-f]{32}/picture\.(png|jpeg|webp)", f"{place}/{name}") and file.is_file()):
            raise Refusal(404, "There is no such picture. One is kept for an hour at most.")
        return FileResponse(file)

    @routes.api_route("/v1/{rest:path}", methods=["GET", "POST", "PUT", "DELETE"])
    async def other() -> Response:
        raise Refusal(404, "This server has POST /v1/images/generations, POST /v1/images/edits and GET /v1/models.")

    return routes
