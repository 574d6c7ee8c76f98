"""Each server keeps a connection whose request it answered before the body came."""

import http.client
from urllib.parse import urlsplit

from tinker_servers import TinkerServer
from viewer_process import view


def answer_early(url, requests):
    """The statuses of requests on one connection, each of which sends its body only once it has its reply."""
    connection, statuses = http.client.HTTPConnection(urlsplit(url).netloc, timeout=10), []
    connection.connect()
    connection.auto_open = False
    for method, path, headers in [*requests, requests[0]]:
        connection.request(method, path, headers={"content-length": "2", **headers})
        reply = connection.getresponse()
        reply.read()
        statuses.append(reply.status)
        connection.send(b"{}")
    connection.close()
    return statuses[:-1]


def test_the_gateway(start_gateway):
    gateway = start_gateway("--admin-key", "admin", "--api-key", "agent")
    requests = [("POST", path, {}) for path in ["/sessions", "/v1/chat/completions", "/nothing"]]
    assert answer_early(gateway.url, [*requests, ("GET", "/health", {})]) == [401, 401, 404, 200]


def test_the_tinker_server(tiny_model, tmp_path):
    requests = [("POST", "/api/v1/asample", {"origin": "null"}), ("POST", "/api/v1/telemetry", {}), ("POST", "/x", {})]
    assert answer_early(TinkerServer(tiny_model(), tmp_path).url, requests) == [403, 200, 404]


def test_the_viewer(run):
    assert answer_early(view(run.train()), [("GET", "/ui", {})]) == [200]
