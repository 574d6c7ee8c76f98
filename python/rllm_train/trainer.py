"""Trains, evaluates and checks an agent from Python."""

import json
import os
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from rllm_train import _commands, _json, _process
from rllm_train._forks import Servers
from rllm_train._functions import Function
from rllm_train.config import StrPath, TrainConfig
from rllm_train.results import CheckResult, EvalResult, Finding, TrainError, TrainResult
from rllm_train.types import Task

# A path or another source that `--train-dataset` takes, or rows, as in a list or a Hugging Face dataset.
Dataset = StrPath | Iterable[Any]

INTERRUPTED = 130


class AgentTrainer:
    """`agent_flow` and the evaluators are functions or objects, or texts such as `--agent` and `--evaluator` take."""

    def __init__(
        self,
        *,
        agent_flow: object = None,
        evaluator: object = None,
        group_evaluator: object = None,
        train_dataset: Dataset | None = None,
        val_dataset: Dataset | None = None,
        config: Mapping[str, Any] | StrPath | None = None,
        backend: str | None = None,
    ) -> None:
        if isinstance(config, str | os.PathLike):
            config = TrainConfig(files=[config])
        self.config = config if isinstance(config, TrainConfig) else TrainConfig(config)
        self._settings: dict[str, Any] = {} if backend is None else {"rllm.backend": backend}
        self._functions: list[Function] = []
        for role, given in [("agent", agent_flow), ("evaluator", evaluator), ("group_evaluator", group_evaluator)]:
            if isinstance(given, str):
                self._settings[role] = given
            elif given is not None:
                self._functions.append(Function(role, given))
                self._settings[role] = f"<python {getattr(given, '__name__', type(given).__name__)}>"
        self._datasets = {"data.train": _reusable(train_dataset), "data.val": _reusable(val_dataset)}

    def train(self, *, resume: bool = False) -> TrainResult:
        """Trains to the last step. With `resume`, it goes on from the last checkpoint in the run's folder."""
        result = self._run(["--resume"] if resume else [])
        output = Path(result["output"])
        history = _read_metrics(output)
        return TrainResult(
            output=output,
            step=result["step"],
            checkpoint=Path(result["checkpoint"]) if result["checkpoint"] else None,
            metrics={name: value for line in history for name, value in line.items()},
            history=history,
            nothing_learned=result["nothing_learned"],
        )

    def evaluate(
        self, model: StrPath | None = None, *, base_url: str | None = None, output_dir: StrPath | None = None
    ) -> EvalResult:
        """Scores `model`, or the config's, on the validation tasks. `base_url` is an endpoint that serves it."""
        arguments = ["eval", *([f"--base-url={base_url}"] if base_url else [])]
        # The config's folder belongs to its training run.
        overrides = ["experiment=null", f"output={'null' if output_dir is None else os.fspath(output_dir)}"]
        if model is not None:
            overrides.append(f"model.name={os.fspath(model)}")
        output = Path(self._run(arguments, overrides)["output"])
        metrics = _read_metrics(output)[-1]
        return EvalResult(output=output, accuracy=metrics["val/accuracy"], metrics=metrics)

    def check(self) -> CheckResult:
        """Rolls out a few groups, changes nothing, and says whether training could learn."""
        result = self._run(["check"])
        return CheckResult(result["can_learn"], [Finding(**finding) for finding in result["findings"]])

    def _run(self, arguments: list[str], last_overrides: Iterable[str] = ()) -> dict[str, Any]:
        with tempfile.TemporaryDirectory(prefix="rllm-") as name:
            folder = Path(name)
            settings = dict(self.config) | self._settings | self._write_datasets(folder)
            (folder / "settings.yaml").write_text(_json.dumps(settings, strict=True))
            files = [f"--config={file}" for file in [*self.config.files, folder / "settings.yaml"]]
            command = [_commands.find("rllm-train"), *arguments, *files, f"--result={folder / 'result.json'}"]
            command += [*self.config.overrides, *last_overrides]
            variables = os.environ | _commands.trainer_variables() | {"RLLM_PYTHON_SERVERS": name}

            with _process.relayed_output() as output, Servers(folder, output or 2) as servers:
                for function in self._functions:
                    servers.start(function)
                status = _process.run(command, variables, output)
            return _read_result(folder / "result.json", status)

    def _write_datasets(self, folder: Path) -> dict[str, str]:
        sources = {}
        for key, dataset in self._datasets.items():
            if isinstance(dataset, str | os.PathLike):
                sources[key] = os.fspath(dataset)
            elif dataset is not None:
                sources[key] = _write_rows(dataset, folder / f"{key.removeprefix('data.')}.jsonl")
        return sources


def _reusable(dataset: Dataset | None) -> Dataset | None:
    """A dataset that can be read once for each run."""
    if dataset is None or isinstance(dataset, str | os.PathLike):
        return dataset
    if isinstance(dataset, Mapping):
        raise TypeError(f"a dataset is a path or rows, not a mapping; give one of its splits: {list(dataset)[:5]}")
    if hasattr(dataset, "iterrows") and hasattr(dataset, "to_dict"):
        return list(dataset.to_dict("records"))
    return list(dataset) if iter(dataset) is dataset else dataset


def _write_rows(rows: Iterable[Any], path: Path) -> str:
    with path.open("w") as file:
        for index, row in enumerate(rows):
            if isinstance(row, str):
                row = {"question": row}
            elif isinstance(row, Task) or hasattr(row, "instruction") and hasattr(row, "metadata"):
                named = {"id": row.id, "instruction": row.instruction}
                row = row.metadata | {key: value for key, value in named.items() if value}
            try:
                file.write(_json.dumps(row, strict=True) + "\n")
            except TypeError as error:
                raise TypeError(f"row {index} of the dataset: {error}") from None
    return str(path)


def _read_result(path: Path, status: int) -> dict[str, Any]:
    if status == INTERRUPTED:
        raise KeyboardInterrupt
    if not path.exists():
        raise TrainError(f"rllm-train ended with status {status}, and its output above says why")
    result: dict[str, Any] = json.loads(path.read_text())
    if "error" in result:
        raise TrainError(result["error"])
    return result


def _read_metrics(output: Path) -> list[dict[str, float]]:
    return [json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()]
