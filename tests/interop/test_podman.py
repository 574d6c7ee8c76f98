"""Real Podman keeps the promises of a sandbox, on an image that is made here. Real Harbor gives the same rewards."""

import json
import os
import re
import shutil
import subprocess

import pytest
from harbor_tasks import IMAGE, PASS_IF, write_task
from harness import CACHE
from sandbox_promises import *  # noqa: F403
from sandboxed import Project, obedient_model
from services import serve

pytestmark = pytest.mark.usefixtures("only_loopback")
SETTINGS = """
[containers]
default_ulimits = ["nofile=1024:1024", "nproc=1024:1024"]
netns = "none"
[engine]
runtime = "runc"
pull_policy = "never"
events_logger = "file"
cgroup_manager = "cgroupfs"
"""


def output(*words):
    return subprocess.run(words, check=True, capture_output=True, text=True).stdout


@pytest.fixture(scope="module", autouse=True)
def podman(tmp_path_factory):
    """It has a store of its own, with one image of busybox and bash."""
    folder = tmp_path_factory.mktemp("p")
    root = folder / "root"
    for name in ["bin", "etc", "tmp", "home/ann"]:
        (root / name).mkdir(parents=True)
    (root / "tmp").chmod(0o1777)
    (root / "etc/passwd").write_text("root:x:0:0::/root:/bin/sh\nann:x:1000:1000::/home/ann:/bin/sh\n")
    shutil.copy(shutil.which("busybox"), root / "bin")
    for name in set(output("busybox", "--list").split()) - {"busybox"}:
        (root / "bin" / name).symlink_to("busybox")
    for path in ["/bin/bash", *re.findall(r"/\S+", output("ldd", "/bin/bash"))]:
        (root / path[1:]).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, root / path[1:])

    (folder / "containers.conf").write_text(SETTINGS)
    (folder / "storage.conf").write_text(f'[storage]\ndriver="vfs"\ngraphroot="{folder}/g"\nrunroot="{folder}/r"\n')
    (folder / "registries.conf").write_text('[[registry]]\nlocation = "localhost"\nblocked = true\n')
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CONTAINERS_REGISTRIES_CONF", str(folder / "registries.conf"))
        patch.setenv("CONTAINERS_CONF", str(folder / "containers.conf"))
        patch.setenv("CONTAINERS_STORAGE_CONF", str(folder / "storage.conf"))
        output("podman", "import", shutil.make_archive(folder / "image", "tar", root), IMAGE)
        yield


@pytest.fixture
def containers(tmp_path_factory):
    with serve(obedient_model) as url:
        yield Project(tmp_path_factory.mktemp("s"), url, "--sandbox=podman")
    assert not output("podman", "ps", "--all", "--quiet")


@pytest.fixture(params=["image", "dockerfile"])
def project(containers, request):
    """The Dockerfile's image has no bash, and a user who is not root."""
    dockerfile = containers.write("image/Dockerfile", f"FROM {IMAGE}\nRUN rm /bin/bash\nUSER ann\n")
    containers.flags += (f"sandbox.{request.param}={IMAGE if request.param == 'image' else dockerfile}",)
    return containers


def write_tasks(folder):
    """Returns what each earns for its solution, and for doing nothing."""
    write_task(folder / "plain", "echo hi > a.txt", PASS_IF.format("grep -q hi /app/a.txt"))
    write_task(
        folder / "parts",
        "sed -i s/1/2/ data; touch extra",
        "#!/bin/bash\nn=$(cat data); echo 0 > /logs/verifier/reward.txt\n"
        'echo "{\\"reward\\": 0.${n}5, \\"files\\": $(ls | wc -l)}" > /logs/verifier/reward.json; exit 1\n',
        dockerfile="WORKDIR /srv\nCOPY data .",
        files={"environment/data": "1"},
    )
    write_task(
        folder / "users",
        'echo "$(id -u) $COLOUR $PWD" > /tmp/who',
        PASS_IF.format('[ "$(cat /tmp/who) $(id -u) $SHADE" = "$(cat /tests/wanted)" ]'),
        '[agent]\nuser = "ann"\n[verifier]\nenv = { SHADE = "${UNSET:-dark}" }\n'
        '[environment]\nworkdir = "/etc"\nenv = { COLOUR = "red" }',
        files={"tests/wanted": "1000 red /etc 0 dark"},
    )
    write_task(
        folder / "prebuilt",
        "cp seed grown",
        PASS_IF.format("grep -q oak /tmp/grown"),
        f'[environment]\ndocker_image = "{IMAGE}"\nworkdir = "/tmp"',
        dockerfile=None,
        files={"environment/seed": "oak"},
    )
    write_task(folder / "forged", "echo '{\"reward\": 9}' > /logs/verifier/reward.json", PASS_IF.format("false"))
    write_task(
        folder / "slow",
        "touch half; sleep 30; touch whole",
        PASS_IF.format("[ -e half -a ! -e whole ]"),
        "[agent]\ntimeout_sec = 4",
    )
    write_task(
        folder / "entry",
        "cp /tmp/ready here",
        PASS_IF.format("[ -e here ]"),
        dockerfile='WORKDIR /app\nENTRYPOINT ["sh", "-c", "touch /tmp/ready; exec \\"$@\\"", "sh"]',
    )
    return dict.fromkeys(["plain", "users", "prebuilt", "slow", "entry"], (1, 0)) | {
        "parts": (0.25, 0.15),
        "forged": (0, 0),
    }


def harbors_reward(task, agent, trials):
    variables = {"HARBOR_TELEMETRY": "0", "HOME": str(trials), "PATH": f"{CACHE}/harbor/bin:{os.environ['PATH']}"}
    name = f"{task.name}-{agent}"
    flags = ["-p", task, "-a", agent, "-e", "podman", "--trials-dir", trials, "--trial-name", name, "--no-delete"]
    subprocess.run(["harbor", "trial", "start", *flags], env=os.environ | variables, check=True, capture_output=True)
    result = json.loads((trials / name / "result.json").read_text())
    assert result["verifier_result"], result["exception_info"]
    return result["verifier_result"]["rewards"]["reward"]


def test_harbor_tasks_get_harbors_rewards(containers, tmp_path):
    tasks = containers.folder / "tasks"
    expected = write_tasks(tasks)
    solved = containers.evaluate(tasks, "--group-size=2")
    assert containers.printed.count("building") == len(expected) - 1 and solved["parts"]["metrics"]["files"] == 2
    assert solved["slow"]["termination_reason"] == "timeout" and "sandbox.network=true" in containers.printed
    idle = containers.rewards(tasks, "--agent=true")
    assert {name: (solved[name]["reward"], idle[name]) for name in idle} == expected
    for name, rewards in expected.items():
        assert tuple(harbors_reward(tasks / name, agent, tmp_path) for agent in ["oracle", "nop"]) == rewards, name


@pytest.mark.parametrize(
    ("test", "more", "cause"),
    [
        ("echo no reward", {}, "no reward.json or reward.txt"),
        ("echo nan > /logs/verifier/reward.txt", {}, "the reward is NaN"),
        ("true", {"dockerfile": "RUN echo no such package; false"}, "no such package"),
        ("true", {"settings": '[agent]\nuser = "bob"'}, "the image has no user or group `bob`"),
    ],
)
def test_a_broken_harbor_task_is_a_failure(containers, test, more, cause):
    task = write_task(containers.folder / "task", "true", f"#!/bin/sh\n{test}", **more)
    assert cause in containers.refusal(task, "--agent=true")


def test_harbor_tests_that_hang_earn_nothing(containers):
    test = "#!/bin/sh\necho 1 > /logs/verifier/reward.txt; cat out"
    task = write_task(containers.folder / "task", "mkfifo out", test, "[verifier]\ntimeout_sec = 1")
    assert containers.rewards(task) == {"task": 0}


def test_an_evaluator_outside_gets_a_copy_of_the_images_folder(containers):
    settings = ["sandbox.workdir=/etc", "--evaluator=sh -c 'cat passwd more | wc -l'"]
    assert containers.rewards({"t": "cat given > more"}, *settings, docker_image=IMAGE, files={"given": "a\n"}) == {
        "t": 3
    }


def test_a_resume_removes_the_containers_that_a_dead_engine_left(containers, run):
    run.flags |= {"sandbox": "podman", "agent": "chat", "group_size": 2, "batch_size": 1}
    log = containers.folder / "arguments"
    spy = containers.write("bin/podman", f'#!/bin/sh\necho "$@" >> {log}\nexec {shutil.which("podman")} "$@"')
    spy.chmod(0o755)
    run.train(f"sandbox.image={IMAGE}", env={"PATH": f"{spy.parent}:{os.environ['PATH']}"})
    output("podman", "create", "--label", re.findall(r"--label (\S+)", log.read_text())[-1], IMAGE, "true")
    run.train("--resume", max_steps=2)
