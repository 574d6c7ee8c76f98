"""Our Tinker server as a process, and go-betweens that make it misbehave or keep another server's rules."""

import contextlib
import json
import os
import subprocess
from http.server import BaseHTTPRequestHandler

import httpx
from harness import TRAIN, started
from services import listen


class TinkerServer:
    def __init__(self, model, folder, *flags, cwd=None):
        self.cwd = cwd
        self.command = [TRAIN, "serve", "--model", model, "--output", folder, "--device", "cpu", *flags]
        self.start()

    def start(self, port=0):
        environment = {name: value for name, value in os.environ.items() if name != "TINKER_API_KEY"}
        self.process = subprocess.Popen(
            [*self.command, f"--port={port}"], stdout=subprocess.PIPE, env=environment, cwd=self.cwd
        )
        started.append(self.process)
        self.url = self.process.stdout.readline().split()[-1].decode()

    def restart(self):
        self.process.kill()
        self.process.wait()
        self.start(self.url.rsplit(":", 1)[1])


class Request:
    def __init__(self, handler, client):
        self.method, self.path, self.client = handler.command, handler.path, client
        self.route = self.path.removeprefix("/api/v1/")
        self.body = handler.rfile.read(int(handler.headers.get("content-length", 0)))
        self.headers = {name.lower(): value for name, value in handler.headers.items()}
        del self.headers["host"]
        self.headers.pop("content-length", None)

    def json(self):
        return json.loads(self.body or "{}")

    def forward(self, body=None, **headers):
        content = self.body if body is None else json.dumps(body)
        return self.client.request(self.method, self.path, content=content, headers=self.headers | headers)


@contextlib.contextmanager
def go_between(upstream, answer):
    """Serves `answer(request)`: a response, or None to hang up."""

    class Handler(BaseHTTPRequestHandler):
        def handle_request(self):
            response = answer(Request(self, client))
            with contextlib.suppress(OSError):
                if response is not None:
                    self.send_response(response.status_code)
                    for name, value in response.headers.items():
                        self.send_header(name, value)
                    self.end_headers()
                    self.wfile.write(response.content)

        do_GET = do_POST = do_DELETE = handle_request

        def log_message(self, *_):
            pass

    with httpx.Client(base_url=upstream, trust_env=False, verify=False, timeout=60) as client, listen(Handler) as url:
        yield url
