"""Each subcommand's `--help` lists the flags that it uses, and it still parses the rest of a run's flags."""

import re
import subprocess

import pytest
from harness import TRAIN

UNUSED = {
    "demo": set(),
    "check": {"--lr", "--min-reward", "--save-freq", "--val-freq"},
    "sft": {
        "--agent",
        "--evaluator",
        "--gateway",
        "--group-evaluator",
        "--group-size",
        "--inference",
        "--max-tokens",
        "--sandbox",
        "--teacher",
        "--temperature",
    },
    "eval": {
        "--batch-size",
        "--epochs",
        "--gateway",
        "--lora-rank",
        "--lr",
        "--max-steps",
        "--min-reward",
        "--resume",
        "--save-freq",
        "--teacher",
        "--train-dataset",
        "--val-freq",
    },
}


def listed_flags(*words):
    usage = subprocess.run([TRAIN, *words, "--help"], capture_output=True, text=True, check=True).stdout
    return set(re.findall(r"^ {6}(--[a-z-]+)", usage, re.M))


@pytest.mark.parametrize("subcommand", UNUSED)
def test_help_lists_a_runs_flags_apart_from_the_unused_ones(subcommand):
    assert UNUSED[subcommand] < listed_flags()
    assert listed_flags(subcommand) == listed_flags() - UNUSED[subcommand]


@pytest.mark.parametrize("subcommand", ["check", "eval", "sft"])
def test_a_hidden_flag_is_still_parsed(subcommand):
    words = [flag if flag == "--resume" else f"{flag}=1" for flag in UNUSED[subcommand]]
    # An unknown flag would be an error before `--help` is reached.
    assert listed_flags(subcommand, *words)


def test_eval_help_names_the_keys_that_its_flags_set():
    usage = subprocess.run([TRAIN, "eval", "--help"], capture_output=True, text=True, check=True).stdout
    assert "[sampling.val_samples]" in usage and "[sampling.val_temperature]" in usage
