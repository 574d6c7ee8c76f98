"""The viewer in headless Chromium."""

import shutil

import pytest
from harness import write_jsonl
from playwright.sync_api import expect, sync_playwright
from viewer_process import view

ATTACK = """<script>window.attacked = 1</script><img src=x onerror="window.attacked = 2">"""
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@pytest.fixture
def page():
    with sync_playwright() as playwright:
        path = shutil.which("chromium") or shutil.which("google-chrome")
        # Without the content policy, so that the page's own code has to keep text from running.
        page = playwright.chromium.launch(executable_path=path, args=QUIET).new_page(bypass_csp=True)
        errors = []
        page.on("pageerror", lambda error: errors.append(error))
        yield page
        assert errors == []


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
    episode = run.episodes(3)[0]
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
        expect(page.locator("main")).to_contain_text("needs the admin key" if key == "wrong" else "Not accepted")
        page.get_by_label("Admin key").fill(key)
        page.keyboard.press("Enter")
    assert_only_text(page)
    page.get_by_role("link", name="s", exact=True).click()
    expect(page.locator(".tool")).to_contain_text("search")
    assert_only_text(page)
    page.get_by_role("link", name="Tokens").click()
    expect(page.locator(".tokens")).to_be_visible()
    assert_only_text(page)
