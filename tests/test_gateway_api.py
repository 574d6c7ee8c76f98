"""Sessions, traces, settings, keys and limits."""

import json
import os
import subprocess
import threading
from urllib.parse import quote

import pytest
from fake_worker import FakeWorker, ids
from gateway_process import HELLO
from harness import GATEWAY, export, wait_until
from openai import OpenAI
from rllm_model_gateway import GatewayClient


def bearer(key):
    return {"authorization": f"Bearer {key}"}


def test_rllms_own_client_drives_the_gateway(start_gateway, worker):
    gateway = start_gateway()
    client = GatewayClient(gateway.url)
    worker_id = client.add_worker(worker.url + "/v1", model_name="fake")
    assert [(it.worker_id, it.url, it.healthy) for it in client.list_workers()] == [(worker_id, worker.url, True)]
    assert client.health() == {"status": "ok"}
    session = client.create_session("suite/task:0", metadata={"a": 1})
    assert gateway.get("/admin/weight_version") == {"weight_version": None}
    gateway.post("/admin/weight_version", weight_version=4)
    OpenAI(base_url=client.get_session_url(session), api_key="none").chat.completions.create(model="m", messages=HELLO)
    client.flush()
    (trace,) = client.get_session_traces(session)
    assert (trace.completion_token_ids, trace.messages, gateway.traces(session)[0]["weight_version"]) == (
        ids(),
        HELLO,
        4,
    )
    assert client.get_trace(trace.trace_id) == trace
    assert client.get_session_info(session)["trace_count"] == 1
    assert [(it["session_id"], it["metadata"]) for it in client.list_sessions()] == [(session, {"a": 1})]
    assert client.delete_session(session) == 1
    client.remove_worker(worker_id)
    assert (client.list_sessions(), client.list_workers()) == ([], [])


@pytest.mark.parametrize("uid", ["suite/v1/task:0", "任务-é-🙂", "a b?c#d%e", "'); DROP TABLE traces; --"])
def test_any_id_is_stored_read_and_deleted_as_it_is(gateway, uid):
    path = quote(uid, safe="/:")
    assert gateway.chat(path).status_code == 200
    assert [(trace["session_id"], trace["session_uid"]) for trace in gateway.traces(path)] == [(uid, uid)]
    assert gateway.http.delete(f"/sessions/{path}").json() == {"deleted": 1}
    assert gateway.http.get(f"/sessions/{path}").status_code == 404


def test_a_bare_call_finds_its_session_by_key_or_header_or_gets_a_new_one(gateway):
    def call(headers):
        return gateway.http.post("/v1/chat/completions", json={"messages": HELLO}, headers=headers)

    key = gateway.post("/sessions", session_uid="keyed")["api_key"]
    named = [call(headers).headers["x-session-uid"] for headers in (bearer(key), {"x-session-uid": "mine"}, {}, {})]
    assert named[:2] == ["keyed", "mine"] and len(set(named)) == 4
    assert [len(gateway.traces(uid)) for uid in named] == [1] * 4


def test_a_closed_session_takes_no_calls_also_after_a_restart(gateway):
    gateway.chat("s/agents/judge")
    gateway.post("/sessions/s/close")
    assert gateway.chat().status_code == 410
    gateway.kill()
    gateway.start()
    assert gateway.chat().status_code == 410
    assert [trace["agent"] for trace in gateway.traces()] == ["judge"]


def test_listings_page_and_export_writes_the_same_traces(gateway):
    for session in "abab":
        body = json.dumps({"messages": HELLO}, indent=1)
        gateway.http.post(f"/sessions/{session}/v1/chat/completions", content=body)
    traces = gateway.post("/traces/query", session_ids=["b", "a", "unknown"])
    assert [trace["session_id"] for trace in traces] == list("abab")
    assert gateway.traces("a", limit=1) + gateway.traces("a", after=traces[0]["trace_id"]) == traces[::2]
    assert gateway.post("/traces/query", session_ids=["a", "b"], since=traces[2]["timestamp"]) == traces[2:]
    assert gateway.get("/sessions", limit=1) + gateway.get("/sessions", after="a") == gateway.get("/sessions")
    assert export(gateway.database) == traces
    assert export(gateway.database, "--session", "b") == traces[1::2]
    assert gateway.post("/sessions/batch_delete", session_ids=["a", "b", "unknown"]) == {"deleted": 4}


@pytest.mark.parametrize(
    "body", [b'{"messages": [', b'{"model": "\xff"}', b"", b"[]", b"null", b'{"a":' + b"[" * 100_000, b'{"n": 1000}']
)
def test_a_bad_body_gets_a_400_and_goes_no_further(gateway, worker, body):
    reply = gateway.http.post("/sessions/s/v1/chat/completions", content=body)
    assert reply.status_code == 400 and reply.json()["error"]["message"]
    assert worker.requests == []


def test_bad_management_requests_get_a_400(gateway):
    requests = [
        ("/admin/workers", {}),
        ("/admin/workers", {"url": "http://user:secret@127.0.0.1:1"}),
        ("/admin/weight_version", {}),
        ("/admin/weight_version", {"weight_version": 1.5}),
        ("/sessions", {"session_id": "a/agents/b"}),
        ("/sessions", {"session_id": "x" * 2000}),
        ("/sessions", {"sampling_parms": {}}),
    ]
    assert [gateway.http.post(path, json=body).status_code for path, body in requests] == [400] * len(requests)


@pytest.mark.parametrize("announced", [True, False])
def test_a_body_past_the_limit_gets_a_413(gateway, announced):
    pieces = [b" " * 2**20] * 65
    reply = gateway.http.post(
        "/sessions/s/v1/chat/completions", content=b"".join(pieces) if announced else iter(pieces)
    )
    assert reply.status_code == 413
    assert gateway.chat().status_code == 200


def test_calls_past_the_limit_get_a_503_until_there_is_room(start_gateway, worker):
    gateway = start_gateway(config={"workers": [worker.url], "max_calls_in_flight": 1})
    release = threading.Event()
    worker.refuse = lambda request: not release.wait(30)
    first = threading.Thread(target=gateway.chat)
    first.start()
    wait_until(lambda: worker.requests)
    assert (gateway.chat().status_code, gateway.metric("refused_calls_total")) == (503, 1)
    release.set()
    first.join()
    assert gateway.chat().status_code == 200


def test_an_agents_key_reaches_inference_only(start_gateway, worker):
    gateway = start_gateway("--worker", worker.url, "--api-key", "agent-key", "--admin-key", "admin-key")
    own = gateway.http.post("/sessions", json={"session_id": "s"}, headers=bearer("admin-key")).json()["api_key"]
    keys = ["wrong", "agent-key", own, "admin-key"]
    assert [gateway.chat(headers=bearer(key)).status_code for key in keys] == [401, 200, 200, 200]
    assert gateway.chat("other", headers=bearer(own)).status_code == 403
    paths = gateway.get("/openapi.json")["paths"]
    managed = [
        (method, path) for path in paths for method in paths[path] if "management" in paths[path][method]["tags"]
    ]
    assert len(managed) > 15
    for method, path in [*managed, ("post", "/sessions/s/v1/load_lora_adapter")]:
        path = path.replace("{session_uid}", "other")
        replies = [gateway.http.request(method, path, headers=bearer(key), content="{}") for key in keys]
        assert [reply.status_code for reply in replies[:3]] == [401, 403, 403], path
        assert replies[3].status_code not in (401, 403) and "no_such_route" not in replies[3].text, path


def test_keys_reach_no_log_no_trace_and_no_other_worker(start_gateway, worker):
    with FakeWorker().running() as keyed:
        keyed.refuse = lambda request: (401, {"error": {"message": "Incorrect key: worker-secret"}})
        workers = [{"url": worker.url}, {"url": keyed.url, "api_key": "worker-secret"}]
        gateway = start_gateway(config={"workers": workers, "admin_key": "admin-secret", "log_level": "DEBUG"})
        gateway.http.headers.update(bearer("admin-secret"))
        own = gateway.post("/sessions", session_id="a")["api_key"]
        seen = [gateway.chat("a", headers=bearer(own)).text, gateway.chat("b").text, str(gateway.get("/admin/workers"))]
    gateway.stop()
    everything = "".join([*seen, gateway.log, gateway.database.read_text("latin-1")])
    assert "Incorrect key" in everything and not any(key in everything for key in ["-secret", own])
    assert (set(worker.keys), set(keyed.keys)) == ({None}, {"Bearer worker-secret"})


def test_pages_of_other_sites_cannot_manage(gateway):
    rebound = {"origin": "http://evil.example", "host": "evil.example"}
    for headers in [{"origin": "http://evil.example"}, {"origin": "null"}, rebound]:
        assert gateway.http.post("/admin/flush", headers=headers).status_code == 403
    assert gateway.http.post("/admin/flush", headers={"origin": gateway.url}).status_code == 200


@pytest.mark.parametrize(
    ("flags", "config", "cause"),
    [
        (["--host", "0.0.0.0"], "", "--allow-unauthenticated"),
        (["--api-key", "same", "--admin-key", "same"], "", "differ"),
        (["--worker", "localhost:8000"], "", "http://"),
        ([], "routing_policy: my.Policy", "Python class"),
        ([], "helth_check_interval: 1", "nearest is `health_check_interval`"),
        ([], "health_check_interval: -1", "health_check_interval"),
    ],
)
def test_bad_settings_are_refused_at_start(tmp_path, flags, config, cause):
    (tmp_path / "gateway.yaml").write_text(config)
    command = [GATEWAY, "serve", "--port", "0", "--config", "gateway.yaml", *flags]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, timeout=10)
    assert result.returncode == 1 and cause in result.stderr
    assert os.listdir(tmp_path) == ["gateway.yaml"]


def test_rllms_settings_work_and_flags_beat_variables_which_beat_the_file(start_gateway, worker):
    switches = {"add_logprobs": False, "add_return_token_ids": True, "strip_vllm_fields": False, "sync_traces": False}
    config = {**switches, "workers": [{"url": worker.url}], "store_worker": "sqlite", "log_level": "nonsense"}
    config |= {"renderer_family": "auto", "routing_policy": None, "cumulative_token_mode": False}
    variables = {"RLLM_GATEWAY_STORE": "memory", "RLLM_GATEWAY_LOG_LEVEL": "nonsense"}
    gateway = start_gateway("--log-level", "WARNING", config=config, env=variables)
    assert gateway.chat().json()["choices"][0]["token_ids"] == ids()
    assert gateway.traces()[0]["logprobs"] == [] and not gateway.database.exists()


def test_scored_sessions_are_fed_in_order_once_and_across_a_restart(gateway):
    for path in ["b", "b/agents/judge", "a"]:
        gateway.chat(path)
    score = {"reward": 1, "task_id": 3, "signals": [{"name": "style", "value": 0.5}], "trajectories": {"judge": -1}}
    gateway.post("/sessions/a/close", task={"question": "Why?"}, artifacts={"answer": "42"})
    for _ in range(2):
        gateway.post("/sessions/b/reward", **score)
    assert gateway.http.post("/sessions/b/reward", json={**score, "reward": 0}).status_code == 409
    assert [gateway.http.post("/sessions/c/reward", json=it).status_code for it in ({}, {"reward": "1"})] == [400, 400]
    assert gateway.chat("b").status_code == 410
    gateway.post("/sessions/a/reward", reward=0)
    page = gateway.get("/episodes", limit=1)
    gateway.kill()
    gateway.start()
    (first,), rest = page["episodes"], gateway.get("/episodes", after=page["cursor"])
    assert (first["id"], first["task"]["id"], first["is_correct"]) == ("b", "3", True)
    found = [(it["name"], it["reward"], it["signals"], it["steps"][0]["response_ids"]) for it in first["trajectories"]]
    assert found == [("agent", 1, {"style": 0.5}, ids()), ("judge", -1, {"style": 0.5}, ids())]
    assert [(it["task"]["instruction"], it["artifacts"]) for it in rest["episodes"]] == [("Why?", {"answer": "42"})]
    assert gateway.get("/episodes", after=rest["cursor"]) == {**rest, "episodes": []}
    assert [episode["id"] for episode in gateway.get("/episodes", state="closed")["episodes"]] == ["a", "b"]


def test_a_waiting_pull_is_woken_by_a_score(gateway):
    threading.Timer(0.2, gateway.post, ["/sessions/late/reward"], {"reward": 2}).start()
    assert [episode["reward"] for episode in gateway.get("/episodes", wait=50)["episodes"]] == [2]
