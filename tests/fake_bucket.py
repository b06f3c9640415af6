"""Cloud Storage on loopback, for TensorFlow's own client: it has pages, counts bytes and fails when told to.

The client has no endpoint setting, but libcurl obeys `https_proxy`. So this accepts CONNECT and then speaks TLS itself,
with a throwaway certificate, and forwards nothing. It has its own process, since the client may hold Python's lock.
"""

import ast
import contextlib
import itertools
import json
import multiprocessing
import re
import ssl
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from multiprocessing.managers import BaseManager
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit

import trustme

URL = "gs://bucket"
PAGE_SIZE = 8
_VARYING = re.compile(r"\d{10}\.\d+|(?<=tempstate)\d+|(?<=\.)\d+(?=/?$)")  # a time, a random name or an offset
# TensorFlow reads these as it loads. TensorFlow 2.15 lacks the last two, and retries a 503 for three minutes.
QUICK_CLIENT = {
    "GCS_READAHEAD_BUFFER_SIZE_BYTES": str(2**16),
    "GCS_STAT_CACHE_MAX_AGE": "0",
    "GCS_RETRY_CONFIG_MAX_RETRIES": "1",
    "GCS_RETRY_CONFIG_INIT_DELAY_TIME_US": "0",
}


class Request(NamedTuple):
    """The same in every run of a command, whatever the clock says and however its threads interleave."""

    kind: str
    name: str
    nth: int


class Served(NamedTuple):
    request: Request
    status: int
    uploaded: int
    downloaded: int


class Fault(NamedTuple):
    first: Request
    status: int
    extent: str = "once"  # or "again", for every later request of that kind and name, or "outage", for all later ones


class Reply(NamedTuple):
    status: int
    body: bytes | dict = b""
    headers: tuple = ()


class Bucket:
    def __init__(self, certificate_file):
        self._objects, self._generations, self._uploads = {}, {}, {}
        self._numbers, self._lock, self._open = itertools.count(1), threading.Lock(), threading.Event()
        self.watch()
        self.slow_down(0, float("inf"))
        authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        authority.issue_cert("www.googleapis.com", "storage.googleapis.com").configure_cert(tls)
        authority.cert_pem.write_to_path(certificate_file)
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.bucket, self._server.tls = self, tls
        self._server.socket.listen(128)
        threading.Thread(target=self._server.serve_forever, daemon=True).start()

    def port(self):
        return self._server.server_port

    def objects(self, prefix=""):
        with self._lock:
            return {name: content for name, content in self._objects.items() if name.startswith(prefix)}

    def put(self, objects):
        for name, content in objects.items():
            self._objects[name], self._generations[name] = content, next(self._numbers)

    def hold_only(self, objects):
        self._objects.clear()
        self.put(objects)

    def watch(self, fault=None, held=None, together=1):
        """Starts the record afresh. Reads of the object `held` wait until the next call.

        A look at a shard is answered only when `together` of them are waiting.
        """
        self._served, self._seen, self._fault, self._struck, self._held = [], Counter(), fault, False, held
        self._open.set()
        self._meeting = threading.Barrier(together, timeout=60)
        self._open = threading.Event()

    def slow_down(self, seconds_a_request, bytes_a_second):
        self._latency, self._rate = seconds_a_request, bytes_a_second

    def served(self):
        return list(self._served)

    def _fails(self, request):
        if not self._fault:
            return False
        first, _, extent = self._fault
        self._struck |= request == first
        return request == first or (
            self._struck and (extent == "outage" or (extent, request[:2]) == ("again", first[:2]))
        )

    def answer(self, method, url, headers, body):
        kind, name, act = self._route(method, url, headers, body)
        time.sleep(self._latency + len(body) / self._rate)
        if (kind, name) == ("read", self._held):
            self._open.wait(120)
        if kind == "stat" and name.endswith(".tfrecords"):
            self._meeting.wait()
        with self._lock:
            steady = _VARYING.sub("N", name)
            self._seen[kind, steady] += 1
            request = Request(kind, steady, self._seen[kind, steady])
            reply = Reply(self._fault.status, {"error": {"message": "as told"}}) if self._fails(request) else act()
            self._served.append(Served(request, reply.status, len(body), len(reply.body) if kind == "read" else 0))
        return reply

    def _route(self, method, url, headers, body):
        path, query = urlsplit(url).path, dict(parse_qsl(urlsplit(url).query))
        if path == "/upload/storage/v1/b/bucket/o":
            name = query["name"]
            if query["uploadType"] == "media":
                return "make folder", name, lambda: Reply(412) if name in self._objects else self._store(name, body)
            if "upload_id" in query:
                return "upload", name, lambda: self._upload(query["upload_id"], name, headers["Content-Range"], body)
            location = f"https://www.googleapis.com{url}&upload_id={next(self._numbers)}"
            return "begin upload", name, lambda: Reply(200, headers=[("Location", location)])
        if path == "/storage/v1/b/bucket":
            return "stat", "", lambda: Reply(200, {"name": "bucket"})
        if path == "/storage/v1/b/bucket/o":
            return "list", query.get("prefix", ""), lambda: self._list(query)
        if path.startswith("/bucket/"):
            name = unquote(path.removeprefix("/bucket/"))
            return "read", name, lambda: self._read(name, headers["Range"])
        if not path.startswith("/storage/v1/b/bucket/o/"):
            return "other bucket", path, lambda: Reply(404)
        name, *rest = map(unquote, path.split("/")[6:])
        if rest == ["compose"]:
            return "compose", name, lambda: self._compose(name, body)
        if rest:
            return "copy", f"{name} to {rest[-1]}", lambda: self._join(rest[-1], [name])
        if method == "DELETE":
            return "delete", name, lambda: Reply(404 if self._objects.pop(name, None) is None else 204)
        return "stat", name, lambda: self._stat(name)

    def _stat(self, name):
        if name not in self._objects:
            return Reply(404)
        size, generation = str(len(self._objects[name])), str(self._generations[name])
        return Reply(200, {"size": size, "generation": generation, "updated": "2026-01-01T00:00:00.000Z"})

    def _store(self, name, content):
        self.put({name: content})
        return Reply(200, {"done": True})

    def _upload(self, number, name, content_range, body):
        if content_range and "*" in content_range:  # the client asks how much has arrived, which is all or nothing
            return Reply(200 if number in self._uploads else 308)
        self._uploads[number] = name
        return self._store(name, body)

    def _join(self, name, sources):
        if not all(source in self._objects for source in sources):
            return Reply(404)
        return self._store(name, b"".join(self._objects[source] for source in sources))

    def _compose(self, name, body):
        try:
            sources = ast.literal_eval(body.decode())["sourceObjects"]  # the client's JSON has single quotes
        except SyntaxError:
            return Reply(400)
        return self._join(name, [source["name"] for source in sources])

    def _read(self, name, byte_range):
        if name not in self._objects:
            return Reply(404)
        first, last = map(int, re.findall(r"\d+", byte_range))
        return Reply(206, part) if (part := self._objects[name][first : last + 1]) else Reply(416)

    def _list(self, query):
        prefix, entries = query.get("prefix", ""), set()
        for name in (name for name in self._objects if name.startswith(prefix)):
            folder, slash, _ = name[len(prefix) :].partition("/")
            entries.add((prefix + folder + slash, "prefixes") if slash and "delimiter" in query else (name, "items"))
        left = sorted(entry for entry in entries if entry[0].encode().hex() > query.get("pageToken", ""))
        page, listing = left[: min(PAGE_SIZE, int(query.get("maxResults", PAGE_SIZE)))], {}
        for name, field in page:
            listing.setdefault(field, []).append({"name": name} if field == "items" else name)
        return Reply(200, listing | ({"nextPageToken": page[-1][0].encode().hex()} if page != left else {}))


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_CONNECT(self):
        self.send_response(200)
        self.end_headers()
        self.close_connection = True
        with contextlib.suppress(OSError), self.server.tls.wrap_socket(self.connection, server_side=True) as tunnel:
            _Handler(tunnel, self.client_address, self.server)

    def _body(self):
        if self.headers["Transfer-Encoding"] != "chunked":
            return self.rfile.read(int(self.headers["Content-Length"] or 0))
        chunks = []
        while not chunks or chunks[-1]:
            chunks.append(self.rfile.read(int(self.rfile.readline(), 16) + 2)[:-2])
        return b"".join(chunks)

    def _serve(self):
        status, body, headers = self.server.bucket.answer(self.command, self.path, self.headers, self._body())
        body = json.dumps(body).encode() if isinstance(body, dict) else body
        self.send_response(status)
        for header in (*headers, ("Content-Length", len(body))):
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_POST = do_PUT = do_DELETE = _serve

    def log_message(self, *_):
        pass


class _Manager(BaseManager):
    pass


_Manager.register("Bucket", Bucket)


@contextlib.contextmanager
def running(folder):
    """The bucket, and the environment that sends all of the client's requests to it."""
    certificate = str(folder / "authority.pem")
    with _Manager(ctx=multiprocessing.get_context("spawn")) as manager:
        bucket = manager.Bucket(certificate)
        proxy = f"http://127.0.0.1:{bucket.port()}"
        environment = {"https_proxy": proxy, "no_proxy": "", "NO_PROXY": "", "CURL_CA_BUNDLE": certificate}
        yield bucket, environment | {"GOOGLE_AUTH_TOKEN_FOR_TESTING": "x", "NO_GCE_CHECK": "true"}


def upload(bucket, folder, prefix):
    bucket.put({f"{prefix}/{x.relative_to(folder)}": x.read_bytes() for x in folder.rglob("[!.]*") if x.is_file()})
    return f"{URL}/{prefix}"


def download(bucket, prefix, folder):
    for name, content in bucket.objects(f"{prefix}/").items():
        if not name.endswith("/"):
            path = folder / name.removeprefix(f"{prefix}/")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
    return folder
