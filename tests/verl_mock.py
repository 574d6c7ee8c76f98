"""verl's Tinker server, as far as its rules go. An adapter on our own server stands in for its weights."""

import itertools
import threading

from httpx import Response

TENSOR = {"data": list, "dtype": str, "shape": list}
INPUT = {"chunks": [{"type": str, "tokens": list}]}
DATUM = {"model_input": INPUT, "loss_fn_inputs": dict.fromkeys(["target_tokens", "logprobs", "advantages"], TENSOR)}
PASS = {"data": [DATUM], "loss_fn": str, "loss_fn_config?": dict}
IN_ORDER = {"model_id": str, "seq_id": int, "type": str}
ADAM = dict.fromkeys(["learning_rate", "beta1", "beta2", "eps", "weight_decay", "grad_clip_norm"], float)
LORA = {"rank": int, "seed": int, "train_unembed": bool, "train_mlp": bool, "train_attn": bool}
PARAMS = {"max_tokens": int, "temperature": float, "seed?": int, "stop?": list, "top_k?": int, "top_p?": float}

# The fields that SDK 0.19 sends. The server refuses any other.
SHAPES = {
    "client/config": {"sdk_version": str},
    "get_server_capabilities": {},
    "create_session": {"tags": list, "user_metadata": dict, "sdk_version": str, "type": str},
    "session_heartbeat": {"session_id": str, "type": str},
    "create_model": {"session_id": str, "model_seq_id": int, "base_model": str, "lora_config": LORA, "type": str},
    "create_sampling_session": {"session_id": str, "sampling_session_seq_id": int, "base_model": str, "type": str},
    "retrieve_future": {"request_id": str, "allow_metadata_only": bool},
    "forward": {"model_id": str, "seq_id": int, "forward_input": PASS},
    "forward_backward": {"model_id": str, "seq_id": int, "forward_backward_input": PASS},
    "optim_step": IN_ORDER | {"adam_params": ADAM},
    "save_weights": IN_ORDER | {"path": str},
    "save_weights_for_sampler": IN_ORDER | {"sampling_session_seq_id?": int, "path?": str},
    "load_weights": IN_ORDER | {"path": str, "optimizer": bool},
    "asample": {"sampling_session_id": str, "seq_id": int, "num_samples": int, "prompt": INPUT, "type": str}
    | {"sampling_params": PARAMS, "prompt_logprobs": bool, "topk_prompt_logprobs": int},
}


def fits(value, shape):
    if isinstance(shape, list):
        return all(fits(item, shape[0]) for item in value)
    if not isinstance(shape, dict):
        return isinstance(value, shape)
    fields = {name.removesuffix("?"): it for name, it in shape.items()}
    is_whole = {name for name in shape if not name.endswith("?")} <= value.keys() <= fields.keys()
    return is_whole and all(fits(item, fields[name]) for name, item in value.items())


class Verl:
    def __init__(self):
        self.requests, self.announced, self.read, self.base_samplers = [], set(), set(), set()
        self.newest_sampler, self.lock = None, threading.Lock()

    def count(self, route):
        return sum(seen == route for seen, _ in self.requests)

    def __call__(self, request):
        route, is_json = request.route, "protobuf" not in request.headers.get("content-type", "")
        if not (is_json and route in SHAPES and fits(request.json(), SHAPES[route])):
            return Response(422, json={"detail": f"the request to {route} does not fit the schema"})
        body = request.json()
        self.requests.append((route, request.json()))
        if route == "client/config":
            return Response(200, json={"pjwt_auth_enabled": False, "sample_dispatch_bytes_semaphore_size": 0})
        if route == "retrieve_future":
            return self.retrieve(request, body["request_id"])
        if route == "create_model":
            body["lora_config"]["rank"], self.arrivals = 4, itertools.count(1)
        if route == "asample" and body["sampling_session_id"] not in {self.newest_sampler, *self.base_samplers}:
            return Response(400, json={"detail": "the sampler is stale"})
        if route == "optim_step":
            body["adam_params"]["grad_clip_norm"] = 1.0
        if (wanted := body.get("forward_backward_input")) and wanted["loss_fn"] == "importance_sampling":
            wanted |= {"loss_fn": "cispo", "loss_fn_config": {"clip_low_threshold": 0, "clip_high_threshold": 2}}
        with self.lock:
            if "model_id" in body:
                # Requests run as they arrive, so one that is resent runs twice.
                body["seq_id"] = next(self.arrivals)
            response = request.forward(body)
        if route == "create_sampling_session":
            self.base_samplers.add(response.json()["sampling_session_id"])
        return response

    def retrieve(self, request, id):
        if id in self.read:
            return Response(404, json={"detail": "this result was retrieved already"})
        response = request.forward(accept="application/json")
        if id not in self.announced:
            self.announced.add(id)
            return Response(200, json={"type": "try_again"})
        self.read.add(id)
        self.newest_sampler = response.json().get("sampling_session_id", self.newest_sampler)
        return response
