"""The viewer in headless Chromium, on runs with several turns and some failures."""

import re
import statistics

import pytest
import troubled_run
from browser import open_page, value_of
from harness import read_jsonl
from playwright.sync_api import expect
from services import serve
from viewer_process import view, view_folders


@pytest.fixture
def page():
    with open_page() as page:
        yield page


@pytest.fixture(scope="module")
def troubled(tmp_path_factory, tiny_model):
    return troubled_run.train(tmp_path_factory.mktemp("runs") / "troubled", tiny_model(), max_steps=5)


@pytest.fixture(scope="module")
def large_groups(troubled, tiny_model):
    folder = troubled.output.with_name("large")
    return troubled_run.train(folder, tiny_model(), "algorithm.kl_beta=0.1", group_size=20, max_steps=2)


def shown(number):
    return f"{number:.3g}"


def episodes_of(run, task, log="step-1"):
    return [it for it in read_jsonl(run.output / f"episodes/{log}.jsonl") if it["task"]["id"] == task]


def open_episode(page, run, task):
    """Opens the task's best episode in the first step."""
    episode = max(episodes_of(run, task), key=lambda it: it["reward"])
    page.goto(f"{view(run)}#episode?log=step-1&id={episode['id']}")
    return episode


def test_the_settings_are_listed(page, troubled):
    page.goto(view(troubled))
    page.get_by_role("link", name="Settings").click()
    for key, value in {"training.lr": "0.01", "algorithm.group_size": "4", "agent": troubled.flags["agent"]}.items():
        expect(page.locator(f'td:text-is("{key}") + td')).to_have_text(value)


def test_an_episode_says_why_it_got_its_reward(page, troubled):
    episode = open_episode(page, troubled, "plain")
    expect(value_of(page, "Asked")).to_have_text(troubled_run.TASKS[0]["question"])
    expect(value_of(page, "Expected answer")).to_have_text(str(troubled_run.LONG_ANSWER))
    expect(value_of(page, "Evaluator's reason")).to_have_text(episode["metadata"]["evaluator_reason"])
    expect(value_of(page, "Evaluator's output")).to_have_text("ran 3 checks")
    expect(value_of(page, "Artifact query")).to_have_text("SELECT count(*) FROM orders")
    solver = ["agent", shown(episode["reward"]), "+" + shown(episode["trajectories"][0]["advantage"]), "2", ""]
    expect(page.locator(".trajectories td")).to_have_text([*solver, "critic", "0.25", "0", "1", ""])


def test_a_group_evaluators_words_stand_beside_the_evaluators(page, run):
    def rank(task, episodes):
        return [{"reward": 1, "reason": "A tie.", "metadata": {"evaluator_output": "ranked"}} for _ in episodes]

    with serve(rank) as url:
        run.train(group_evaluator=url)
    page.goto(f"{view(run)}#episode?log=step-1&id={run.episodes(1)[0]['id']}")
    expect(value_of(page, "Group evaluator's reason")).to_have_text("A tie.")
    expect(value_of(page, "Group evaluator's output")).to_have_text("ranked")


def test_validation_has_its_interval(page, troubled):
    page.goto(view(troubled))
    figure = page.locator("figure", has=page.get_by_role("img", name="Validation"))
    accuracy, low, high = (troubled.series(f"val/accuracy{end}") for end in ["", "_low", "_high"])
    expect(figure).to_contain_text(f"accuracy {shown(accuracy[-1])} (95%: {shown(low[-1])} to {shown(high[-1])})")
    heights = [float(point.split(",")[1]) for point in figure.locator(".interval").get_attribute("points").split()]
    assert statistics.correlation(heights, high + low[::-1]) == pytest.approx(-1)


def test_a_folder_of_runs_is_drawn_on_the_same_charts(page, troubled, large_groups):
    page.goto(view_folders(troubled.output.parent))
    reward = page.locator("figure", has=page.get_by_role("img", name="Reward", exact=True))
    expect(reward.locator("polyline")).to_have_count(2)
    expect(reward).to_contain_text(f"troubled {shown(troubled.series('reward/mean')[-1])} at step 5")
    expect(reward).to_contain_text(f"large {shown(large_groups.series('reward/mean')[-1])} at step 2")
    expect(page.locator('td:text-is("algorithm.group_size") ~ td')).to_have_text(["20", "4"])
    expect(page.locator('td:text-is("training.lr")')).to_have_count(0)

    page.get_by_label("Metric").select_option("calls/branched")
    expect(page.locator("figure").first).to_contain_text("large 20 at step 2")
    page.get_by_role("checkbox", name="large").click()
    expect(reward.locator("polyline")).to_have_count(1)

    page.get_by_label("Run", exact=True).select_option(label="troubled")
    expect(page.locator("nav .current")).to_have_text("Curves")
    page.get_by_role("link", name="Episodes").click()
    expect(page.locator(".id")).to_have_text([episode["id"] for episode in troubled.episodes(5)])


def test_a_supervised_run_shows_its_losses(page, tmp_path):
    page.goto(view(troubled_run.supervised(tmp_path / "sft")))
    expect(page.locator("figcaption")).to_have_text(["Loss"])
    expect(page.locator(".legend span")).to_have_text(["step 6", "training 0.5", "validation 0.75"])
    expect(page.locator("nav a")).to_have_text(["Curves", "Settings"])


def test_a_tasks_replies_stand_side_by_side_across_validations(page, troubled):
    def assert_shown(steps):
        cards = page.locator(".group .card")
        expect(cards.locator("h2")).to_have_text([f"Validation at step {step}" for step in steps])
        assert len({card.bounding_box()["y"] for card in cards.all()}) == 1
        for step, card in zip(steps, cards.all(), strict=True):
            (episode,) = episodes_of(troubled, "plain", f"val-step-{step}")
            assert card.locator(".sampled > .text").nth(1).text_content() == episode["artifacts"]["answer"]

    page.goto(f"{view(troubled)}#list?log=val-step-5")
    page.get_by_role("link", name="plain").click()
    page.get_by_role("link", name="Across validations").click()
    assert_shown([0, 2, 3, 5])
    page.get_by_role("checkbox", name="1").click()
    assert_shown([0, 1, 2, 3, 5])


def test_episodes_are_filtered_by_their_calls_and_found_by_their_task(page, troubled):
    page.goto(f"{view(troubled)}#list?log=step-1")
    tasks = page.locator(".task-id")
    for mark, task in {"failed": "overflows", "branched": "rewrites"}.items():
        page.get_by_label("Calls").select_option(mark)
        expect(tasks).to_have_text([task] * 4)
        expect(page.locator(".badge", has_text=f"1 {mark}")).to_have_count(4)
    page.get_by_label("Calls").select_option("")
    expect(tasks).to_have_count(20)

    page.get_by_label("Search").fill("STRASSE zur école")
    page.keyboard.press("Enter")
    expect(tasks).to_have_text(["plain"] * 4)


def test_failures_and_rewriting_are_marked_in_the_conversation(page, troubled):
    open_episode(page, troubled, "overflows")
    expect(page.locator(".message.failed")).to_contain_text("maximum context length")
    expect(page.locator(".message.rewritten")).to_have_count(0)
    open_episode(page, troubled, "crashes")
    expect(page.locator(".notice")).to_contain_text("KeyError")
    open_episode(page, troubled, "rewrites")
    expect(page.locator(".message.rewritten")).to_contain_text(troubled_run.REWRITTEN)
    expect(page.locator(".message.sampled", has_text="branched")).to_have_count(1)


def test_a_large_group_has_the_mean_of_all_its_rollouts(page, large_groups):
    rewards = sorted((it["reward"] for it in episodes_of(large_groups, "plain")), reverse=True)
    page.goto(f"{view(large_groups)}#group?log=step-1&task=plain")
    expect(page.locator(".facts").first).to_contain_text(f"20 rolloutsmean reward {shown(statistics.mean(rewards))}")
    badges = page.locator(".group .facts > .badge:first-child")
    expect(badges).to_have_text([f"reward {shown(it)}" for it in rewards[:16]])
    page.get_by_role("link", name="Next page").click()
    expect(badges).to_have_text([f"reward {shown(it)}" for it in rewards[16:]])


def test_a_runs_sessions_have_their_episodes_rewards(page, troubled):
    episode = max(troubled.episodes(5), key=lambda it: it["reward"])
    page.goto(view(troubled))
    page.get_by_role("link", name="Sessions").click()
    row = page.locator("tr", has_text=episode["id"])
    expect(row.locator("td")).to_contain_text([episode["id"], shown(episode["reward"]), "Step 5"])
    page.goto(f"{view(troubled)}#episode?id={episode['id']}")
    expect(page.locator(".facts .badge").first).to_have_text(f"reward {shown(episode['reward'])}")

    page.get_by_role("link", name="Sessions").click()
    page.get_by_label("Outcome").select_option("unscored")
    expect(page.locator(".task-id")).to_have_text(["retries"])
    page.locator(".id a").click()
    expect(page.locator(".notice")).to_contain_text("has logged no episode")


def test_only_tokens_with_a_gradient_are_marked_as_trained(page, troubled, large_groups):
    for run, has_penalty in [(troubled, False), (large_groups, True)]:
        episode = open_episode(page, run, "plain")
        solver, critic = (sum(len(step["response_ids"]) for step in it["steps"]) for it in episode["trajectories"])
        page.get_by_role("link", name="Tokens").click()
        expect(page.locator(".tokens .token")).to_have_count(solver + critic)
        expect(page.locator(".tokens .trained")).to_have_count(solver)
        expect(page.locator(".tokens .penalized")).to_have_count(critic if has_penalty else 0)

    (validation,) = episodes_of(troubled, "plain", "val-step-1")
    page.goto(f"{view(troubled)}#episode?id={validation['id']}&view=tokens")
    expect(page.locator("main")).to_contain_text("No token of this episode has a gradient.")


def test_back_returns_to_where_the_list_was_scrolled(page, troubled):
    page.goto(f"{view(troubled)}#list")
    link = page.locator(".id a").nth(45)
    link.scroll_into_view_if_needed()
    position = page.evaluate("scrollY")
    assert position > 1000
    link.click()
    expect(page.locator("h1")).to_have_text(re.compile("^Episode"))
    assert page.evaluate("scrollY") == 0
    page.go_back()
    expect(link).to_be_visible()
    assert page.evaluate("scrollY") == position
