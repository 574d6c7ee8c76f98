"""The manual's commands and links, so that they cannot drift. The table of settings has a test in trainer-core."""

import functools
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys

import pytest
from harness import BIN, ROOT, SMOLLM2, read_jsonl, started

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


@functools.cache
def help_of(*command):
    return subprocess.run([BIN / command[0], *command[1:], "--help"], capture_output=True, text=True, check=True).stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_flags_keys_files_and_links_exist(page):
    text, reference = page.read_text(), (ROOT / "docs/configuration.md").read_text()
    lines = "".join(blocks(page, "sh")).replace("\\\n", "").splitlines() + re.findall(r"`([^`\n]+)`", text)
    for line in lines:
        if found := re.search(r"(?:^|[ /])(rllm-(?:train|gateway)) (.*)", "" if "install" in line else line):
            words = shlex.split(found[2], comments=True)
            has_subcommand = words and re.fullmatch("[a-z][a-z-]*", words[0])
            usage = help_of(found[1], *words[:1] if has_subcommand else [])
            assert all(re.search(rf"{word}\b", usage) for word in words if re.fullmatch("--[a-z-]+", word)), line
        if found := re.match(r"make ([a-z-]+)", line):
            assert f"\n{found[1]}:" in (ROOT / "Makefile").read_text(), line
        for key in re.findall(
            r"(?<![\w./-])(?:algorithm|data|inference|judge|local|python|remote|sampling|sandbox|shell|teacher|training|workflow)\.(?!json|md|run)[a-z_]+",
            "" if page.name == "moving-from-rllm.md" else line,
        ):
            assert f"| `{key}" in reference, line
        for path in re.findall(r"(?<![\w/])(?:benches|configs|examples|flows|tests)/[\w/.-]+\.\w+", line):
            assert "NAME" in path or (ROOT / path).exists(), line
    for target in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / target).exists(), target


def run_readme_block(marker, folder, model):
    """Runs the block that holds `marker` as it stands, apart from a tiny model and a free port."""
    (script,) = [block for block in blocks(ROOT / "README.md", "sh") if marker in block]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    (folder / "flows").symlink_to(ROOT / "flows")
    path = os.pathsep.join([str(BIN), os.path.dirname(sys.executable), os.environ["PATH"]])
    variables = os.environ | {"PATH": path, "RLLM_GATEWAY_PORT": port}
    script = script.replace(SMOLLM2, str(model)).replace("9090", port).replace("--max-steps 10", "--max-steps 2")
    shell = subprocess.Popen(["bash", "-ec", script], cwd=folder, env=variables, start_new_session=True)
    try:
        assert shell.wait(200) == 0
    finally:
        subprocess.run(["kill", f"-{signal.SIGKILL}", "--", f"-{shell.pid}"], capture_output=True)
    (metrics,) = folder.glob("runs/*/*/metrics.jsonl")
    return read_jsonl(metrics)


def test_the_readmes_standalone_example_runs(tiny_model, tmp_path):
    assert [step["episodes/total"] for step in run_readme_block("sums.sh", tmp_path, tiny_model())] == [64, 64]


def test_the_readmes_own_agent_runs(tiny_model, tmp_path):
    (tmp_path / "agent.py").write_text(blocks(ROOT / "README.md", "python")[1])
    (step,) = run_readme_block("agent.py", tmp_path, tiny_model())
    assert (step["calls/total"], step["episodes/failed"]) == (8, 0)


def test_the_readmes_python_example_runs(tiny_model, tmp_path):
    (tmp_path / "train.py").write_text(blocks(ROOT / "README.md", "python")[0])
    (tmp_path / "configs").mkdir()
    (tmp_path / "configs/data").symlink_to(ROOT / "configs/data")
    settings = (ROOT / "configs/quickstart.yaml").read_text().replace(SMOLLM2, str(tiny_model()))
    (tmp_path / "configs/quickstart.yaml").write_text(settings.replace("total_steps: 16", "total_steps: 1"))
    variables = os.environ | {"PATH": f"{BIN}:{os.environ['PATH']}", "PYTHONPATH": str(ROOT / "python")}
    printed = subprocess.check_output([sys.executable, "train.py"], cwd=tmp_path, env=variables, text=True)
    assert printed.endswith("checkpoints/step-1\n")
    (metrics,) = tmp_path.glob("runs/*/*/metrics.jsonl")
    assert (read_jsonl(metrics)[1]["calls/total"], read_jsonl(metrics)[1]["episodes/failed"]) == (64, 0)


def test_the_tutorial_runs_at_a_tiny_size(tiny_model, tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    for name, old, new in [
        ("task.yaml", "length: 64", "length: 2"),
        ("make_data.py", "HELD_OUT = 100", "HELD_OUT = 3"),
    ]:
        path = tmp_path / "examples/sql" / name
        path.write_text(path.read_text().replace(old, new))
    options = {"cwd": tmp_path, "stdout": subprocess.PIPE, "text": True}
    options["env"] = os.environ | {
        "PATH": os.pathsep.join([str(BIN), os.path.dirname(sys.executable), os.environ["PATH"]])
    }
    smaller = {SMOLLM2: str(tiny_model()), "--epochs 3": "--epochs 1", "--max-steps 24": "--max-steps 1 --group-size 2"}
    for line in "".join(blocks(ROOT / "docs/tutorial.md", "sh")).replace("\\\n", "").splitlines():
        words = shlex.split(functools.reduce(lambda text, old: text.replace(old, smaller[old]), smaller, line))
        if words[1] in ("view", "serve"):
            started.append(subprocess.Popen([*words, "--port=0"], **options))
            smaller["http://127.0.0.1:8000"] = re.search(r"http://[\d.:]+", started[-1].stdout.readline())[0]
            continue
        result = subprocess.run(words, **options)
        assert result.returncode == (words[1] == "check"), line
        assert words[1] != "check" or "Training could not learn" in result.stdout
    assert "3 episodes, 0 failed" in result.stdout and (tmp_path / "runs/sql/rl/checkpoints/step-1").exists()


@pytest.mark.parametrize("command", ["rllm-gateway", "rllm-train"])
def test_completions_are_a_script_that_bash_takes(command):
    script = subprocess.run([BIN / command, "completions", "bash"], capture_output=True, text=True).stdout
    assert subprocess.run(["bash", "-c", f"{script}\ncomplete -p {command}"], capture_output=True).returncode == 0
