"""What the viewer's page reads. The page itself is tested in a browser, in interop/test_browser.py."""

import subprocess

import httpx
from harness import TRAIN
from viewer_process import view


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
