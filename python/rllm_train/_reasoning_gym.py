"""Scores the tasks of `reasoning-gym:NAME` with that package's own scorers."""

import functools
import json
import re
from typing import Any

import reasoning_gym

from rllm_train.types import Episode, EvalOutput, Task

# The scorers expect the bare answer, so it is taken from the first of these forms that a reply has.
FORMS = [r"(?s)<answer>((?:(?!<answer>).)*?)</answer>", r"\\boxed\{([^{}]*)\}", r"(?im)\banswer(?: is:?|:)\s*(.+?)\.?$"]


def extract(reply: str) -> str:
    for form in FORMS:
        if found := re.findall(form, reply):
            return str(found[-1]).strip()
    return reply.strip()


@functools.cache
def generator(name: str, options: str) -> Any:
    return reasoning_gym.create_dataset(name, **json.loads(options))


def score(task: Task, episode: Episode) -> EvalOutput:
    # The entry is made again, since it holds the solution, and values that JSON would change.
    source = task.metadata["reasoning_gym"]
    tasks = generator(source["name"], json.dumps(source["options"]))
    entry = tasks[source["index"]]
    if not task.metadata["question"].startswith(entry["question"].strip()):
        raise ValueError(f"`{source['name']}` does not make the same task twice, so this one cannot be scored")
    answer = extract(str(episode.answer))
    reward = float(tasks.score_answer(answer, entry))
    # Many scorers give a little for any answer at all.
    return EvalOutput(reward=reward, is_correct=reward >= 1, reason=f"its answer was taken to be {answer!r:.200}")
