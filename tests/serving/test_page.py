"""The page in a real browser: Debian's chromium, or any on the PATH."""

import re
import shlex
import shutil
from contextlib import closing

import numpy as np
import pytest
import shapes
from PIL import Image
from playwright.sync_api import expect, sync_playwright

import mesh_dalle

pytestmark = pytest.mark.browser
expect.set_options(timeout=30_000)
AS_TEXT = "<img src=x onerror=alert(1)> {{7+7}} ${7+7} $(id) 'q' __b__"


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium")
    assert program, "These tests need chromium: make test-browser"
    no_other_host = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=[*no_other_host, "--enable-unsafe-swiftshader"])


@pytest.fixture
def visit(browser):
    """At its end, it checks that the page asked no other server for anything, and was refused nothing."""
    faults = []

    def open_page(server):
        page = context.new_page()
        page.set_default_timeout(30_000)
        own = (server.url, "data:", "blob:")
        page.on("request", lambda x: x.url.startswith(own) or faults.append(x.url))
        page.on("response", lambda x: x.status < 400 or faults.append(x.url))
        page.on("dialog", faults.append)
        page.goto(server.url)
        return page

    with browser.new_context() as context:
        yield open_page
    assert not faults


def box(page, label):
    return page.get_by_label(label, exact=True).locator("visible=true")


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def thumbnails(page, count):
    expect(found := page.locator(".pictures .thumbnail-lg img:visible")).to_have_count(count)
    return found


def pixels_of(page, images, serving):
    return [serving.pixels(page.request.get(x.get_attribute("src")).body()) for x in images.all()]


def test_drawing(visit, served, serving, tmp_path, monkeypatch):
    page = visit(served)
    expect(box(page, "Prompt")).to_have_value(re.compile("square|circle"))
    page.locator(".examples button:visible").last.click()
    thumbnails(page, 4)
    box(page, "Count").fill("99")
    press(page, "Draw")
    expect(page.locator(".note .error")).to_have_text("That is 99 pictures. A request may have 64.")
    box(page, "Count").fill("3")
    box(page, "Seed").fill("5")
    box(page, "Prompt").fill(f"-red {AS_TEXT}")
    box(page, "Prompt").press("Enter")
    shown = pixels_of(page, images := thumbnails(page, 3), serving)
    assert images.first.evaluate("x => [getComputedStyle(x).imageRendering, x.width > 100]") == ["pixelated", True]
    expect(page.locator(".note .error")).to_have_count(0)
    images.nth(1).click()
    with page.expect_download() as download:
        page.get_by_role("button", name="Download").click()
    assert (serving.pixels(download.value.path().read_bytes()) == shown[1]).all() and shown[1].shape == (16, 16, 3)
    expect(page.get_by_text("The command that draws it again, as picture 2")).to_be_visible()
    command = page.locator(".command textarea").input_value()
    monkeypatch.chdir(tmp_path)
    shapes.run(*shlex.split(command)[1:])
    np.testing.assert_array_equal(shapes.pictures(tmp_path / "samples"), shown)


def test_unseen_words_are_marked_and_names_stay_text(visit, serving, project, tmp_path):
    mesh_dalle.load(project.dalle).export(odd := tmp_path / AS_TEXT)
    with serving.of(project.dalle, odd) as running:
        page = visit(running)
        expect(box(page, "Prompt")).not_to_have_value("")
        box(page, "Prompt").fill("red zebra square")
        expect(page.locator(".note mark")).to_have_text(["zebra"])
        page.get_by_role("tab", name="Compare").click()
        press(page, "Draw all")
        expect(page.locator(".note b")).to_have_text([f"{project.dalle}, step 400", f"{odd}, step 400"])
        page.close()


def paint_the_top(page):
    area = page.locator("#editor canvas").first.bounding_box()
    middle, height = area["x"] + area["width"] / 2, area["y"] + area["height"] * 0.3
    press(page, "Brush")
    page.mouse.move(middle + 90, height)
    page.mouse.down()
    page.mouse.move(middle - 20, height, steps=6)
    page.mouse.up()


@pytest.mark.parametrize("source", ["gallery", "upload"])
def test_editing(visit, served, serving, tmp_path, source):
    page = visit(served)
    if source == "gallery":
        expect(box(page, "Prompt")).not_to_have_value("")
        press(page, "Draw")
        before = pixels_of(page, images := thumbnails(page, 4), serving)[0]
        images.first.click()
    else:
        page.get_by_role("tab", name="Edit").click()
        (tmp_path / "broken.png").write_text("words")
        page.locator("input[type=file]").first.set_input_files(tmp_path / "broken.png")
        expect(page.locator(".note .error")).to_contain_text("that file")
        before = np.full([16, 16, 3], 99, np.uint8)
        Image.fromarray(before).resize((640, 480)).save(tmp_path / "photo.jpg")
    with page.expect_response(re.compile("edited.png")):
        if source == "gallery":
            press(page, "Edit this picture")
        else:
            page.locator("input[type=file]").first.set_input_files(tmp_path / "photo.jpg")
    press(page, "Redraw")
    expect(page.locator(".note .error")).to_contain_text("Nothing is painted")
    paint_the_top(page)
    box(page, "Prompt").fill("green square")
    press(page, "Redraw")
    changed = (np.array(pixels_of(page, thumbnails(page, 4), serving)) != before).any((0, 3))
    assert changed[:8].any() and not changed[8:].any()


def test_comparing(visit, served, serving):
    page = visit(served)
    page.get_by_role("tab", name="Compare").click()
    box(page, "Prompt").fill("blue circle")
    box(page, "Count").fill("2")
    press(page, "Draw all")
    shown = pixels_of(page, thumbnails(page, 4), serving)
    for name, own in {serving.PLAIN: shown[:2], serving.STICKERS: shown[2:]}.items():
        np.testing.assert_array_equal(own, mesh_dalle.load(name).generate("blue circle", 2, guidance=2))


def test_watching(visit, serving, project, tmp_path):
    def train(steps):
        shapes.run(*project.command("dalle", tmp_path / "run", train_steps=steps, predict_steps=1, eval_steps=1))

    train(4)
    with serving.of(tmp_path / "run") as running:
        page = visit(running)
        page.get_by_role("tab", name="Watch").click()
        expect(page.get_by_text("Transformer: step 4. Drawing with step 4.")).to_be_visible()
        expect(page.locator(".vega-embed:visible")).to_have_count(1)
        sheet = page.locator("img[src$='samples.png']")
        first = sheet.get_attribute("src")
        train(12)
        expect(page.get_by_text("Transformer: step 12. Drawing with step 4.")).to_be_visible()
        expect(sheet).not_to_have_attribute("src", first)
        press(page, "Load the newest checkpoint")
        expect(page.get_by_text("Loaded step 12.")).to_be_visible()
        page.get_by_role("tab", name="Draw").click()
        press(page, "Draw")
        expect(page.locator(".command textarea")).to_have_value(re.compile("model.ckpt-12 "))
        page.close()


def test_a_notebooks_frame_draws_and_fits_a_phone(visit, serving):
    with closing(mesh_dalle.load(serving.PLAIN).serve()) as running:
        page = visit(running)
        page.set_viewport_size({"width": 360, "height": 700})
        expect(box(page, "Prompt")).not_to_have_value("")
        press(page, "Draw")
        assert pixels_of(page, thumbnails(page, 4), serving)[0].shape == (16, 16, 3)
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        page.close()
