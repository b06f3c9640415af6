"""Who may call the server, what it serves, and how it starts and ends."""

import os
import re
import signal
from pathlib import Path

import forks
import httpx
import pytest
import shapes

import mesh_dalle
from mesh_dalle.serving import files, limits, server

KEY, DRAW = "0123456789abcdef", {"prompt": "red"}


def visitor(url, **options):
    return httpx.Client(base_url=url, trust_env=False, timeout=60, **options)


@pytest.mark.parametrize(
    "headers",
    [
        {"origin": "http://other.invalid"},
        {"origin": "null"},
        {"origin": "http://127.0.0.1:1"},
        {"sec-fetch-site": "cross-site"},
        {"sec-fetch-site": "same-site"},
        {"host": "rebound.invalid", "origin": "http://rebound.invalid", "sec-fetch-site": "same-origin"},
    ],
)
def test_other_web_sites_cannot_call_it(served, headers):
    site = visitor(served.url, headers=headers)
    answers = [site.post(path, json=DRAW) for path in ("v1/images/generations", "gradio_api/queue/join")]
    for answer in (*answers, site.get("config"), site.options("v1/models")):
        assert answer.status_code == 403 and "access-control-allow-origin" not in answer.headers


def test_a_key_guards_the_page_and_the_api(serving):
    with serving.of(serving.PLAIN, key=KEY) as running:
        for path in ("", "config", "v1/models", "theme.css"):
            assert visitor(running.url).get(path).status_code == 401
            assert visitor(running.url, auth=(KEY, "wrong")).get(path).status_code == 401
            assert visitor(running.url, auth=("anyone", KEY)).get(path).status_code == 200
        client = visitor(running.url, headers={"authorization": f"Bearer {KEY}", "host": "box.invalid"})
        assert client.post("v1/images/generations", json=DRAW).status_code == 200


def test_it_serves_no_file_but_its_own(served, serving, tmp_path):
    (secret := tmp_path / "secret.png").write_bytes(b"secret")
    own, site = files.save("own.png", b"own"), visitor(served.url)
    assert site.get(f"gradio_api/file={own}").content == b"own"
    for path in (secret, f"{own.parent}/%2e%2e/%2e%2e/%2e%2e{secret}", f"{serving.PLAIN}/config.json", "README.md"):
        assert site.get(f"gradio_api/file={path}").status_code == 404
    for path in ("pictures/%2e%2e/secret.png", f"static/%2e%2e/%2e%2e/%2e%2e{secret}", "gradio_api/proxy=a", "docs"):
        assert site.get(path).status_code in (403, 404)
    event = {"fn_index": 0, "session_hash": "a", "data": [{"path": str(secret), "meta": {"_type": "gradio.FileData"}}]}
    assert site.post("gradio_api/queue/join", json=event).status_code == 403


def test_a_large_or_broken_body_is_refused(served, monkeypatch):
    monkeypatch.setattr(limits, "UPLOAD_BYTES", 2**21)
    site = visitor(served.url)
    assert site.post("v1/images/generations", content=iter([b" " * 2**19] * 3)).status_code == 413
    for path in ("v1/images/edits", "gradio_api/upload"):
        assert site.post(path, files={"image": bytes(2**21)}).status_code == 413
    for body in (b"{", b"[]", b"[" * 10**5, b"\xff", b'{"prompt": "", "guidance": NaN}'):
        answer = site.post("v1/images/generations", content=body)
        assert answer.status_code == 400 and answer.json()["error"]["message"], body[:30]


def test_old_files_go_and_then_the_oldest_past_the_limit(monkeypatch):
    monkeypatch.setattr(limits, "FILE_BYTES", 25 * 10**5)
    saved = [files.save("a.png", bytes(10**6)) for _ in range(4)]
    for file, age in zip(saved, [limits.FILE_SECONDS + 9, -10, -20, -30], strict=True):
        for path in (file, file.parent):
            os.utime(path, (0, path.stat().st_mtime - age))
    files.sweep()
    assert [file.exists() for file in saved] == [False, False, True, True]


def test_another_host_needs_a_key_and_a_taken_port_is_named(serving, monkeypatch):
    monkeypatch.setenv("MESH_DALLE_API_KEY", "short")
    assert "export MESH_DALLE_API_KEY=" in shapes.refusal("serve", serving.PLAIN, "--host", "0.0.0.0")
    with server.listen("127.0.0.1", 0) as taken:
        assert "another --port" in shapes.refusal("serve", serving.PLAIN, "--port", taken.getsockname()[1])


def test_a_notebook_frames_the_page_at_an_address_that_cannot_be_guessed(serving):
    running = mesh_dalle.load(serving.PLAIN).serve()
    assert f'<iframe src="{running.url}"' in running._repr_html_()
    assert visitor(running.url).post("v1/images/generations", json=DRAW).status_code == 200
    assert visitor(f"http://127.0.0.1:{running.port}").get("v1/models").status_code == 404
    running.close()
    with pytest.raises(httpx.ConnectError):
        visitor(running.url).get("")


@pytest.mark.slow
def test_ctrl_c_ends_it_cleanly(serving, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    code = f"import tempfile; tempfile.tempdir = None; {forks.COMMAND}"
    with forks.Process(code, "serve", serving.PLAIN, "--port", 0) as process:
        process.wait_for("Ctrl-C stops it.")
        site = visitor(re.search(r"Open (\S+)", process._err.read_text())[1])
        assert site.post("v1/images/generations", json=DRAW | {"response_format": "url"}).status_code == 200
        assert list(Path(tmp_path).glob("mesh-dalle-serve-*/*/picture.png"))
        with site.stream("GET", "gradio_api/heartbeat/abc"):  # as an open page does
            process.send_signal(signal.SIGINT)
            result = process.result()
    assert (result.status, result.err.partition("stops it.\n")[2].split()[-1:]) == (0, ["Stopped."])
    assert "Traceback" not in result.err and not list(tmp_path.glob("mesh-dalle-serve-*"))
