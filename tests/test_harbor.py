"""A folder of Harbor tasks is read as a dataset. tests/interop/test_podman.py runs them."""

import os

import pytest
from harbor_tasks import write_task
from sandboxed import Project


@pytest.fixture
def project(tmp_path, worker):
    return Project(tmp_path, worker.url, "--agent=chat")


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        ({}, "Harbor tasks need --sandbox podman or docker"),
        ({"settings": "[metadata]\nany = 1\n[environment]\ngpus = 0\nmcp_servers = []"}, "Harbor tasks need"),
        ({"settings": "[[steps]]\nname = 'a'"}, "`steps` is not supported"),
        ({"settings": "[environment]\ngpus = 1"}, "`environment.gpus` is not supported"),
        ({"settings": "[environment.healthcheck]\ncommand = 'x'"}, "`environment.healthcheck` is not supported"),
        ({"settings": "[environment]\nnetwork_mode = 'allowlist'"}, 'network_mode = "allowlist"` is not supported'),
        ({"settings": "[verifier]\nenvironment_mode = 'separate'"}, "`verifier.environment_mode` is not supported"),
        ({"settings": "[agent]\nnetwork_mode = 'no-network'"}, "`agent.network_mode` is not supported"),
        ({"settings": "[agent]\ntimeout_sec = -1"}, "timeout_sec"),
        ({"settings": "[agent]\ntimeout_sec = nan"}, "timeout_sec"),
        ({"settings": "= ="}, "task.toml"),
        ({"files": {"environment/docker-compose.yaml": ""}}, "docker-compose.yaml is not supported"),
        ({"dockerfile": None}, "neither environment/Dockerfile"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(project, more, cause):
    write_task(project.folder / "tasks/good", "x", "true")
    write_task(project.folder / "tasks/other", "x", "true", **more)
    assert cause in project.refusal("tasks")


def test_a_task_that_lacks_a_part_is_not_left_out(project):
    write_task(project.folder / "tasks/good", "x", "true")
    os.remove(write_task(project.folder / "tasks/half", "x", "true") / "task.toml")
    assert "the Harbor task tasks/half" in project.refusal("tasks")
