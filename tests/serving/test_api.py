"""OpenAI's own client against the server."""

import asyncio
import base64
import io
import threading

import numpy as np
import openai
import pytest
import shapes
from PIL import Image

import mesh_dalle
from mesh_dalle.config.sampling import Sampling
from mesh_dalle.errors import UserError
from mesh_dalle.serving import limits
from mesh_dalle.serving.studio import Order

TOP = np.arange(16).repeat(24).reshape(16, 24) < 8


@pytest.fixture
def client(served):
    http = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=f"{served.url}v1", api_key="none", max_retries=0, http_client=http)


@pytest.fixture
def pictures(serving):
    return lambda answer: np.stack([serving.pixels(base64.b64decode(x.b64_json)) for x in answer.data])


def png(pixels):
    Image.fromarray(np.asarray(pixels)).save(file := io.BytesIO(), "png")
    return "picture.png", file.getvalue()


def test_a_picture_is_the_one_that_sample_draws(client, serving, pictures, tmp_path):
    settings = {"seed": 7, "guidance": 2.5, "temperature": 3, "best_of": 6, "negative_prompt": "blue", "top_k": 9}
    flags = [f"--{name.replace('_', '-')}={x}" for name, x in settings.items()]
    shapes.run("sample", serving.PLAIN, "--prompt", "red square", "-n", 3, *flags, "--out", tmp_path)
    answer = client.images.generate(prompt="red square", n=3, extra_body=settings)
    np.testing.assert_array_equal(pictures(answer), shapes.pictures(tmp_path))


def test_without_a_seed_each_answer_has_its_own_and_names_it(client, pictures):
    first, second = (client.images.generate(prompt="red", extra_body={"temperature": 5}) for _ in range(2))
    again = client.images.generate(prompt="red", extra_body={"temperature": 5, "seed": first.seed})
    assert first.seed != second.seed and (pictures(again) == pictures(first)).all()


def test_the_models_are_listed_and_openais_names_mean_the_first(client, serving):
    assert {x.id: x.size for x in client.models.list()} == {serving.PLAIN: "16x16", serving.STICKERS: "24x16"}
    assert client.models.retrieve(serving.STICKERS).size == "24x16"
    answer = client.images.generate(prompt="red zebra", model="gpt-image-1", quality="high", user="someone")
    assert answer.model == serving.PLAIN
    with pytest.raises(openai.NotFoundError, match="is not served") as refusal:
        client.images.generate(prompt="red", model="other")
    assert refusal.value.code == "model_not_found"


def test_each_format_holds_the_same_picture(client, serving, pictures):
    asked = {"prompt": "blue square", "model": serving.STICKERS, "extra_body": {"seed": 1}}
    (plain,) = pictures(client.images.generate(**asked))
    (address,) = client.images.generate(**asked, response_format="url", size="72x48").data
    fetched = serving.pixels(openai.DefaultHttpxClient(trust_env=False).get(address.url).content)
    assert plain.shape == (16, 24, 4) and (fetched == plain.repeat(3, 0).repeat(3, 1)).all()
    (event,) = client.images.generate(**asked, stream=True)
    assert event.type == "image_generation.completed"
    assert (serving.pixels(base64.b64decode(event.b64_json)) == plain).all()
    assert (pictures(client.images.generate(**asked, output_format="webp"))[0, ..., 3] == plain[..., 3]).all()
    for opaque in ({"background": "opaque"}, {"output_format": "jpeg"}):
        (on_white,) = pictures(client.images.generate(**asked, **opaque))
        assert on_white.shape == (16, 24, 3) and on_white[0, 0].min() > 240


def test_an_edit_redraws_where_the_mask_is_transparent(client, serving, pictures):
    whole = np.asarray(shapes.sticker("green", "square", 0))
    mask = np.dstack([np.full([16, 24, 3], 255), 255 * ~TOP]).astype(np.uint8)
    asked = {"prompt": "green circle", "model": serving.STICKERS, "n": 2}
    expected = mesh_dalle.load(serving.STICKERS).generate("green circle", 2, inpaint=whole, mask=TOP, seed=3)
    for image in (png(whole), [png(whole)]):
        answer = client.images.edit(image=image, mask=png(mask), **asked, extra_body={"seed": 3})
        np.testing.assert_array_equal(pictures(answer), expected)
    urls = [{"image_url": f"data:image/png;base64,{base64.b64encode(png(x)[1]).decode()}"} for x in (whole, mask)]
    body = asked | {"images": urls[:1], "mask": urls[1], "seed": 3}
    answer = client.post("/images/edits", body=body, cast_to=openai.types.ImagesResponse)
    np.testing.assert_array_equal(pictures(answer), expected)


def test_without_a_mask_the_images_own_clear_pixels_are_redrawn(client, pictures):
    image = np.dstack([np.full([16, 16, 3], 77), 255 * ~TOP[:, :16]]).astype(np.uint8)
    answer = client.images.edit(image=png(image), prompt="red square")
    assert (pictures(answer)[0, 8:] == 77).all() and (pictures(answer)[0, :8] != 77).any()
    assert "infill" in answer.warnings[0]


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"size": "100x100"}, "size", "gives 16x16, or that enlarged up to 128 times, such as 16x16, 32x32"),
        ({"size": "2048x2048", "n": 5}, "size", "Lower n or size"),
        ({"n": limits.PICTURES + 1}, None, f"may have {limits.PICTURES}"),
        ({"best_of": 10**12}, None, "1,000,000,000,000 pictures"),
        ({"n": 0}, None, "n"),
        ({"n": "many"}, "n", "integer"),
        ({"prompt": "a" * (limits.PROMPT + 1)}, None, "2,001 characters"),
        ({"prompt": None}, "prompt", "required"),
        ({"top_p": 7}, None, "top.p"),
        ({"rerank": "/etc"}, "rerank", "does not know it"),
        ({"background": "transparent"}, "background", "--transparent"),
    ],
)
def test_a_bad_request_gets_openais_error_body(client, fields, param, words):
    with pytest.raises(openai.BadRequestError, match=words) as refusal:
        client.images.generate(prompt="red", extra_body=fields)
    assert (refusal.value.type, refusal.value.param) == ("invalid_request_error", param)


def test_a_bad_edit_names_its_cause(client):
    opaque, clear = png(np.zeros([16, 16, 3], np.uint8)), png(np.zeros([5, 9, 4], np.uint8))
    cases = {
        "The image has no fully transparent pixel": {"image": opaque},
        "The mask has no fully transparent pixel": {"image": clear, "mask": opaque},
        "9x5": {"image": opaque, "mask": clear},
        "Cannot use the image": {"image": ("a.png", b"words")},
        "this has 2": {"image": [clear, clear]},
    }
    for words, files in cases.items():
        with pytest.raises(openai.BadRequestError, match=words):
            client.images.edit(prompt="red", **files)
    with pytest.raises(openai.BadRequestError, match="fetches nothing"):
        client.post("/images/edits", body={"prompt": "", "images": [{"image_url": "file:///a.png"}]}, cast_to=dict)


def while_it_is_busy(studio, orders):
    """Their outcomes, when they all arrive during another batch."""

    async def together():
        studio._worker.submit((free := threading.Event()).wait)
        tasks = [asyncio.create_task(studio.draw(order)) for order in orders]
        await asyncio.sleep(0)
        free.set()
        return await asyncio.gather(*tasks, return_exceptions=True)

    return asyncio.run(together())


def test_requests_that_wait_together_share_a_batch_and_leave_each_other_alone(served, serving, monkeypatch):
    model, batches = served.studio.loaded[serving.STICKERS].model, []
    draw, whole = model.draw_together, np.asarray(shapes.sticker("red", "circle", 0))
    monkeypatch.setattr(model, "draw_together", lambda requests: batches.append(len(requests)) or draw(requests))
    cases = [
        ("red square", {"n": 3, "guidance": 2, "temperature": 4}, {}),
        ("blue circle", {"n": 2, "best_of": 5, "seed": 8, "top_k": 3}, {}),
        ("green", {"n": 4, "guidance": 3, "seed": 1}, {"inpaint": whole, "mask": TOP}),
        ("blue", {"n": 2, "temperature": 3}, {}),  # which needs no second pass, and so is a batch of its own
    ]
    orders = [Order(serving.STICKERS, prompt, Sampling(**settings), **edit) for prompt, settings, edit in cases]
    bad = Order(serving.STICKERS, "red", Sampling(guidance=2), whole, TOP[:3])
    refused, *drawings = while_it_is_busy(served.studio, [bad, *orders])
    assert isinstance(refused, UserError) and batches == [3, 1]
    alone = mesh_dalle.load(serving.STICKERS)
    for (prompt, settings, edit), drawing in zip(cases, drawings, strict=True):
        np.testing.assert_array_equal(drawing.images, alone.generate(prompt, **settings, **edit))


def test_a_full_queue_refuses_at_once(served, serving, client, monkeypatch):
    monkeypatch.setattr(limits, "WAITING", 5)
    first, second = while_it_is_busy(served.studio, [Order(serving.PLAIN, "red", Sampling(3)) for _ in range(2)])
    assert len(first.images) == 3 and isinstance(second, limits.Busy)
    with pytest.raises(openai.RateLimitError, match="queue is full"):
        client.images.generate(prompt="red", n=6)
