"""Every model call that the gateway refuses leaves a failed trace in its session."""

import concurrent.futures
import json
import socket
import threading

import pytest
from gateway_process import HELLO
from harness import export, wait_until

ROUTES = ["chat/completions", "completions", "responses", "messages"]
UNREADABLE = {
    "torn": b'{"messages": [',
    "a list": b"[]",
    "empty": b"",
    "not UTF-8": b'{"user": "\xff"}',
    "too deep": b'{"x": ' + b"[" * 200 + b"]" * 200 + b"}",
}


def statuses(gateway, session="s"):
    return [(it["status"], it["metadata"]["error"]["status"]) for it in gateway.traces(session, status="all")]


def test_a_body_that_cannot_be_read_is_stored_by_its_start(gateway):
    for route in ROUTES:
        for body in UNREADABLE.values():
            assert gateway.http.post(f"/sessions/s/v1/{route}", content=body).status_code == 400
    assert statuses(gateway) == [("failed", 400)] * len(ROUTES) * len(UNREADABLE)
    assert export(gateway.database, "--all")[0]["raw_request"] == {"body_start": '{"messages": ['}
    assert gateway.traces() == []


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("messages", {"max_tokens": 4, "messages": [*HELLO, {"content": "{"}]}),
        ("messages", {"max_tokens": 4, "messages": 7}),
        ("responses", {"input": "Hello", "background": True}),
        ("responses", {"input": "Hello", "previous_response_id": "resp_unknown"}),
    ],
)
def test_a_request_that_cannot_be_translated_is_stored_whole(gateway, route, body):
    response = gateway.http.post(f"/sessions/s/agents/judge/v1/{route}", json=body)
    (trace,) = gateway.traces(status="all")
    assert (trace["agent"], trace["raw_request"]) == ("judge", body)
    assert trace["metadata"]["error"]["message"] == response.json()["error"]["message"]


def test_a_body_that_is_too_large_leaves_a_trace(gateway):
    with socket.create_connection(("127.0.0.1", gateway.port)) as connection:
        head = "POST /sessions/s/v1/messages HTTP/1.1\r\nHost: localhost\r\nContent-Length: 4000000000\r\n\r\n"
        connection.sendall(head.encode())
        assert b" 413 " in connection.recv(100)
    assert statuses(gateway) == [("failed", 413)]


def test_a_call_that_finds_the_gateway_full_leaves_a_trace(start_gateway, worker):
    gateway = start_gateway("--worker", worker.url, config={"max_calls_in_flight": 1})
    has_arrived, may_end = threading.Event(), threading.Event()
    worker.refuse = lambda _: has_arrived.set() or not may_end.wait(60)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        first = pool.submit(gateway.chat, "first")
        wait_until(has_arrived.is_set)
        status = gateway.chat().status_code
        may_end.set()
    assert (first.result().status_code, status, statuses(gateway)) == (200, 503, [("failed", 503)])


def test_counting_tokens_and_a_closed_session_leave_none(gateway):
    gateway.chat()
    assert gateway.http.post("/sessions/s/v1/messages/count_tokens", content=b"{").status_code == 400
    gateway.post("/sessions/s/close")
    assert gateway.http.post("/sessions/s/v1/chat/completions", content=json.dumps([])).is_client_error
    assert [trace["status"] for trace in gateway.traces(status="all")] == ["complete"]
