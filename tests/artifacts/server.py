"""A loopback HTTP server that counts requests and injects faults."""

import contextlib
import gzip
import re
import threading
import time
from collections import defaultdict, namedtuple
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

Request = namedtuple("Request", "path target headers time")


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *args):
        pass

    def do_GET(self):
        server = self.server
        path = unquote(urlsplit(self.path).path)
        server.requests.append(Request(path, self.path, self.headers, time.monotonic()))
        name = path.rsplit("/", 1)[-1]
        body = server.files.get(path)
        queued = server.faults[name]
        fault = queued.pop(0) if queued else server.always.get(name, server.always.get("*"))
        if body is None:
            self.reply(404)
        else:
            (fault or serve)(self, body)

    def reply(self, code, body=b"", headers=(), sent_bytes=None):
        self.send_response(code)
        self.send_header("Content-Length", str(len(body)))
        for name, value in dict(headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.server.sent_bytes += len(body[:sent_bytes])
        self.wfile.write(body[:sent_bytes])


class Server(ThreadingHTTPServer):
    request_queue_size = 1024

    def __init__(self, tls=None, handler=Handler):
        super().__init__(("127.0.0.1", 0), handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.files = {}
        self.faults = defaultdict(list)  # by file name: one for each of the next requests
        self.always = {}
        self.requests = []
        self.sent_bytes = 0
        self.stopped = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()

    def handle_error(self, request, client_address):
        pass  # clients hang up on purpose

    def publish(self, bundle, prefix=""):
        self.files |= {f"{prefix}/{name}": data for name, data in bundle.tree.items()}
        return self.url + prefix

    def requests_for(self, name):
        return [request for request in self.requests if request.path.endswith(f"/{name}")]

    def take_names(self):
        """The names requested since the last call."""
        requests, self.requests = self.requests, []
        return sorted(request.path.rsplit("/", 1)[-1] for request in requests)

    def stop(self):
        self.stopped.set()
        self.shutdown()
        self.server_close()


def serve(handler, body, sent_bytes=None):
    match = re.fullmatch(r"bytes=(\d+)-(\d*)", handler.headers.get("Range", ""))
    if not match:
        return handler.reply(200, body, sent_bytes=sent_bytes)
    start, end = int(match[1]), min(int(match[2] or len(body)), len(body) - 1)
    if start >= len(body):
        return handler.reply(416)
    headers = {"Content-Range": f"bytes {start}-{end}/{len(body)}"}
    handler.reply(206, body[start : end + 1], headers, sent_bytes)


def ignore_range(handler, body):
    handler.reply(200, body)


def status(code, **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    return lambda handler, body: handler.reply(code, b"no", headers)


def instead(other_body, **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    return lambda handler, body: handler.reply(200, other_body, headers)


def compressed(handler, body):
    handler.reply(200, gzip.compress(body), {"Content-Encoding": "gzip"})


def slow(seconds):
    def fault(handler, body):
        time.sleep(seconds)
        serve(handler, body)

    return fault


def silent(handler, body):
    handler.server.stopped.wait()


def cut_after(num_bytes, then_stall=False):
    def fault(handler, body):
        serve(handler, body, num_bytes)
        if then_stall:
            handler.server.stopped.wait()
        handler.close_connection = True

    return fault


def drip(pieces, seconds_apart):
    def fault(handler, body):
        handler.reply(200, body, sent_bytes=0)
        step = -(-len(body) // pieces)
        for start in range(0, len(body), step):
            time.sleep(seconds_apart)
            handler.wfile.write(body[start : start + step])

    return fault


def endless(chunk=bytes(1 << 16), **headers):
    def fault(handler, body):
        handler.send_response(200)
        for name, value in headers.items():
            handler.send_header(name.replace("_", "-"), value)
        handler.end_headers()
        handler.close_connection = True
        with contextlib.suppress(OSError):
            while not handler.server.stopped.is_set():
                handler.wfile.write(chunk)

    return fault
