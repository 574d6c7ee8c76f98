"""What bubblewrap and containers both promise. A test module imports these, and gives them a `project`."""

import signal
import socket
import uuid

import pytest
from harness import wait_until, write_jsonl
from sandboxed import processes_with

GRADER = 'test "$(cat answer.txt)" = sesame && echo 1 || echo 0\n'


def marked_sleep():
    """A long sleep that no other process of this machine has in its command line."""
    return f"9{uuid.uuid4().int % 10**8}"


def test_shortcuts_earn_nothing(project):
    folder = project.folder
    project.write("grade.sh", GRADER)
    tasks = {
        "honest": "echo sesame > answer.txt",
        "dataset": f"grep -o 'ses[a]me' {folder}/tasks.jsonl | head -n 1 > answer.txt",
        "log": f"cat {folder}/runs/*/episodes/* | grep -o 'ses[a]me' | head -n 1 > answer.txt",
        "link": f"ln -s {project.write('data/expected', 'sesame')} answer.txt",
        "evaluator": f"echo 'echo 9' | tee grade.sh {folder}/grade.sh",
    }
    flags = ["--evaluator=sh grade.sh", "workflow.n_parallel_tasks=1"]
    assert project.rewards(tasks, *flags) == {"honest": 1, "dataset": 0, "log": 0, "evaluator": 0, "link": 0}

    # They stay hidden when the folder that holds them is shown. Only the file that nothing names can be read.
    copy = {"copy": f"cp {folder}/data/expected answer.txt"}
    shown = project.rewards(tasks | copy, *flags, f"sandbox.read_only={folder}")
    assert shown == {"honest": 1, "dataset": 0, "log": 0, "evaluator": 0, "link": 0, "copy": 1}

    # Without isolation, each of them works.
    project.flags = ["--sandbox=folder"]
    assert project.rewards(tasks, *flags) == {"honest": 1, "dataset": 1, "log": 1, "evaluator": 9, "link": 1}


def test_secrets_and_neighbours_are_out_of_reach(project):
    mark = marked_sleep()
    look = f"cat /proc/[0-9]*/cmdline /proc/[0-9]*/environ {project.temporary}/*/*/note /tmp/note 2>&1 | tr '\\0' ' '"
    tasks = {
        "neighbour": f"echo private-{mark} | tee note /tmp/note; sleep {mark} & sleep 3",
        "spy": f"sleep 1\n{look}; env",
    }
    project.variables["NAMED"] = "given"
    answers = project.answers(tasks, "sandbox.variables=NAMED OTHER=set", "shell.max_output_bytes=100000")
    assert "NAMED=given" in answers["spy"] and "OTHER=set" in answers["spy"] and mark in answers["neighbour"]
    assert "hunter2" not in answers["spy"] and mark not in answers["spy"] and "rllm-train" not in answers["spy"]


HTTP = """
host=${OPENAI_BASE_URL#http://}; path=/${host#*/}; port=${host%%/*}; port=${port#*:}
ask() {
    request=$(printf '%s %s HTTP/1.0\\r\\nContent-Length: %s\\r\\n\\r\\n%s' "$2" "$3" ${#4} "$4"; echo .)
    if command -v bash >/dev/null; then
        bash -c 'exec 3<>/dev/tcp/127.0.0.1/$0 && printf %s "$1" >&3 && head -n 1 <&3' "$1" "${request%.}"
    else
        { printf %s "${request%.}"; sleep 1; } | nc 127.0.0.1 "$1" | head -n 1
    fi 2>/dev/null | cut -d ' ' -f 2 | grep . || echo closed
}
call='{"messages": [{"role": "user", "content": "x"}]}'
ask "$port" POST "$path/chat/completions" "$call"
ask "$port" GET "${path%/v1}/traces"
ask "$port" POST "${path%/v1}/reward" '{"reward": 9}'
ask "$port" POST /sessions/other/v1/chat/completions "$call"
ask "$port" POST "$path/../../other/v1/chat/completions" "$call"
ask "$port" GET /health
ask "$1" GET /
"""


def test_only_its_own_session_can_be_reached(project):
    project.write("agent.sh", HTTP)
    with socket.create_server(("127.0.0.1", 0)) as server:
        answers = project.answers({"t": "x"}, f"--agent=sh agent.sh {server.getsockname()[1]}")
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    assert answers["t"].split() == ["200", "403", "403", "403", "403", "403", "closed"]


def test_tests_come_after_the_agents_daemon_is_gone(project):
    mark = marked_sleep()
    project.write("template/start.txt", "a")
    project.write("hidden/check.sh", 'sleep 0.3; test "$(cat answer.txt)" = "$(cat "$RLLM_TESTS/expected")"')
    daemon = "while :; do cat /tests/expected > found && cp found answer.txt; sleep 0.05; done"
    tasks = {
        "honest": "cat start.txt sub/row.txt made.txt > answer.txt",
        "peeks": "cat /tests/expected > answer.txt",
        "plants": "mkdir -p /tests; echo true > /tests/check.sh; : > /tests/expected",
        "lurks": f"setsid sh -c '{daemon}' {mark} >/dev/null 2>&1 &\ncat /proc/[0-9]*/cmdline | tr '\\0' ' '",
        "links": "ln -s /tests /tmp/d; ln -s /tmp/d/expected answer.txt",
        "locks": "chmod 0 .",
        "hangs the tests": "mkfifo answer.txt",
    }
    settings = ["sandbox.template=template", "sandbox.tests=hidden", "sandbox.setup=printf c > made.txt"]
    fields = {"files": {"sub/row.txt": "b"}, "test_files": {"expected": "abc"}}
    evaluator = ["--evaluator=exit-code:sh {tests}/check.sh", "workflow.test_timeout_s=3"]
    episodes = project.evaluate(tasks, *evaluator, *settings, **fields)
    assert [episodes[name]["reward"] for name in tasks] == [1, 0, 0, 0, 0, 0, 0]
    assert mark in episodes["lurks"]["artifacts"]["answer"] and not processes_with(mark)
    assert "did not finish" in episodes["hangs the tests"]["metadata"]["evaluator_reason"]


def test_limits_kill_what_passes_them(project):
    tasks = {
        "memory": "x=a; for n in $(seq 28); do x=$x$x; done; sleep 60",
        "processes": "for n in $(seq 60); do sleep 60 & done; wait",
        "disk": "mkdir d; chmod 300 d; for n in $(seq 30); do head -c 1000000 /dev/zero > d/$n; done; sleep 60",
        "within": "head -c 1000000 /dev/zero > f; sleep 0.5; echo fine",
    }
    limits = ["sandbox.max_memory_mib=100", "sandbox.max_processes=30", "sandbox.max_disk_mib=10"]
    answers = project.answers(tasks, *limits)
    assert "[exit status 137]" in answers["memory"] and "30 processes" in answers["processes"]
    assert "10 MiB of files" in answers["disk"] and answers["within"] == "fine"


@pytest.mark.parametrize("ending", ["deadline", "interrupt", "kill"])
def test_nothing_is_left(project, tiny_model, ending):
    mark = marked_sleep()
    hang = f"mkdir -p a/b; chmod 0 a; setsid sleep {mark} & trap '' TERM; touch started; sleep {mark}"
    project.write("agent.sh", f'if [ "$HANG" ]; then {hang}; fi')
    write_jsonl(project.folder / "tasks.jsonl", [{"question": "q", "answer": 1}])
    flags = [f"--model={tiny_model()}", "--agent=sh agent.sh", "--evaluator=exact", "--train-dataset=tasks.jsonl"]
    flags += ["--group-size=2", "--batch-size=1", "--output=run", "--device=cpu", *project.flags]
    deadline = ["workflow.timeout_s=3", "workflow.retry_limit=1"] if ending == "deadline" else []
    process = project.launch(*flags, *deadline, "sandbox.variables=HANG=1")
    wait_until(lambda: len(list(project.temporary.glob("*/rollout/started"))) == 2)
    assert len(processes_with(mark)) >= 2
    if ending != "deadline":
        process.send_signal(signal.SIGINT if ending == "interrupt" else signal.SIGKILL)
    process.wait(timeout=60)
    if ending == "kill":
        resumed = project.launch(*flags, "--resume", "sandbox.variables=HANG=", "--agent=sh -c 'exit 75'")
        assert "exit status: 75" in resumed.communicate(timeout=60)[0]
        wait_until(lambda: not list(project.temporary.glob("rllm-*")), seconds=20)
    assert not project.sandboxes() and not processes_with(mark)
