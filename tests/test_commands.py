"""`eval`, `export`, datasets in other formats, the Rust example, and the files in configs/."""

import json
import re
import subprocess
from http.server import BaseHTTPRequestHandler

import pyarrow.parquet
import pytest
import reference
import yaml
from harness import BIN, ROOT, TRAIN, Run, read_jsonl
from services import listen, serve
from tinker_servers import TinkerServer


def test_eval_at_a_url_reports_pass_at_k_and_keeps_the_key_from_the_agent(run, worker, tasks):
    worker.kind = "openai"
    verdicts = {f"t{n}": iter([n < 5, False, False, False]) for n in range(10)}
    with serve(lambda task, episode: next(verdicts[task["id"]])) as evaluator:
        flags = {"base_url": worker.url, "model": "theirs", "val_dataset": tasks, "group_size": 4}
        run.evaluate(evaluator=evaluator, env={"OPENAI_API_KEY": "sk-mine"}, **flags)
    (metrics,) = run.metrics
    assert [metrics[f"val/pass@{k}"] for k in (1, 2, 4)] == [0.125, 0.25, 0.5]
    assert metrics["val/accuracy_low"] < metrics["val/reward_mean"] == 0.125 < metrics["val/accuracy_high"]
    assert len(run.episodes(0)) == metrics["episodes/total"] == 40 and "pass@4 0.500" in run.result.stdout
    assert set(worker.keys) == {"Bearer sk-mine"} and {request["model"] for request in worker.requests} == {"theirs"}


@pytest.mark.parametrize("rank", [4, "null"])
def test_a_checkpoint_its_export_and_transformers_all_agree(run, tasks, tmp_path, rank):
    run.train(val_dataset=tasks, max_steps=2, lora_rank=rank)
    exported = tmp_path / "exported"
    subprocess.run([TRAIN, "export", "--model", run.output, "--output", exported], check=True)
    for number, model in enumerate([run.checkpoint(2), exported]):
        evaluation = Run(tmp_path / f"eval-{number}", **run.flags).evaluate(
            model=model, val_dataset=tasks, group_size=1
        )
        assert evaluation.series("val/reward_mean") == run.series("val/reward_mean")
        traces = evaluation.traces().values()
        assert reference.largest_gap(reference.AutoModelForCausalLM.from_pretrained(exported), traces) < 1e-3
    assert reference.largest_gap(reference.load(run.flags["model"]), traces) > 0.05


@pytest.mark.parametrize("compression", ["snappy", "zstd"])
def test_a_parquet_file_on_the_hub_keeps_its_types(run, tmp_path, compression):
    rows = [
        {"id": 7, "prompt": [{"role": "user", "content": "Hé"}], "answer": 1.5, "extra": {"tags": ["a"], "none": None}}
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "rows", compression=compression)
    content = (tmp_path / "rows").read_bytes()

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(200 if self.path == "/datasets/me/sums/resolve/main/data/train.parquet" else 404)
            for name, value in [("etag", '"1"'), ("x-repo-commit", "c" * 40), ("content-length", len(content))]:
                self.send_header(name, value)
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(content)

    with listen(Hub) as hub:
        variables = {"HF_ENDPOINT": hub, "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "0"}
        run.train(train_dataset="hf://datasets/me/sums/data/train.parquet", env=variables)
    assert run.episodes(1)[0]["task"] == {"id": "7", "instruction": rows[0]["prompt"], "metadata": rows[0]}


def test_the_rust_example_trains(tiny_model, tmp_path):
    settings = [
        f"model.name={tiny_model()}",
        f"output={tmp_path}/run",
        "training.total_steps=2",
        "data.train_batch_size=1",
    ]
    subprocess.run([BIN / "examples/custom_flow", *settings], check=True, cwd=ROOT)
    assert [line["optimizer/steps"] for line in read_jsonl(tmp_path / "run/metrics.jsonl")[1:]] == [1, 1]


@pytest.mark.parametrize("config", sorted((ROOT / "configs").glob("*.yaml")), ids=lambda path: path.stem)
def test_each_config_runs_on_a_tiny_model(run, config, tmp_path):
    settings = yaml.safe_load(config.read_text())
    # Our own server plays the others, which have tests of their own.
    is_remote = settings.get("backend") == "remote"
    run.flags["base_url"] = TinkerServer(run.flags["model"], tmp_path / "served").url if is_remote else None
    given = {"agent": settings.get("agent", "chat"), "evaluator": settings.get("evaluator", "math"), "lora_rank": None}
    tasks = settings["data"].get("train", "hf://")
    tasks = run.flags["train_dataset"] if tasks.startswith("hf://") else tasks
    run.train(
        "data.val=null",
        "training.val_before_train=false",
        *([] if is_remote else ["local.kv_cache_gb=1"]),
        config=config,
        train_dataset=tasks,
        **given,
    )
    assert run.metrics[0]["calls/total"] >= 8 and run.metrics[0]["episodes/failed"] == 0


def test_every_setting_is_documented_with_its_default(run, tmp_path):
    defaults = Run(
        tmp_path / "defaults", **{key: run.flags[key] for key in ["model", "agent", "evaluator", "train_dataset"]}
    )
    saved = yaml.safe_load((defaults.train(max_steps=1, batch_size=1, max_tokens=1).output / "config.yaml").read_text())
    flat = {
        f"{top}.{key}": it for top, section in saved.items() if isinstance(section, dict) for key, it in section.items()
    }
    flat |= {key: value for key, value in saved.items() if not isinstance(value, dict)}
    documented = dict(re.findall(r"^\| `([\w.]+)` \| `(.*?)` \|", (ROOT / "docs/configuration.md").read_text(), re.M))
    assert documented.keys() == flat.keys()
    changed = {"agent", "evaluator", "output", "model.name", "data.train", "training.total_steps", "local.device"}
    for key in flat.keys() - changed - {"data.train_batch_size", "data.max_response_length"}:
        assert json.loads(documented[key]) == flat[key], key
