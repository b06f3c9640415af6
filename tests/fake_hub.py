"""The Hugging Face Hub's file downloads on loopback, for the real client with an empty cache."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

from huggingface_hub import constants

TOKEN = "hf_theRightOne"


def _answer(folder, model, call):
    """The list of a repository's files, or its latest commit."""
    files = {str(x.relative_to(folder)): x for x in folder.rglob("*") if x.is_file()}
    names = [name for name in files if not name.startswith("cache/")]
    if call == "tree":
        return [{"type": "file", "path": name, "size": files[name].stat().st_size, "oid": "b" * 40} for name in names]
    return {"id": f"maker/{model}", "sha": "a" * 40, "siblings": [{"rfilename": name} for name in names]}


@contextmanager
def serving(folder, monkeypatch):
    """maker/public, maker/gated and maker/private all hold the files of `folder`."""
    hub = SimpleNamespace(down=False, fetched=set())

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            model, _, rest = self.path.removeprefix("/maker/").partition("/resolve/")
            if is_api := self.path.startswith("/api/"):
                model, call = self.path.split("/")[4:6]
            file, content = folder / rest.partition("/")[2], b""
            is_known = self.headers.get("Authorization") == f"Bearer {TOKEN}"
            if hub.down:
                status, headers = 503, {}
            elif model not in (("public", "gated", "private") if is_known else ("public",)):
                status, headers = 401, {"X-Error-Code": "GatedRepo" if model == "gated" else "RepoNotFound"}
            elif is_api:
                status, headers, content = 200, {}, json.dumps(_answer(folder, model, call)).encode()
            elif file.is_file():
                hub.fetched.add(file.name)
                content = file.read_bytes()
                status, headers = 200, {"ETag": hashlib.sha256(content).hexdigest()}
            else:
                status, headers = 404, {"X-Error-Code": "EntryNotFound"}
            self.send_response(status)
            for name, value in (headers | {"X-Repo-Commit": "a" * 40, "Content-Length": len(content)}).items():
                self.send_header(name, value)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(content)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(folder / "cache"))
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(folder / "token"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        for variable in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_ENDPOINT"):
            monkeypatch.delenv(variable, raising=False)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            server.shutdown()
