"""The real gateway binary on a free port."""

import json
import os
import re
import subprocess

import httpx
from harness import GATEWAY, wait_until

HELLO = [{"role": "user", "content": "Hello"}]


class Gateway:
    def __init__(self, folder, *flags, env=None):
        self.folder, self.flags, self.env = folder, list(map(str, flags)), env or {}
        self.database = folder / "traces.db"
        self.log_file = folder / "gateway.log"
        self.start()

    def start(self, port=0):
        command = [GATEWAY, "serve", "--port", str(port), "--db-path", self.database, *self.flags]
        with self.log_file.open("w") as log:
            self.process = subprocess.Popen(command, stderr=log, env={**os.environ, **self.env})
        wait_until(lambda: "listening" in self.log or self.process.poll() is not None)
        assert self.process.poll() is None, self.log
        self.port = int(re.search(r"listening on \S+:(\d+)", self.log)[1])
        self.url = f"http://127.0.0.1:{self.port}"
        self.http = httpx.Client(base_url=self.url, timeout=60, trust_env=False, verify=False)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def stop(self):
        self.process.terminate()
        assert self.process.wait(30) == 0

    @property
    def log(self):
        return self.log_file.read_text()

    def get(self, path, **query):
        return self.http.get(path, params=query).raise_for_status().json()

    def post(self, path, **body):
        return self.http.post(path, json=body).raise_for_status().json()

    def chat(self, session="s", messages=HELLO, headers=None, **fields):
        body = {"model": "fake", "messages": messages, **fields}
        return self.http.post(f"/sessions/{session}/v1/chat/completions", json=body, headers=headers)

    def traces(self, session="s", **query):
        return self.get(f"/sessions/{session}/traces", **query)

    def metric(self, name):
        return float(re.search(rf"^rllm_gateway_{re.escape(name)} (\S+)", self.http.get("/metrics").text, re.M)[1])


def events(response):
    """The data of a stream's events, parsed, apart from the closing [DONE]."""
    data = [line[6:] for line in response.text.split("\n") if line.startswith("data: ")]
    return [item if item == "[DONE]" else json.loads(item) for item in data]


def streamed_text(response, index=0):
    *chunks, done = events(response)
    assert done == "[DONE]"
    choices = [choice for chunk in chunks for choice in chunk["choices"] if choice["index"] == index]
    return "".join(choice.get("text") or choice.get("delta", {}).get("content") or "" for choice in choices)
