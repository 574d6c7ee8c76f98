"""`--backend remote` under verl's rules."""

import subprocess
import time

import pytest
from harness import TRAIN, Run, read_jsonl, write_jsonl
from httpx import Response
from reference import relative_error, saved_weights
from remote_runs import on_server, without_extensions
from tinker_servers import go_between
from verl_mock import Verl

ON_VERL = ["remote.server=verl", "model.lora_rank=null"]


def assert_as_on_a_plain_server(remote, server, *settings):
    """The run has the weights of one on a server that keeps its sampler's weights, and loses nothing."""
    plain = Run(remote.output.with_name("plain"), *remote.overrides, *settings, **remote.flags)
    with go_between(server.url, without_extensions) as url:
        plain.train(base_url=url)
    assert relative_error(saved_weights(on_server(remote, 3)), saved_weights(on_server(plain, 3))) < 1e-3


def test_under_verls_rules_a_run_trains_and_resumes_with_a_kl_penalty(remote, server, tmp_path):
    verl = Verl()
    with go_between(server.url, verl) as url:
        remote.train(*ON_VERL, "algorithm.kl_beta=0.1", base_url=url, max_steps=2)
        remote.train("--resume", *ON_VERL, base_url=url)
        command = [TRAIN, "export", "--model", remote.output, "--output", tmp_path / "exported"]
        assert b"no download" in subprocess.run(command, capture_output=True).stderr
    assert [abs(kl) > 1e-4 for kl in remote.series("kl")] == [False, True, True]
    # The fourth optimizer step clears the server's gradient before the load.
    assert (verl.count("optim_step"), verl.count("load_weights"), verl.garbage_samples) == (4, 1, 0)


def test_verls_cap_on_importance_ratios_is_undone(remote, server, tmp_path):
    def weights(name, answer, *settings):
        run = Run(tmp_path / name, *remote.overrides, "algorithm.minibatches=2", *settings, **remote.flags)
        with go_between(server.url, answer) as url:
            return saved_weights(on_server(run.train(base_url=url, lr=0.05, max_steps=1), 1))

    uncapped = weights("uncapped", without_extensions, "algorithm.loss=importance_sampling")
    capped = weights("capped", without_extensions, "algorithm.loss=cispo", "algorithm.eps_clip=1")
    on_verl = weights("verl", Verl(), *ON_VERL, "algorithm.loss=importance_sampling")
    assert relative_error(on_verl, uncapped) < 1e-3 < relative_error(capped, uncapped)


def test_sft_under_verls_rules_gives_the_weights_of_the_cross_entropy(remote, server, tmp_path):
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": f"Say {n}", "completion": "é" * n} for n in range(1, 7)])

    def weights(name, answer, *settings):
        run = Run(tmp_path / name, *remote.overrides, *settings, **remote.flags)
        with go_between(server.url, answer) as url:
            return saved_weights(on_server(run.fine_tune(base_url=url, train_dataset=rows), 3))

    assert relative_error(weights("verl", Verl(), *ON_VERL), weights("plain", without_extensions)) < 1e-3


def test_on_verl_no_old_snapshot_is_sampled_while_rollouts_overlap(remote, server):
    verl = Verl()
    with go_between(server.url, verl) as url:
        remote.train(*ON_VERL, "algorithm.max_staleness=2", "algorithm.tis_mode=token", base_url=url, max_steps=8)
    assert remote.series("episodes/retries") == [0] * 8 and verl.count("forward") > 0
    routes = [route for route, _ in verl.requests if route in ["asample", "optim_step", "save_weights_for_sampler"]]
    assert "optim_step asample" not in " ".join(routes) and verl.garbage_samples == 0


@pytest.mark.parametrize("lost", ["forward_backward", "optim_step"])
def test_on_verl_an_update_whose_answer_is_lost_is_never_sent_again(remote, server, lost):
    verl = Verl()

    def lose_the_second_answer(request):
        response = verl(request)
        return None if request.route == lost and verl.count(lost) == 2 else response

    with go_between(server.url, lose_the_second_answer) as url:
        result = remote.attempt(*ON_VERL, base_url=url, save_freq=1)
        assert result.returncode == 1 and "may have received" in result.stderr and verl.count(lost) == 2
        remote.train("--resume", *ON_VERL, base_url=url)
    assert [line["step"] for line in read_jsonl(remote.output / "metrics.jsonl")] == [1, 2, 3]
    # The gradient that the first run left on the server has no part in the weights.
    assert_as_on_a_plain_server(remote, server)


@pytest.mark.parametrize("settings", [[], ["algorithm.kl_beta=0.5", "algorithm.minibatches=2"]])
def test_a_save_after_every_step_gives_the_weights_of_a_plain_server(remote, server, settings):
    verl = Verl()
    with go_between(server.url, verl) as url:
        remote.train(*ON_VERL, *settings, base_url=url, save_freq=1)
    assert verl.garbage_samples == 0
    assert_as_on_a_plain_server(remote, server, *settings)


def test_saves_and_base_scores_between_overlapping_rollouts_leave_no_garbage(remote, server):
    verl = Verl()
    settings = ["algorithm.max_staleness=2", "algorithm.kl_beta=0.1", "training.save_interval_s=0.01"]
    with go_between(server.url, verl) as url:
        remote.train(*ON_VERL, *settings, base_url=url, max_steps=5)
    assert verl.garbage_samples == 0 and verl.count("save_weights") > 1


class NeverReloading(Verl):
    """Leaves the sampler as a client would that did not publish again after a save."""

    def save_weights_for_sampler(self, body):
        follows_a_save = [route for route, _ in self.requests if route.startswith("save")][-2:-1] == ["save_weights"]
        result = super().save_weights_for_sampler(body)
        self.is_sampler_loaded = not follows_a_save
        return result


@pytest.mark.parametrize("returns_logprobs", [True, False])
def test_without_a_publish_after_a_save_the_guard_stops_the_run(remote, server, returns_logprobs):
    verl = NeverReloading(returns_logprobs=returns_logprobs)
    with go_between(server.url, verl) as url:
        result = remote.attempt(*ON_VERL, base_url=url, save_freq=1, max_tokens=16)
    assert result.returncode == 1 and "not sampled by the weights that it names" in result.stderr
    assert verl.garbage_samples > 0 and verl.count("optim_step") == 1
    assert remote.series("step") == [1]


def test_the_base_model_is_evaluated_and_trained_only_while_the_server_has_it(remote, server, tasks, tmp_path):
    def evaluation(name, **flags):
        return Run(tmp_path / name, **remote.flags | {"group_size": None, "val_dataset": tasks} | flags)

    with go_between(server.url, without_extensions) as url:
        expected = evaluation("plain", base_url=url).evaluate().series("val/reward_mean")
    verl = Verl()
    with go_between(server.url, verl) as url:
        assert evaluation("fresh", base_url=url).evaluate(*ON_VERL).series("val/reward_mean") == expected
        remote.train(*ON_VERL, base_url=url, max_steps=1)
        with pytest.raises(AssertionError, match="restart the server"):
            evaluation("trained", base_url=url).evaluate(*ON_VERL)
        another = remote.attempt(*ON_VERL, base_url=url, output=tmp_path / "another")
    assert "restart the server" in another.stderr and verl.garbage_samples == 0


def test_a_kl_penalty_without_a_reference_policy_names_the_servers_setting(remote, server):
    with go_between(server.url, Verl(has_reference=False)) as url:
        result = remote.attempt(*ON_VERL, "algorithm.kl_beta=0.1", base_url=url)
    assert result.returncode == 1 and "ref.enable" in result.stderr and remote.checkpoint(1).exists()


def test_a_sample_whose_result_was_already_given_is_asked_for_again(remote, server):
    verl, lost = Verl(), []

    def lose_some_samples(request):
        response = verl(request)
        if "sequences" in response.json() and len(lost) < 3:
            lost.append(request)
            return None
        return response

    with go_between(server.url, lose_some_samples) as url:
        remote.train(*ON_VERL, base_url=url)
    assert len(lost) == 3 and remote.series("episodes/retries") == [0] * 3
    assert_as_on_a_plain_server(remote, server)


@pytest.mark.parametrize("skipped", [[1, 0, 0], [0, 1, 0]])
def test_a_step_that_the_server_skips_is_counted_as_skipped(remote, server, skipped):
    class Skipping(Verl):
        def optim_step(self, body):
            if skipped[self.count("optim_step") - 1]:
                body["adam_params"]["learning_rate"] = 0.0
                return super().optim_step(body) | {"metrics": {}}
            return super().optim_step(body)

    with go_between(server.url, Skipping()) as url:
        assert remote.train(*ON_VERL, base_url=url).series("optimizer/skipped") == skipped


@pytest.mark.parametrize("context", [8, 60])
def test_a_server_with_a_shorter_context_than_the_model_names_the_setting(remote, server, context):
    with go_between(server.url, Verl(context=context)) as url:
        result = remote.attempt(*ON_VERL, base_url=url, max_steps=1, max_tokens=200)
        assert result.returncode == 1 and "remote.context_length" in result.stderr


def test_a_server_that_is_still_starting_is_waited_for(remote, server):
    verl, ready_at = Verl(), time.monotonic() + 4.5

    def start_slowly(request):
        if time.monotonic() < ready_at:
            return Response(503, json={"detail": "Server not ready: status=initializing"})
        return verl(request)

    with go_between(server.url, start_slowly) as url:
        assert "still starting" in remote.train(*ON_VERL, base_url=url, max_steps=1).result.stderr


def test_the_gradient_of_a_run_that_never_stepped_has_no_part_in_the_next_run(remote, server, tmp_path):
    with go_between(server.url, Verl()) as url:
        stopped = remote.attempt(*ON_VERL, "algorithm.max_logprob_gap=1e-12", base_url=url, output=tmp_path / "first")
        assert "not sampled by the weights" in stopped.stderr
        remote.train(*ON_VERL, base_url=url)
    assert_as_on_a_plain_server(remote, server)
    assert remote.series("grad_norm") == pytest.approx(Run(tmp_path / "plain").series("grad_norm"), rel=1e-3)


def test_a_run_can_be_checked_on_the_server_that_it_has_trained(remote, server):
    verl = Verl()
    with go_between(server.url, verl) as url:
        remote.train(*ON_VERL, base_url=url, max_steps=1).train("check", "--resume", *ON_VERL, base_url=url)
    assert "a new run would be refused" in remote.result.stderr and verl.count("optim_step") == 1


@pytest.mark.parametrize("cure", ["remote.context_length", "seems to have been restarted"])
def test_a_sampler_that_fails_in_the_second_step_names_the_cure_and_the_first_is_saved(remote, server, cure):
    class FailingLater(Verl):
        def save_weights_for_sampler(self, body):
            result = super().save_weights_for_sampler(body)
            if self.count("optim_step") and "restarted" in cure:
                self.bindings.clear()
            return result

        def asample(self, body):
            if self.count("optim_step"):
                body["sampling_params"]["max_tokens"] = 2
            return super().asample(body)

    with go_between(server.url, FailingLater()) as url:
        result = remote.attempt(*ON_VERL, base_url=url)
    assert result.returncode == 1 and cure in result.stderr and remote.checkpoint(1).exists()
