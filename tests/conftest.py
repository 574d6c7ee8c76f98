import contextlib
import functools
import json
import socket

import pytest
from fake_worker import FakeWorker
from gateway_process import Gateway
from harness import Run, python, started, write_jsonl
from programs.letters import letters
from services import serve

pytest.register_assert_rewrite("sandbox_promises", "sandboxed")


@pytest.fixture(autouse=True)
def end_started_processes():
    yield
    while started:
        process = started.pop()
        process.kill()
        process.wait()


@pytest.fixture
def only_loopback():
    if [name for _, name in socket.if_nameindex() if name.startswith(("en", "eth", "wl"))]:
        pytest.fail("run this through `make interop`, which takes the network away")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    @functools.cache
    def make(architecture="qwen2"):
        from tiny_models import make_model

        return make_model(architecture, tmp_path_factory.mktemp(architecture))

    return make


@pytest.fixture
def tasks(tmp_path):
    rows = [{"id": f"t{n}", "question": f"Say something about {7**n}.", "answer": n} for n in range(10)]
    return write_jsonl(tmp_path / "tasks.jsonl", rows)


@pytest.fixture(scope="session")
def letters_url():
    with serve(letters) as url:
        yield url


@pytest.fixture
def run(tmp_path, tiny_model, tasks, letters_url):
    """A short run of the built-in agent on a tiny model."""
    return Run(
        tmp_path / "run",
        model=tiny_model(),
        agent="chat",
        evaluator=letters_url,
        train_dataset=tasks,
        batch_size=2,
        group_size=4,
        max_tokens=8,
        max_steps=1,
        lora_rank=4,
        lr=0.01,
    )


@pytest.fixture
def server(tiny_model, tmp_path):
    from tinker_servers import TinkerServer

    return TinkerServer(tiny_model(), tmp_path / "served")


@pytest.fixture
def remote(run, server):
    """The same run, on our own server of the Tinker API."""
    from remote_runs import remote_twin

    return remote_twin(run, server)


@pytest.fixture
def script(tmp_path):
    """Makes a command line from Python code, which can use what programs/inline.py defines."""

    def make(code):
        path = tmp_path / f"script-{abs(hash(code))}.txt"
        path.write_text(code)
        return python("inline.py", path)

    return make


@pytest.fixture
def worker():
    with FakeWorker().running() as worker:
        yield worker


@pytest.fixture
def start_gateway(tmp_path_factory):
    gateways = []

    def start(*flags, config=None, env=None):
        folder = tmp_path_factory.mktemp("gateway")
        (folder / "gateway.yaml").write_text(json.dumps(config or {}))
        gateways.append(Gateway(folder, "--config", folder / "gateway.yaml", *flags, env=env))
        return gateways[-1]

    yield start
    for gateway in gateways:
        gateway.kill()


@pytest.fixture
def gateway(start_gateway, worker):
    return start_gateway("--worker", worker.url)


@pytest.fixture
def scripted(start_gateway, tmp_path_factory):
    """Starts a gateway that renders a template, by name or as a tokenizer, for a model that says the replies."""
    from scripted_model import ScriptedModel, make_tokenizer

    def start(replies, template="qwen3", context=1_000_000, **config):
        if isinstance(template, str):
            tokenizer, folder = make_tokenizer(template, tmp_path_factory.getbasetemp())
        else:
            tokenizer, folder = template, tmp_path_factory.mktemp("tokenizer")
            tokenizer.save_pretrained(folder)
        model = stack.enter_context(ScriptedModel(tokenizer).running())
        model.script, model.context = list(replies), context
        return start_gateway("--worker", model.url, "--tokenizer", folder, config=config), model

    with contextlib.ExitStack() as stack:
        yield start
