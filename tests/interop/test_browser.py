"""The viewer in headless Chromium: text stays text, and a gateway's sessions are shown as they were."""

import pytest
from browser import open_page, value_of
from gateway_process import HELLO
from harness import write_jsonl
from playwright.sync_api import expect
from scripted_model import TOOL_TURNS
from viewer_process import view

ATTACK = """<script>window.attacked = 1</script><img src=x onerror="window.attacked = 2">"""


@pytest.fixture
def page():
    with open_page() as page:
        yield page


def assert_only_text(page):
    expect(page.locator("main")).to_contain_text(ATTACK)
    assert page.locator("main script, main img").count() == 0 and page.evaluate("window.attacked") is None


def test_from_a_live_curve_to_an_episode_to_its_tokens(page, run, tmp_path):
    tasks = write_jsonl(tmp_path / "attacks.jsonl", [{"id": ATTACK + end, "question": ATTACK} for end in "ab"])
    page.goto(view(run.train(train_dataset=tasks, val_dataset=tasks, max_steps=2)))
    reward = page.locator("figure", has_text="Reward").first
    expect(reward).to_contain_text("step 2")
    run.train("--resume", train_dataset=tasks, max_steps=3)
    expect(reward).to_contain_text("step 3")

    plot = reward.locator("svg")
    plot.click(position={"x": plot.bounding_box()["width"] - 15, "y": 40})
    expect(page.locator("tr")).to_have_count(9)
    assert_only_text(page)
    episode = next(it for it in run.episodes(3) if it["trajectories"][0]["advantage"])
    page.get_by_role("link", name=episode["id"]).click()
    expect(page.locator(".message")).to_have_count(2)
    assert_only_text(page)

    page.get_by_role("link", name="Tokens").click()
    (step,) = episode["trajectories"][0]["steps"]
    trained = page.locator(".tokens .token.trained")
    expect(trained).to_have_count(len(step["response_ids"]))
    assert trained.first.get_attribute("title").startswith(
        f"id {step['response_ids'][0]}, logprob {step['logprobs'][0]:.3g}"
    )
    assert_only_text(page)

    page.get_by_role("link", name="Group of task").click()
    expect(page.locator(".group .card")).to_have_count(4)
    expect(page.locator(".group .card").first).to_contain_text("advantage +")
    assert_only_text(page)


def test_a_models_markup_runs_nothing_on_a_gateway_that_asks_for_its_key(page, scripted):
    call = (
        '<tool_call>\n{"name": "search", "arguments": {"for": "<img src=x onerror=window.attacked=3>"}}\n</tool_call>'
    )
    gateway, _ = scripted([f"<think>{ATTACK}</think>{ATTACK}{call}"], admin_key="secret")
    tools = [{"type": "function", "function": {"name": "search", "parameters": {"type": "object"}}}]
    gateway.chat(tools=tools, headers={"authorization": "Bearer secret"}).raise_for_status()
    page.goto(f"{gateway.url}/ui")
    for key in ["wrong", "secret"]:
        expect(page.locator("main")).to_contain_text("needs the admin key")
        if key == "secret":
            expect(page.locator("main .error")).to_contain_text("That is not the admin key")
            expect(page.locator("main")).not_to_contain_text("header")
            expect(page.locator("main")).not_to_contain_text("Authorization")
        page.get_by_label("Admin key").fill(key)
        page.keyboard.press("Enter")
    assert_only_text(page)
    page.get_by_role("link", name="s", exact=True).click()
    expect(page.locator(".tool")).to_contain_text("search")
    assert_only_text(page)
    page.get_by_role("link", name="Tokens").click()
    expect(page.locator(".tokens")).to_be_visible()
    assert_only_text(page)


def test_reasoning_is_shown_under_either_of_its_names(page, gateway, worker):
    for name in ["reasoning", "reasoning_content"]:
        worker.edit = lambda payload, name=name: payload["choices"][0]["message"].update({name: f"I send {name}."})
        gateway.chat(name).raise_for_status()
        page.goto(f"{gateway.url}/ui#episode?id={name}")
        expect(page.locator("h1")).to_have_text(f"Session {name}")
        page.get_by_text("Reasoning", exact=True).click()
        expect(page.get_by_text(f"I send {name}.")).to_be_visible()


def test_a_tool_result_names_its_call(page, scripted):
    gateway, _ = scripted(TOOL_TURNS[1:])
    tools = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
    reply = gateway.chat(tools=tools).json()["choices"][0]["message"]
    first, second = reply["tool_calls"]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "a sum"} for call in [second, first]]
    gateway.chat(messages=[*HELLO, reply, *results], tools=tools).raise_for_status()

    page.goto(f"{gateway.url}/ui#episode?id=s")
    named = [f"result of add {call['function']['arguments']} {call['id']}" for call in [second, first]]
    expect(page.locator(".answers")).to_have_text(named)
    expect(page.locator(".message.rewritten")).to_have_count(0)


def test_a_rewritten_reply_is_shown_where_the_gateway_notes_no_branch(page, gateway):
    gateway.chat()
    gateway.chat(messages=[*HELLO, {"role": "assistant", "content": "Shortened."}, {"role": "user", "content": "Go"}])
    page.goto(f"{gateway.url}/ui#episode?id=s")
    expect(page.locator(".message.rewritten")).to_contain_text("Shortened.")
    expect(page.locator(".message.sampled").first).to_contain_text("Héllo")


def test_untrainable_and_failed_calls_are_marked_and_can_be_filtered(page, gateway, worker):
    gateway.chat("fine")
    gateway.chat("biased", logit_bias={"7": 100})
    worker.refuse = lambda request: (400, {"error": {"message": "Not now."}})
    gateway.chat("repeated")
    worker.refuse = lambda request: None
    gateway.chat("repeated")

    page.goto(f"{gateway.url}/ui")
    expect(page.locator(".id")).to_have_count(3)
    page.get_by_label("Calls").select_option("failed")
    expect(page.locator(".id")).to_have_text(["repeated"])
    page.get_by_role("link", name="repeated").click()
    expect(page.locator(".message")).to_contain_text(["Hello", "Not now.", "Héllo"])
    expect(page.locator(".message")).to_have_count(3)
    page.go_back()

    page.get_by_label("Calls").select_option("untrainable")
    expect(page.locator(".id")).to_have_text(["biased"])
    expect(page.locator(".marks .badge")).to_have_text("1 untrainable")
    page.get_by_role("link", name="biased").click()
    expect(page.locator(".message.sampled")).to_contain_text("untrainable: ")
    page.get_by_role("link", name="Tokens").click()
    expect(page.locator("main")).to_contain_text("No token can be trained on.")


def test_a_scored_session_shows_what_it_was_scored_with(page, gateway):
    gateway.chat()
    task = {"id": "t", "question": "What is 2 + 3?", "ground_truth": 0}
    gateway.post("/sessions/s/reward", reward=1, task=task, artifacts={"query": ATTACK}, trajectories={"agent": 0.5})
    page.goto(f"{gateway.url}/ui#episode?id=s")
    expect(value_of(page, "Asked")).to_have_text("What is 2 + 3?")
    expect(value_of(page, "Expected answer")).to_have_text("0")
    expect(page.locator(".trajectories td")).to_contain_text(["agent", "0.5"])
    assert_only_text(page)


def test_long_ids_are_shown_whole(page, gateway):
    ids = [f"{'nightly-text-to-sql-' * 4}{number}" for number in range(2)]
    for id in ids:
        gateway.chat(id)
        gateway.post(f"/sessions/{id}/reward", reward=1, task_id=id)
    page.goto(f"{gateway.url}/ui")
    for id in ids:
        links = page.get_by_role("link", name=id)
        expect(links).to_have_count(2)
        for link in links.all():
            box, cell = link.bounding_box(), link.locator("xpath=ancestor::td").bounding_box()
            assert box["x"] + box["width"] <= cell["x"] + cell["width"]


def test_a_stopped_server_is_noticed_and_so_is_its_return(page, gateway):
    gateway.chat()
    page.goto(f"{gateway.url}/ui")
    expect(page.locator(".id")).to_have_text("s")
    alert = page.get_by_role("alert")
    expect(alert).to_be_hidden()

    gateway.stop()
    expect(alert).to_contain_text("The server does not answer")
    page.get_by_role("link", name="s", exact=True).click()
    expect(page.locator("main")).to_contain_text("could not be loaded")
    gateway.start(gateway.port)
    expect(page.locator("h1")).to_have_text("Session s")
    expect(alert).to_be_hidden()


def test_a_search_that_the_server_ends_early_goes_on(page, gateway):
    def end_after_one_row(route):
        # A gateway numbers its sessions from 1, and lists those below `from`.
        first = route.fetch().json()["rows"][:1]
        route.fulfill(json={"rows": first, "next": 3, "is_unfinished": True})

    for id in ["a", "b", "c"]:
        gateway.chat(id)
    page.route("**/api/list?search=hello", end_after_one_row)
    page.goto(f"{gateway.url}/ui#list?search=hello")
    expect(page.locator(".id")).to_have_text(["c", "b", "a"])
    expect(page.locator("main")).not_to_contain_text("Searching")
