"""A client for a gateway's management routes. docs/gateway.md describes what they return."""

import json
import urllib.error
import urllib.request
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote, urlencode

from rllm_train import _json

Json = dict[str, Any]


class GatewayError(RuntimeError):
    """The gateway refused a request."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(f"{status}: {message}")
        self.status = status


@dataclass
class Session:
    """Give `base_url` and `api_key` to an OpenAI client."""

    uid: str
    base_url: str
    api_key: str = field(repr=False)


class GatewayClient:
    def __init__(self, url: str = "http://127.0.0.1:9090", admin_key: str | None = None, timeout: float = 330) -> None:
        self.url = url.rstrip("/")
        self.timeout = timeout
        self._headers = {"content-type": "application/json"}
        if admin_key:
            self._headers["authorization"] = f"Bearer {admin_key}"
        # A proxy could not reach a gateway on this machine's loopback.
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def create_session(
        self,
        uid: str | None = None,
        *,
        metadata: Mapping[str, Any] | None = None,
        sampling_params: Mapping[str, Any] | None = None,
    ) -> Session:
        created = self._send("POST", "/sessions", session_uid=uid, metadata=metadata, sampling_params=sampling_params)
        return Session(created["session_uid"], self.url + created["url"], created["api_key"])

    def sessions(self, *, after: str | None = None, limit: int | None = None) -> list[Json]:
        return list(self._send("GET", "/sessions", after=after, limit=limit))

    def traces(self, uid: str, *, include_failed: bool = False) -> list[Json]:
        """A session's traces, oldest first."""
        return list(self._send("GET", f"{_path(uid)}/traces", status="all" if include_failed else None))

    def close(self, uid: str, *, task_id: str | None = None, task: Any = None, artifacts: Json | None = None) -> None:
        """Ends a session, for a trainer's evaluator to score."""
        self._send("POST", f"{_path(uid)}/close", task_id=task_id, task=task, artifacts=artifacts)

    def reward(
        self,
        uid: str,
        reward: float,
        *,
        task_id: str | None = None,
        task: Any = None,
        artifacts: Json | None = None,
        is_correct: bool | None = None,
        signals: Mapping[str, float] | None = None,
        trajectories: Mapping[str, float] | None = None,
    ) -> None:
        """Ends a session, and scores it."""
        score = {"reward": float(reward), "is_correct": is_correct, "signals": signals, "trajectories": trajectories}
        self._send("POST", f"{_path(uid)}/reward", task_id=task_id, task=task, artifacts=artifacts, **score)

    def episodes(self, *, after: int = 0, wait: float = 0) -> Json:
        """One page of scored episodes. Its `cursor` is the next page's `after`."""
        return dict(self._send("GET", "/episodes", after=after, wait=wait))

    def delete(self, uid: str) -> None:
        self._send("DELETE", _path(uid))

    def _send(self, method: str, path: str, /, **fields: Any) -> Any:
        given = {name: value for name, value in fields.items() if value is not None}
        if method == "POST":
            url, body = self.url + path, _json.dumps(given, strict=True).encode()
        else:
            url, body = f"{self.url}{path}?{urlencode(given)}", None
        try:
            with self._opener.open(
                urllib.request.Request(url, body, self._headers, method=method), timeout=self.timeout
            ) as response:
                return json.load(response)
        except urllib.error.HTTPError as error:
            raise GatewayError(error.code, error.read().decode(errors="replace")) from None


def _path(uid: str) -> str:
    return f"/sessions/{quote(uid, safe='')}"
