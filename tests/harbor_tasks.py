"""Writes tasks in Harbor's format."""

IMAGE = "localhost/rllm-test:1"
PASS_IF = "#!/bin/sh\nif {}; then echo 1; else echo 0; fi > /logs/verifier/reward.txt\n"


def write_task(folder, instruction, test, settings="", dockerfile="WORKDIR /app", solution=None, files=None):
    """Unless another is given, the instruction is its own solution."""
    texts = {
        "instruction.md": instruction + "\n",
        "task.toml": f'version = "1.0"\n{settings}\n',
        "tests/test.sh": test,
        "solution/solve.sh": f"#!/bin/sh\n{solution or instruction}\n",
        **(files or {}),
    }
    if dockerfile is not None:
        texts["environment/Dockerfile"] = f"FROM {IMAGE}\n{dockerfile}\n"
    for name, text in texts.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder
