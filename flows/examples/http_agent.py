"""Serves a Python function as an HTTP agent, so that its imports are paid for once. Usage: http_agent.py PORT"""

import json
import sys
import traceback
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from openai import DefaultHttpxClient, OpenAI
from openai_agent import solve

CONNECTIONS = DefaultHttpxClient()


def run(task: dict[str, Any], config: dict[str, Any]) -> str:
    """Replace this with your own agent."""
    client = OpenAI(base_url=config["base_url"], api_key=config["api_key"], http_client=CONNECTIONS)
    return solve(task["instruction"], client, config["model"])


class Handler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        try:
            status, reply = 200, json.dumps({"answer": run(request["task"], request["config"])})
        except Exception:
            status, reply = 500, traceback.format_exc()
        self.send_response(status)
        self.end_headers()
        self.wfile.write(reply.encode())


class Server(ThreadingHTTPServer):
    # A step's rollouts all arrive at once.
    request_queue_size = 1024


if __name__ == "__main__":
    with Server(("127.0.0.1", int(sys.argv[1])), Handler) as server:
        print(f"http://127.0.0.1:{server.server_port}", flush=True)
        server.serve_forever()
