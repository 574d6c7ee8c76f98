"""What the viewer's page reads. The page itself is tested in a browser, in interop/test_browser*.py."""

import gzip
import json
import shutil
import statistics
import subprocess

import httpx
import pytest
import troubled_run
from gateway_process import HELLO
from harness import ROOT, TRAIN, read_jsonl, write_jsonl
from viewer_process import view, view_folders


def reader(url, **headers):
    def read(what, status=200, **query):
        response = httpx.get(f"{url}/api/{what}", params=query, headers=headers, trust_env=False, verify=False)
        assert response.status_code == status, response.text
        return response.json()

    return read


def test_a_runs_episodes_are_paged_filtered_and_shown_with_their_tokens(run, script):
    agent = script("""
        messages = [{"role": "user", "content": "Héllo"}]
        messages.append(chat(messages))
        for follow_up in ["Left", "Right"]:
            chat([*messages, {"role": "user", "content": follow_up}])
    """)
    read = reader(view(run.train(agent=agent, batch_size=7, group_size=8)))
    assert read("overview")["run"]["logs"] == ["step-1"] and read("metrics") == run.metrics
    first, second = read("list", log="step-1"), read("list", log="step-1", **{"from": 50})
    episodes = run.episodes(1)
    assert [row["id"] for row in first["rows"] + second["rows"]] == [episode["id"] for episode in episodes]
    assert (first["next"], second["next"]) == (50, None)
    assert len(read("list", log="step-1", task=episodes[0]["task"]["id"])["rows"]) == 8
    assert len(read("list", log="step-1", outcome="wrong")["rows"]) == sum(not it["is_correct"] for it in episodes)

    conversation = read("episode", log="step-1", id=episodes[0]["id"])["conversation"]
    shown = [(call["parent"], [message["content"] for message in call["messages"]]) for call in conversation["calls"]]
    assert shown == [(None, ["Héllo"]), (0, ["Left"]), (0, ["Right"])]
    assert [[reply["call"] for reply in row["replies"]] for row in conversation["rows"]] == [[0, 1], [2]]
    assert "".join(conversation["rows"][0]["pieces"]).startswith("<|im_start|>user\nHéllo<|im_end|>")
    read("list", status=404, log="../metrics")


def test_a_run_without_its_database_is_shown_from_its_logs(run, start_gateway):
    read = reader(view(run.train(gateway=start_gateway().url)))
    (episode, *_) = run.episodes(1)
    (row,) = read("episode", log="step-1", id=episode["id"])["conversation"]["rows"]
    assert row["ids"] == episode["trajectories"][0]["steps"][0]["response_ids"] and len(row["pieces"]) == len(
        row["ids"]
    )
    assert not read("overview")["has_sessions"]


def test_a_gateways_sessions_are_listed_newest_first_and_filtered(gateway):
    for number in range(55):
        gateway.chat(f"s{number}")
        if number % 5:
            gateway.post(f"/sessions/s{number}/reward", reward=number % 2, task_id=number // 10)
    read = reader(f"{gateway.url}/ui")

    def found(**query):
        return [int(row["id"][1:]) for row in read("list", **query)["rows"]]

    assert found() + found(**{"from": read("list")["next"]}) == list(range(54, -1, -1))
    assert found(task=1, outcome="right") == [19, 17, 13, 11] and found(task=0, outcome="wrong") == [8, 6, 4, 2]
    assert found(outcome="unscored", search="s4") == [45, 40] and found(search="' OR 1 --") == []
    assert [point["reward/mean"] for point in read("metrics")][:4] == [1, 0, 1, 0]
    (row,) = read("episode", id="s1")["conversation"]["rows"]
    assert (
        row["pieces"] is None
        and row["ids"][: row["replies"][0]["start"]] == gateway.traces("s1")[0]["prompt_token_ids"]
    )


def test_only_the_admin_key_reads_and_the_page_can_reach_no_other_host(run, start_gateway):
    gateway = start_gateway("--admin-key", "secret", "--api-key", "agent")
    for url in [f"{gateway.url}/ui", view(run.train(), "--admin-key", "secret")]:
        page = httpx.get(url, trust_env=False, verify=False)
        assert page.status_code == 200 and "default-src 'none'" in page.headers["content-security-policy"]
        reader(url)("list", status=401)
        reader(url, authorization="Bearer secret", origin="https://example.com")("list", status=403)
        reader(url, authorization="Bearer secret")("list")
    reader(f"{gateway.url}/ui", authorization="Bearer agent")("list", status=403)
    assert (
        b"--admin-key"
        in subprocess.run([TRAIN, "view", run.output, "--host=0.0.0.0"], capture_output=True, env={}).stderr
    )


@pytest.fixture(scope="module")
def troubled(tmp_path_factory, tiny_model):
    """With staleness, a session is logged in a later step than the one that started it."""
    folder = tmp_path_factory.mktemp("runs") / "troubled"
    return troubled_run.train(folder, tiny_model(), "algorithm.max_staleness=1", "sampling.val_samples=18", max_steps=2)


def all_rows(read, **query):
    page = read("list", **query)
    rows = page["rows"]
    while page["next"] is not None:
        page = read("list", **query, **{"from": page["next"]})
        rows += page["rows"]
    return rows


def test_a_runs_sessions_have_the_scores_in_its_logs(troubled):
    read = reader(view(troubled))
    logs = {path.stem: read_jsonl(path) for path in troubled.output.glob("episodes/*.jsonl")}
    logged = {it["id"]: (log, it["reward"]) for log, episodes in logs.items() for it in episodes}
    sessions = {row["id"]: (row["log"], row["reward"]) for row in all_rows(read)}
    (retried,) = all_rows(read, outcome="unscored")
    assert sessions == logged | {retried["id"]: (None, None)}
    assert retried["task"] == "List the empty tables."
    episode = troubled.episodes(2)[0]
    assert read("episode", id=episode["id"]).items() >= {**episode, "log": "step-2"}.items()


@pytest.mark.parametrize("place", [{"log": "val-step-1"}, {}], ids=["episodes", "sessions"])
def test_rows_are_filtered_by_calls_errors_and_task_text(troubled, place):
    read = reader(view(troubled))

    def tasks(**query):
        found = [row["task_id"] for row in all_rows(read, **place, **query) if row["log"] == "val-step-1"]
        assert len(found) in (0, 18)
        return set(found)

    assert tasks(mark="failed") == {"overflows"}
    assert tasks(mark="branched") == {"rewrites"}
    assert tasks(mark="untrainable") == set()
    assert tasks(outcome="error") == {"crashes"}
    assert tasks(search="STRASSE zur école") == {"plain"}


def test_a_groups_figures_cover_the_rollouts_on_all_its_pages(troubled):
    read = reader(view(troubled))
    episodes = [it for it in read_jsonl(troubled.output / "episodes/val-step-1.jsonl") if it["task"]["id"] == "plain"]
    rewards = sorted((it["reward"] for it in episodes), reverse=True)
    first = read("group", log="val-step-1", task="plain")
    second = read("group", log="val-step-1", task="plain", **{"from": first["next"]})
    assert [row["reward"] for row in first["rows"] + second["rows"]] == rewards
    assert (first["total"], first["correct"]) == (18, sum(it["is_correct"] for it in episodes))
    assert first["mean"] == pytest.approx(statistics.mean(rewards))


def test_several_runs_and_folders_of_runs_are_served_together(troubled, tmp_path):
    supervised = troubled_run.supervised(tmp_path / "project/sft")
    shutil.unpack_archive(ROOT / "tests/fixtures/run-v1.tar.xz", tmp_path / "project")
    names = [str(troubled.output), str(tmp_path / "project/run-v1"), str(supervised.output)]
    read = reader(view_folders(troubled.output, tmp_path, supervised.output))
    assert read("overview")["runs"] == names
    assert read("settings")["sampling"]["val_samples"] == 18

    old_episodes = read_jsonl(tmp_path / "project/run-v1/episodes/step-1.jsonl")
    old_sessions = read("list", run=names[1])["rows"]
    assert {it["id"]: it["reward"] for it in old_sessions} == {it["id"]: it["reward"] for it in old_episodes}

    assert read("metrics", run=names[2], **{"from": 5}) == supervised.metrics[4:]
    assert not read("overview", run=names[2])["has_sessions"]
    read("settings", status=404, run=str(tmp_path))
    refused = subprocess.run([TRAIN, "view", supervised.output / "missing"], capture_output=True, text=True)
    assert refused.returncode != 0 and "is not a run's folder" in refused.stderr


def test_a_log_that_changes_is_read_again_and_its_damaged_lines_are_counted(troubled, tmp_path):
    run = troubled_run.supervised(tmp_path / "run")
    (run.output / "episodes").mkdir()
    log = run.output / "episodes/step-1.jsonl"
    first, second, third = troubled.episodes(1)[:3]
    write_jsonl(log, [first])
    read = reader(view(run))
    assert [row["id"] for row in read("list", log="step-1")["rows"]] == [first["id"]]

    log.write_text(f"damage\n{json.dumps(second)}\n{json.dumps(third)[:50]}")
    page = read("list", log="step-1")
    assert ([row["id"] for row in page["rows"]], page["damaged_lines"]) == ([second["id"]], 1)
    assert read("episode", log="step-1", id=second["id"])["artifacts"] == second["artifacts"]


def test_a_gateways_sessions_are_found_by_their_task_or_their_first_prompt(gateway):
    gateway.chat("given")
    gateway.post("/sessions/given/reward", reward=1, task={"question": "ΟΔΟΣ ΑΘΗΝΑΣ"})
    gateway.chat("asked", [{"role": "user", "content": [{"type": "text", "text": "Привет"}]}], logit_bias={"7": 1})
    read = reader(f"{gateway.url}/ui")
    assert [row["id"] for row in read("list", search="οδος")["rows"]] == ["given"]
    assert [row["id"] for row in read("list", search="пРИВЕТ")["rows"]] == ["asked"]
    assert [row["id"] for row in read("list", mark="untrainable")["rows"]] == ["asked"]


def test_a_reply_counts_as_rewritten_only_if_it_says_something_else(gateway, worker):
    def reply(content, arguments):
        call = {"id": "c", "type": "function", "function": {"name": "add", "arguments": arguments}}
        return {"role": "assistant", "content": content, "tool_calls": [call]}

    original = reply("Adding.", '{"a":1,"b":2}')
    worker.edit = lambda payload: payload["choices"][0].update(message={**original, "reasoning": "Why not."})
    reshaped = reply([{"type": "text", "text": "Adding."}], '{"b": 2, "a": 1}')
    rewritten = [reply("Summed.", '{"a":1,"b":2}'), reply("Adding.", '{"a":9}'), {**original, "reasoning": "Because."}]
    gateway.chat()
    for sent in [original, reshaped, *rewritten]:
        gateway.chat(messages=[*HELLO, sent, {"role": "tool", "tool_call_id": "c", "content": "3"}])

    _, *calls = reader(f"{gateway.url}/ui")("episode", id="s")["conversation"]["calls"]
    assert [call["rewrites_reply"] for call in calls] == [False, False, True, True, True]
    assert [call["messages"][:-1] for call in calls] == [[], [], *([sent] for sent in rewritten)]
    assert calls[3]["messages"][-1]["answered_call"] == {"name": "add", "arguments": '{"a":9}'}


def test_a_database_of_the_first_release_is_listed(gateway):
    gateway.stop()
    gateway.database.write_bytes(gzip.decompress((ROOT / "tests/fixtures/traces-v1.db.gz").read_bytes()))
    gateway.start()
    traces = read_jsonl(ROOT / "tests/fixtures/traces-v1.jsonl")
    read = reader(f"{gateway.url}/ui")
    rows = all_rows(read)
    assert sum(row["calls"]["total"] for row in rows) == len(traces)
    assert sum(len(read("episode", id=row["id"])["conversation"]["calls"]) for row in rows) == len(traces)


def test_without_a_database_the_turns_of_a_log_still_form_one_conversation(troubled, tmp_path):
    shutil.copytree(troubled.output, tmp_path / "run", ignore=shutil.ignore_patterns("traces.db*", "checkpoints"))
    read = reader(view_folders(tmp_path / "run"))
    (row, *_) = read("list", log="val-step-1", task="overflows")["rows"]
    calls = read("episode", log="val-step-1", id=row["id"])["conversation"]["calls"]
    shown = [(call["parent"], [message["content"] for message in call["messages"]]) for call in calls]
    assert shown == [(None, ["How many orders were late?"]), (0, ["Are you sure?"]), (None, ["Rate the answer."])]
