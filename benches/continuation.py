"""What the 50th turn of a 32,000-token session costs the gateway, with token continuation and without. Linux only.

Usage: continuation.py RLLM_GATEWAY
"""

import json
import statistics
import sys
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

from gateway_cost import chat, running
from replay_worker import encode
from transformers import AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TURNS, ASKED_TOKENS, REPLY_TOKENS, SESSIONS = 50, 430, 200, 5

tokenizer = AutoTokenizer.from_pretrained(MODEL)
# Real prose, since a tokenizer's speed depends on the text.
PROSE = tokenizer.encode((Path(__file__).parent.parent / "LICENSE").read_text().replace("   ", "")) * 20


class Worker(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        self.answer("application/json", encode({"data": [{"id": "m", "max_model_len": 65536}]}))

    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["content-length"]))
        ids = [*PROSE[: REPLY_TOKENS - 1], tokenizer.eos_token_id]
        choice = {"token_ids": ids, "logprobs": {"token_logprobs": [-1.0] * len(ids)}, "finish_reason": "stop"}
        self.answer("text/event-stream", b"data: %s\n\ndata: [DONE]\n\n" % encode({"choices": [choice]}))

    def answer(self, kind: str, body: bytes) -> None:
        self.send_response(200)
        self.send_header("content-type", kind)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_: Any) -> None:
        pass


def last_turn(worker: str, continuation: bool) -> tuple[float, int]:
    """The gateway's CPU milliseconds for the last turn, and that turn's tokens."""
    with tempfile.TemporaryDirectory() as folder:
        settings = {"workers": [worker], "tokenizer": MODEL, "token_continuation": continuation}
        Path(folder, "gateway.yaml").write_text(json.dumps({**settings, "db_path": f"{folder}/traces.db"}))
        with running([sys.argv[1], "serve", "--config", f"{folder}/gateway.yaml", "--port"]) as server:
            server.load([("/health", b"")])
            costs = []
            for session in range(SESSIONS):
                messages = []
                for start in range(0, TURNS * ASKED_TOKENS, ASKED_TOKENS):
                    messages.append({"role": "user", "content": tokenizer.decode(PROSE[start : start + ASKED_TOKENS])})
                    before = server.cpu_seconds()
                    reply = json.loads(server.load([chat(session, encode({"messages": messages}))]))
                    messages.append(reply["choices"][0]["message"])
                costs.append(1e3 * (server.cpu_seconds() - before))
    return statistics.median(costs), reply["usage"]["total_tokens"]


def main() -> None:
    with ThreadingHTTPServer(("127.0.0.1", 0), Worker) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        (fast, tokens), (full, _) = (last_turn(f"http://127.0.0.1:{server.server_port}", on) for on in (True, False))
    print(f"turn {TURNS}, at {tokens:,} tokens: {fast:.1f} ms continued, {full:.1f} ms rendered in full")
    print(f"continuing costs {fast / full:.2f} of a full render")


if __name__ == "__main__":
    main()
