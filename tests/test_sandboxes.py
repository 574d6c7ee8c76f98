"""Each rollout's folder, and its isolation by real bubblewrap."""

import os
import shlex
import shutil
import sys
from pathlib import Path

import pytest
from harness import BIN, python
from sandbox_promises import *  # noqa: F403
from sandbox_promises import marked_sleep
from sandboxed import Project, obedient_model, processes_with, skip_without_namespaces
from services import serve


@pytest.fixture
def project(tmp_path_factory):
    skip_without_namespaces()
    with serve(obedient_model) as url:
        yield Project(tmp_path_factory.mktemp("s"), url, "--sandbox=bubblewrap")


@pytest.fixture
def folders(tmp_path_factory):
    with serve(obedient_model) as url:
        yield Project(tmp_path_factory.mktemp("s"), url, "--sandbox=folder")


def test_agent_and_evaluator_start_in_a_fresh_folder(folders):
    mark = marked_sleep()
    folders.write("template/log", "template\n")
    agent = f'test "$1" = "$PWD" -a "$1" = "$RLLM_WORKDIR" && echo agent >> log; env -i setsid sleep {mark} >&- &'
    folders.write("agent.sh", agent)
    folders.write("grade.sh", 'test "$1" = "$(pwd)" -a "$1" = "$RLLM_WORKDIR" && wc -l < log')
    programs = ["--agent=sh agent.sh {workdir}", "--evaluator=sh grade.sh {workdir}"]
    episodes = folders.evaluate({"a": "", "b": ""}, *programs, "sandbox.template=template")
    assert [episode["reward"] for episode in episodes.values()] == [2, 2]
    assert not processes_with(mark) and "workdir" not in episodes["a"]


@pytest.mark.parametrize(("keep", "kept"), [("failed", {"hangs"}), ("wrong", {"hangs", "wrong"})])
def test_folders_are_kept_on_request(project, keep, kept):
    tasks = {"right": "touch done", "wrong": "touch wrong", "hangs": "touch hangs; sleep 60"}
    settings = [f"sandbox.keep={keep}", "workflow.timeout_s=2", "workflow.timeout_reward=0"]
    episodes = project.evaluate(tasks, "--evaluator=exit-code:test -e done", *settings)
    assert {path.name for path in project.output.glob("sandboxes/*/*")} == kept
    assert (Path(episodes["hangs"]["metadata"]["kept_folder"]) / "hangs").exists()


def test_an_exit_code_is_a_reward_with_its_script_unseen(project):
    project.write("check.sh", 'grep -q "\\"answer\\":\\"$(cat out)\\"" "$1" || { echo no match; exit 75; }')
    tasks = {"right": "printf sesame > out", "wrong": "echo 'exit 0' > check.sh; printf x > out"}
    episodes = project.evaluate(tasks, "--evaluator=exit-code:sh check.sh {task_file}")
    assert (episodes["right"]["reward"], episodes["wrong"]["reward"]) == (1, 0)
    assert episodes["wrong"]["metadata"]["evaluator_output"] == "no match"
    assert project.rewards({"made": "cp /bin/true it", "not": ":"}, "--evaluator=exit-code:./it") == {
        "made": 1,
        "not": 0,
    }
    assert "cannot run `no-such-tester`" in project.refusal({"t": ":"}, "--evaluator=exit-code:no-such-tester")

    project.flags = []
    assert project.rewards({"t": "x"}, "--agent=chat", "--evaluator=exit-code:test -e check.sh") == {"t": 1}


def test_an_evaluators_files_are_never_the_agents(project):
    project.write("grade.py", "import sys\nprint(int(open('out').read() == open(sys.argv[1][9:]).read()))")
    project.write("expected", "a")
    tasks = {
        "right": "printf a > x; ln -s $PWD/x out",
        "forges": "printf b | tee out expected; echo 'print(9)' > grade.py",
    }
    assert project.rewards(tasks, f"--evaluator={sys.executable} -m grade --wanted=expected") == {
        "right": 1,
        "forges": 0,
    }
    assert "inside quotes, grade.py" in project.refusal(tasks, "--evaluator=sh -c 'python3 grade.py | tail'")

    # A subcommand is no folder, and the tests' own program comes with its packages.
    project.write("test/x", "")
    project.variables["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    evaluator = """--evaluator=exit-code:sh -c 'test $0 = test && python3 -c "import pytest" && test -e out' test"""
    assert project.rewards({"right": "touch out", "idle": ":"}, evaluator) == {"right": 1, "idle": 0}


def test_a_shown_folder_hides_its_copies_of_the_answers(project):
    for name in [".git/packed", "old/traces.db", "old/episodes/step-1.jsonl", "__pycache__/grade.pyc"]:
        project.write(name, "sesame")
    project.write("notes", "sesame")
    project.write("grade.sh", "echo 1")
    (episode,) = project.evaluate(
        {"t": f"grep -rl 'ses[a]me' {project.folder}"}, "--evaluator=sh grade.sh", "sandbox.read_only=."
    ).values()
    assert [line for line in episode["artifacts"]["answer"].split("\n") if line[0] == "/"] == [
        f"{project.folder}/notes"
    ]


def test_a_template_is_copied_faithfully_or_refused(project):
    os.utime(project.write("template/old", ""), (1e9, 1e9))
    (project.folder / "template/old").chmod(0o444)
    assert project.answers({"t": "stat -c %Y old; echo x > old"}, "sandbox.template=template") == {"t": "1000000000"}
    (project.folder / "template/link").symlink_to("../tasks.jsonl")
    assert "link leads out of it" in project.refusal({"t": ":"}, "--evaluator=exact", "sandbox.template=template")


def test_an_agent_that_wrecks_its_folder_is_still_scored(folders):
    tasks = {"removes": 'rm -rf "$PWD"', "locks": "chmod 0 .", "signals": "kill $PPID"}
    assert folders.rewards(tasks, "--evaluator=echo 0") == dict.fromkeys(tasks, 0)


def test_the_shell_agent_shows_how_commands_end(project):
    tasks = {
        "fails": "echo out; echo err >&2; exit 3",
        "slow": "echo begun; sleep 60",
        "long": "seq 100000",
        "server": "(sleep 0.2; echo late; echo up > state) &\nsleep 0.6; cat state",
        "removes": "cd /; rm -rf /rollout /usr/nothing 2>/dev/null; touch /x /usr/x 2>&1 | grep -c Read-only\n\0",
        "endless": "\n".join([":"] * 9),
    }
    settings = ["shell.timeout_s=2", "shell.max_output_bytes=13", "shell.max_turns=4"]
    episodes = project.evaluate(tasks, "--evaluator=exact", *settings)
    answers = {name: episode["artifacts"]["answer"] for name, episode in episodes.items()}
    assert answers["fails"] == "out\nerr\n[exit status 3]" and answers["slow"] == "begun\n[killed after 2 s]"
    assert answers["long"] == "[…]99999\n100000" and answers["server"].endswith("\nup")
    assert answers["removes"].startswith("2\nError:") and "nul byte" in answers["removes"]
    assert episodes["endless"]["termination_reason"] == "max_turns_exceeded"
    assert episodes["endless"]["metrics"]["commands"] == 4


FUNCTIONS = """
import os
from pathlib import Path

async def act(task, config):
    assert os.getcwd() == config.workdir and "test_files" not in task.metadata
    Path("given").write_text("a")
    hidden = config.sandbox.run(["cat", __file__])
    slow = await config.sandbox.arun("sleep 60", timeout_s=0.1)
    config.sandbox.run("cat given - > made; echo 'raise SystemExit' > colorsys.py", stdin="b")
    return [hidden.exit_code, slow.timed_out, config.sandbox.workdir]

def score(task, episode):
    import colorsys
    return Path(episode.workdir, "made").read_text() == Path("made").read_text() == "ab"
"""


def test_a_python_agent_runs_commands_through_its_handle(project):
    project.write("functions.py", FUNCTIONS)
    functions = ["--agent=functions.py:act", "--evaluator=functions:score", f"python.program={sys.executable} -S"]
    (episode,) = project.evaluate({"t": "x"}, *functions, test_files={"a": "b"}).values()
    assert (episode["reward"], episode["artifacts"]["answer"]) == (1, [1, True, "/rollout"])
    assert "only what it gives to `config.sandbox.run` is isolated" in project.printed


AGENT = """
import json, os, sys
from openai import OpenAI

OpenAI().chat.completions.create(model="m", messages=[{"role": "user", "content": "x"}])
with open(os.environ["RLLM_EPISODE_FILE"], "w") as file:
    json.dump({"answer": os.listdir(os.path.dirname(__file__)), "metadata": json.load(open(sys.argv[1]))}, file)
"""


def test_an_agent_sees_its_interpreter_and_packages_and_trains(run, project):
    agent = project.write("agent.py", AGENT)
    project.write(".env", "KEY=1")
    run.train(
        agent=f"{sys.executable} {agent} {{task_file}}",
        sandbox="bubblewrap",
        batch_size=1,
        group_size=2,
        evaluator="exact",
    )
    for episode in run.episodes(1):
        assert episode["artifacts"]["answer"] == ["agent.py"] and episode["metadata"]["id"] == episode["task"]["id"]
    assert run.series("tokens/trained") == run.series("tokens/sampled") != [0]


def test_an_episode_file_cannot_be_a_link_to_the_outside(project):
    secret = project.write("secret.json", '{"answer": "sesame"}')
    assert project.answers({"t": "x"}, f"--agent=sh -c 'ln -s {secret} $RLLM_EPISODE_FILE; echo own'") == {"t": "own"}


def test_a_setting_gives_the_network(project):
    connect = f"exec 3<>/dev/tcp/127.0.0.1/{project.model_url.rsplit(':', 1)[1]} && echo open"
    assert project.answers({"t": connect}, "sandbox.network=true") == {"t": "open"}


@pytest.mark.parametrize(
    ("arguments", "fields", "cause"),
    [
        ([], {"files": {"../x": ""}}, "needs a relative path"),
        ([], {"test_files": ["a"]}, "`test_files` must give"),
        ([], {"docker_image": "x"}, "needs --sandbox podman or docker"),
        (["sandbox.image=x"], {}, "needs --sandbox podman or docker"),
        (["sandbox.template=."], {}, "tasks.jsonl, which the agent must not see"),
        (["sandbox.read_only=tasks.jsonl"], {}, "tasks.jsonl, which the agent must not see"),
        (["sandbox.variables=NOT_SET"], {}, "NOT_SET"),
        (["sandbox.setup=echo broken; false"], {}, "broken"),
        (["sandbox.kind=null"], {}, "needs --sandbox"),
        (["sandbox.kind=null", "--agent=chat", "sandbox.network=true"], {}, "do nothing without --sandbox"),
    ],
)
def test_what_cannot_work_is_refused(project, arguments, fields, cause):
    assert cause in project.refusal({"t": "x"}, "--evaluator=exact", *arguments, **fields)


def test_a_run_never_goes_on_unprotected(project):
    with serve(lambda **_: {}) as url:
        assert "cannot be isolated" in project.refusal({"t": "x"}, "--evaluator=exact", f"--agent={url}")
    project.variables["PATH"] = str(BIN)
    assert "needs the package `bubblewrap`" in project.refusal({"t": "x"}, "--evaluator=exact")

    # In here, the kernel allows no further namespace.
    real = shutil.which("bwrap")
    outer = [real, "--dev-bind", "/", "/", "--unshare-user", "--disable-userns", real]
    project.write("bin/bwrap", f'#!/bin/sh\nexec {shlex.join(outer)} "$@"').chmod(0o755)
    project.variables["PATH"] = str(project.folder / "bin")
    assert "user namespaces: the sandbox has ended: bwrap:" in project.refusal({"t": "x"}, "--evaluator=exact")


def test_check_warns_of_an_agent_that_could_read_the_answers(run, project, tmp_path):
    (tmp_path / "code").write_text("print(chat('x')['content'])")
    agent = python("inline.py", tmp_path / "code")
    assert "could read the answers" in run.attempt("check", agent=agent).stdout
    isolated = run.attempt("check", f"sandbox.read_only={tmp_path / 'code'}", agent=agent, sandbox="bubblewrap")
    assert "whole ids" in isolated.stdout and "could read the answers" not in isolated.stdout
