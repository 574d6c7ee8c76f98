"""Measures the gateway's CPU against vllm-router, which records nothing, and its memory and disk. Linux only.

Usage: gateway_cost.py RLLM_GATEWAY VLLM_ROUTER. Everything runs on 127.0.0.1.
"""

import asyncio
import contextlib
import json
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from replay_worker import IDS, LOGPROBS, allow_many_files, encode, read_message, text

ROUNDS = 3
CALLS_PER_SESSION = 8
Call = tuple[str, bytes]


@dataclass
class Workload:
    name: str
    prompt: int
    completion: int
    gap: float
    calls: int
    clients: int


WORKLOADS = [
    Workload("small", 200, 50, 0, 4000, 16),
    Workload("agent", 8000, 500, 0, 800, 16),
    Workload("paced", 2000, 300, 0.004, 16, 8),
]


@dataclass
class Server:
    process: subprocess.Popen[bytes]
    port: int

    def cpu_seconds(self) -> float:
        threads = Path(f"/proc/{self.process.pid}/task").glob("*/schedstat")
        return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e9

    def megabytes(self, field: str = "VmRSS") -> float:
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.split(f"{field}:")[1].split()[0]) * 1024 / 1e6

    def load(self, calls: Iterable[Call], clients: int = 1) -> bytes:
        """Sends the calls, each a GET if it has no body, and returns the last reply."""
        queue, last = iter(calls), [b""]

        async def client() -> None:
            reader, writer = await asyncio.open_connection("127.0.0.1", self.port, limit=1 << 30)
            for path, body in queue:
                headers = f"host: localhost\r\ncontent-type: application/json\r\ncontent-length: {len(body)}"
                writer.write(f"{'POST' if body else 'GET'} {path} HTTP/1.1\r\n{headers}\r\n\r\n".encode() + body)
                head, last[0] = await read_message(reader)
                if not head.startswith(b"http/1.1 200"):
                    sys.exit(f"{path} failed: {last[0][:200]!r}")
            writer.close()

        async def all_clients() -> None:
            await asyncio.gather(*(client() for _ in range(clients)))

        asyncio.run(all_clients())
        return last[0]


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


@contextlib.contextmanager
def running(command: list[str]) -> Iterator[Server]:
    """Starts a command whose last word is followed by its port."""
    port = free_port()
    process = subprocess.Popen([*command, str(port)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        while process.poll() is None:
            with contextlib.suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
                break
            time.sleep(0.02)
        yield Server(process, port)
    finally:
        process.terminate()
        process.wait()


def gateway(worker: str, folder: str) -> contextlib.AbstractContextManager[Server]:
    return running([sys.argv[1], "serve", "--worker", worker, "--db-path", f"{folder}/traces.db", "--port"])


def router(worker: str) -> contextlib.AbstractContextManager[Server]:
    metrics = ["--prometheus-host", "127.0.0.1", "--prometheus-port", str(free_port())]
    routing = ["--worker-urls", worker, "--policy", "round_robin", "--log-level", "warning"]
    return running([sys.argv[2], *metrics, *routing, "--host", "127.0.0.1", "--port"])


def request(start: int, prompt: int, completion: int, gap: float = 0, **fields: Any) -> bytes:
    messages = [{"role": "user", "content": text(start, prompt)}]
    script = f"{start} {prompt} {completion} {gap}"
    return encode({"model": "replay", "messages": messages, "stream": gap > 0, "user": script, **fields})


def chat(session: object, body: bytes) -> Call:
    return f"/sessions/{session}/v1/chat/completions", body


def microseconds_per_call(server: Server, work: Workload, records: bool) -> float:
    # No two calls of a session share a prefix, so the store has nothing to leave out.
    starts = [10_000 * index for index in range(CALLS_PER_SESSION)]
    bodies = [request(start, work.prompt, work.completion, work.gap) for start in starts]
    calls = [chat(number // len(bodies), bodies[number % len(bodies)]) for number in range(work.calls)]
    if not records:
        calls = [("/v1/chat/completions", body) for _, body in calls]
    server.load([(path.replace("/0/", "/warm/"), body) for path, body in calls[: len(bodies)]], work.clients)
    before = server.cpu_seconds()
    server.load(calls, work.clients)
    return 1e6 * (server.cpu_seconds() - before) / work.calls


def compare_cpu(worker: str) -> None:
    for work in WORKLOADS:
        ours, theirs = [], []
        for _ in range(ROUNDS):
            with tempfile.TemporaryDirectory() as folder, gateway(worker, folder) as server:
                ours.append(microseconds_per_call(server, work, records=True))
            with router(worker) as server:
                theirs.append(microseconds_per_call(server, work, records=False))
        mine, peer = statistics.median(ours), statistics.median(theirs)
        print(f"{work.name}: {mine:,.0f} µs of CPU a call, vllm-router {peer:,.0f}: {mine / peer:.2f}x", flush=True)


def measure_disk(worker: str, turns: int) -> None:
    """One conversation that gains 440 tokens and a reply of 200 at each turn, and is sent whole each time."""
    with tempfile.TemporaryDirectory() as folder:
        with gateway(worker, folder) as server:
            messages = []
            for start in range(0, 640 * turns, 640):
                messages.append({"role": "user", "content": text(start, 440)})
                server.load([chat("long", request(0, start + 440, 200, messages=messages))])
                messages.append({"role": "assistant", "content": text(start + 440, 200)})
        size = sum(file.stat().st_size for file in Path(folder).iterdir())
        export = subprocess.Popen([sys.argv[1], "export", "--db-path", f"{folder}/traces.db"], stdout=subprocess.PIPE)
        exact = 0
        for turn, trace in enumerate(map(json.loads, export.stdout or [])):
            end = 640 * (turn + 1)
            found = trace["prompt_token_ids"] + trace["completion_token_ids"], trace["logprobs"], trace["messages"]
            exact += found == (IDS[:end], LOGPROBS[end - 200 : end], messages[: 2 * turn + 1])
        print(f"{turns} turns: {size / 1e6:.2f} MB on disk, {exact} traces read back exactly", flush=True)


def time_viewer(server: Server) -> None:
    """A filter that matches nothing is the slowest, since it reads every session."""
    scores = ((f"/sessions/{it}/reward", encode({"reward": it % 2, "task_id": it // 8})) for it in range(100_000))
    server.load(scores, 16)
    for page in [
        "list",
        "list?search=nothing",
        "list?outcome=unscored",
        "list?task=nothing",
        "episode?id=5",
        "metrics",
    ]:
        start = time.perf_counter()
        server.load([(f"/ui/api/{page}", b"")])
        print(f"the viewer's {page}: {1e3 * (time.perf_counter() - start):.0f} ms")


def measure_memory(worker: str) -> None:
    with tempfile.TemporaryDirectory() as folder, gateway(worker, folder) as server:
        print(f"idle: {server.megabytes():.0f} MB")
        body = request(0, 200, 50)
        for done in range(20_000, 100_001, 20_000):
            server.load((chat(session, body) for session in range(done - 20_000, done)), 16)
            print(f"after {done:,} sessions: {server.megabytes():.0f} MB", flush=True)
        time_viewer(server)
    with tempfile.TemporaryDirectory() as folder, gateway(worker, folder) as server:
        body = request(0, 2000, 20, 0.25)
        server.load((chat(session, body) for session in range(1000)), 1000)
        print(f"1,000 open streams: at most {server.megabytes('VmHWM'):.0f} MB")


def main() -> None:
    allow_many_files()
    with running([sys.executable, str(Path(__file__).with_name("replay_worker.py"))]) as replay:
        worker = f"http://127.0.0.1:{replay.port}"
        compare_cpu(worker)
        measure_disk(worker, 50)
        measure_disk(worker, 500)
        measure_memory(worker)


if __name__ == "__main__":
    main()
