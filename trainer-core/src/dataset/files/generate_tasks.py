"""Prints the tasks of one reasoning-gym generator as JSON lines. Usage: NAME[?KEY=VALUE&...] training|validation"""

import ast
import json
import sys
import zlib
from typing import Any
from urllib.parse import parse_qsl

ASK = "\n\nPut your final answer between <answer> and </answer>."
# One question in this many belongs to validation. Its text decides, so no seed or size can make the sets overlap.
VALIDATION_SHARE = 10
# A generator has run out of questions if this many in a row are not wanted.
PATIENCE = 2000


def literal(text: str) -> Any:
    try:
        return ast.literal_eval({"true": "True", "false": "False"}.get(text, text))
    except (ValueError, SyntaxError):
        return text


def main(source: str, purpose: str) -> None:
    # Some generators print.
    rows, sys.stdout = sys.stdout, sys.stderr
    try:
        import reasoning_gym
    except ImportError:
        sys.exit(f"{sys.executable} has no reasoning-gym; install it with pip, or set `python.program`")

    name, _, query = source.partition("?")
    options = {key: literal(value) for key, value in parse_qsl(query, strict_parsing=bool(query))}
    sizes = {"training": options.pop("size", 1000), "validation": options.pop("val_size", 100)}
    options = {"seed": 0, **options, "size": 10**9}
    tasks = reasoning_gym.create_dataset(name, **options)

    questions: set[str] = set()
    index = last_wanted = 0
    while len(questions) < sizes[purpose] and index < last_wanted + PATIENCE:
        entry = tasks[index]
        question = entry["question"].strip()
        is_held_out = zlib.crc32(question.encode()) % VALIDATION_SHARE == 0
        if is_held_out == (purpose == "validation") and question not in questions:
            questions.add(question)
            last_wanted = index
            origin = {"name": name, "options": options, "index": index}
            row = {"id": f"{name}-{index}", "question": question + ASK, "answer": entry["answer"]}
            print(json.dumps({**row, "reasoning_gym": origin}, default=str), file=rows)
        index += 1


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except (AssertionError, TypeError, ValueError) as error:
        sys.exit(f"reasoning-gym says: {error}")
