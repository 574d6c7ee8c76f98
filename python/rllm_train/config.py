"""A run's settings, as Python builds them. The `rllm-train` command checks them; docs/configuration.md lists them."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

StrPath = str | os.PathLike[str]


class TrainConfig(dict[str, Any]):
    """Settings by dotted key, such as `config["algorithm.kl_beta"] = 0.01`.

    They win over the `files`, and the `KEY=VALUE` texts of `overrides` win over them.
    """

    def __init__(
        self, settings: Mapping[str, Any] | None = None, files: Iterable[StrPath] = (), overrides: Iterable[str] = ()
    ) -> None:
        super().__init__(_dotted(settings or {}))
        self.files = [os.fspath(file) for file in files]
        self.overrides = list(overrides)


def _dotted(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        # The keys of a free-form map, one level further down, are no settings.
        if isinstance(value, Mapping) and not prefix and "." not in key:
            flat |= _dotted(value, f"{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def build_train_config(
    *,
    model_name: StrPath | None = None,
    group_size: int | None = None,
    batch_size: int | None = None,
    lr: float | None = None,
    lora_rank: int | None = None,
    total_epochs: int | None = None,
    total_steps: int | None = None,
    max_tokens: int | None = None,
    val_freq: int | None = None,
    save_freq: int | None = None,
    project: str | None = None,
    experiment: str | None = None,
    output_dir: StrPath | None = None,
    config_file: StrPath | None = None,
    overrides: Mapping[str, Any] | Iterable[str] = (),
) -> TrainConfig:
    """What is left out keeps the value of `config_file`, or its default.

    `overrides` has any other settings, by key or as `KEY=VALUE` texts such as those of `sys.argv[1:]`.
    """
    given = {
        "model.name": model_name,
        "algorithm.group_size": group_size,
        "data.train_batch_size": batch_size,
        "training.lr": lr,
        "model.lora_rank": lora_rank,
        "training.total_epochs": total_epochs,
        "training.total_steps": total_steps,
        "data.max_response_length": max_tokens,
        "training.val_freq": val_freq,
        "training.save_freq": save_freq,
        "project": project,
        "experiment": experiment,
        "output": output_dir,
    }
    settings = {key: value for key, value in given.items() if value is not None}
    files = [] if config_file is None else [config_file]
    if isinstance(overrides, Mapping):
        return TrainConfig(settings | _dotted(overrides), files)
    return TrainConfig(settings, files, overrides)
