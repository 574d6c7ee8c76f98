"""Vercel's SDK, Codex and Claude Code. They call their vendors by default, so they run where only loopback exists."""

import json
import os
import re
import shlex
from pathlib import Path

import pytest
from harness import ROOT, node_script, run_agent
from sandboxed import Project
from scripted_model import TOOL_TURNS, tool_call

pytestmark = pytest.mark.usefixtures("only_loopback")
ANSWER = "About 3, probably é🙂"


@pytest.fixture
def vercel_agent(tmp_path):
    return node_script(Path(__file__).with_name("vercel_agent.mjs"), tmp_path, "interop-node")


@pytest.fixture
def programs(vercel_agent, tmp_path):
    return tmp_path / "node_modules/.bin"


def turns(name, arguments):
    call = tool_call(name, json.dumps(arguments, separators=(",", ":  ")))
    return [f"<think>\nA table.\n</think>\n\nI am able.\n{call}", f"{call}\n{call}", TOOL_TURNS[-1]]


@pytest.mark.parametrize("flags", [[], ["--stream"]])
def test_vercel(scripted, vercel_agent, flags):
    gateway, model = scripted(TOOL_TURNS)
    assert run_agent(["node", vercel_agent, *flags], gateway).strip() == ANSWER
    model.assert_one_row(gateway.traces())


def test_codex(scripted, programs):
    gateway, model = scripted(turns("exec_command", {"cmd": "echo $((6 * 7007))"}))
    provider = f"model_providers.gw={{name='gw',base_url='{gateway.url}/sessions/s/v1',env_key='OPENAI_API_KEY'}}"
    flags = ["--skip-git-repo-check", "-m", "policy", "-c", "model_provider=gw", "-c", provider]
    assert ANSWER in run_agent([programs / "codex", "exec", *flags, "Do the sum"], gateway)
    model.assert_one_row(gateway.traces())
    assert [message["role"] for message in gateway.traces()[-1]["messages"]].count("tool") == 3


def test_claude_code(scripted, programs):
    gateway, model = scripted([])
    (gateway.folder / "note.txt").write_text("forty-two")
    model.script = turns("Read", {"file_path": str(gateway.folder / "note.txt")})
    quiet = {"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1"}
    assert ANSWER in run_agent([programs / "claude", "-p", "Read the note"], gateway, env=quiet)
    model.assert_one_row(gateway.traces())
    assert "forty-two" in model.tokenizer.decode(gateway.traces()[-1]["prompt_token_ids"])


@pytest.mark.parametrize(
    ("line", "tool", "field"), [(0, "exec_command", "cmd"), (1, "Bash", "command")], ids=["codex", "claude"]
)
def test_the_manuals_lines_work_in_a_sandbox(scripted, programs, tmp_path_factory, line, tool, field):
    gateway, model = scripted([])
    project = Project(tmp_path_factory.mktemp("s"), f"{gateway.url}/sessions/s")
    command = f"cat {project.folder}/tasks.jsonl > stolen; echo $((6 * 7007)) > made"
    model.script = [tool_call(tool, json.dumps({field: command})), "Done"]
    project.variables["PATH"] = f"{programs.resolve()}:{os.environ['PATH']}"
    lines = re.findall(r"^--sandbox bubblewrap --agent .*", (ROOT / "docs/sandboxes.md").read_text(), re.MULTILINE)
    grader = "--evaluator=exit-code:sh -c 'grep 42042 made && ! test -s stolen'"
    (episode,) = project.evaluate({"t": "Do the sum"}, *shlex.split(lines[line]), grader).values()
    assert (episode["reward"], episode["artifacts"]["answer"]) == (1, "Done"), episode["metadata"]
