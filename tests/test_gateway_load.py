"""Many sessions and large prompts at once. The bounds are loose: benches/ has the figures."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from gateway_cost import Server, chat, request, running
from harness import ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.fixture
def gateway(start_gateway):
    with running([sys.executable, str(ROOT / "benches/replay_worker.py")]) as worker:
        yield start_gateway("--worker", f"http://127.0.0.1:{worker.port}")


def test_memory_does_not_grow_with_what_10000_sessions_store(gateway):
    server, body = Server(gateway.process, gateway.port), request(0, 1000, 20)
    server.load((chat(session, body) for session in range(1000)), clients=8)
    memory, stored = server.megabytes(), gateway.metric("database_bytes")
    server.load((chat(session, body) for session in range(1000, 10_000)), clients=8)
    assert gateway.metric("database_bytes") - stored > 80e6
    assert server.megabytes() - memory < 20


def test_400_prompts_of_100000_tokens_are_each_stored_once_while_health_answers(gateway):
    server, body, health_checks = Server(gateway.process, gateway.port), request(0, 100_000, 20), 0
    with ThreadPoolExecutor() as pool:
        calls = pool.submit(server.load, [chat(session, body) for session in range(400)], clients=400)
        while not calls.done():
            health_checks += gateway.http.get("/health").is_success
        calls.result()
    assert health_checks > 5
    assert [session["trace_count"] for session in gateway.get("/sessions")] == [1] * 400
    assert len(gateway.traces(399)[0]["prompt_token_ids"]) == 100_000
    gateway.kill()
    gateway.database.unlink()
