"""Multi-host runs, as two processes on the loopback interface."""

import json
import os
import signal
import socket
import subprocess
import time

import numpy as np
import pytest

from tests.rrm.test_pipeline import pipeline  # noqa: F401
from tests.server import MockServer, extract_sentences
from tests.support import (
    build_command,
    format_overrides,
    read_jsonl,
    read_metrics,
    read_rollouts,
    read_saved_weights,
    run_training,
)

SGD_SETTINGS = {"optim.name": "sgd", "optim.lr": 0.1, "mesh.fsdp": None}


@pytest.fixture
def launch_hosts(tmp_path):
    all_processes = []

    def start_processes(settings, *arguments, second_host_settings=None):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            cluster = {"CLIFF_HOSTS": "2", "CLIFF_COORDINATOR": f"127.0.0.1:{listener.getsockname()[1]}"}
        for host, changes in enumerate([{}, second_host_settings or {}]):
            cache_directory = tmp_path / f"cache-{len(all_processes)}"  # as on a new machine
            host_settings = settings | {"teacher.cache": cache_directory} | changes
            environment = os.environ | cluster | {"CLIFF_HOST": str(host), "JAX_NUM_CPU_DEVICES": "2"}
            environment["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"  # CPU hosts have no compile cache
            with (log_path := tmp_path / f"log-{len(all_processes)}").open("w") as output:
                process = subprocess.Popen(
                    build_command(*arguments, *format_overrides(host_settings)),
                    env=environment,
                    stdout=output,
                    stderr=output,
                )
            process.log_path = log_path
            all_processes.append(process)
        return all_processes[-2:]

    yield start_processes
    for process in all_processes:
        process.kill()


def wait_for_exit(processes, expected_status=0):
    statuses, logs = [process.wait(400) for process in processes], [p.log_path.read_text() for p in processes]
    assert statuses == [expected_status] * len(processes), "\n".join(logs)
    return logs


def wait_for_step(processes, run, step):
    deadline = time.monotonic() + 200
    while not (run / f"rollouts/{step:06}.parquet").exists():
        assert time.monotonic() < deadline
        assert all(process.poll() is None for process in processes), processes[0].log_path.read_text()
        time.sleep(0.01)


def assert_equivalent_runs(run, expected):
    columns = "question", "token_ids", "reward", "credit", "pitfall_token", "fallback"
    actual_rows, expected_rows = (
        [[row[name] for name in columns] for row in read_rollouts(x)] for x in (run, expected)
    )
    assert actual_rows == expected_rows
    actual_weights = read_saved_weights(run)
    for name, weight in read_saved_weights(expected).items():
        np.testing.assert_allclose(actual_weights[name], weight, atol=2e-5, err_msg=name)


def test_two_hosts_match_one_host_and_resume_on_one(cliff_settings, server, launch_hosts, tmp_path):
    cliff_settings |= SGD_SETTINGS | {
        "rollout.prompts": 3,
        "loss.kl": 0.1,
        "rollout.staleness": 1,
        "run.export": True,
    }
    cliff_settings |= {"data.eval": "arithmetic", "eval.problems": 2, "eval.samples": 4, "mesh.tensor": 2}
    primary_log, secondary_log = wait_for_exit(launch_hosts(cliff_settings))
    assert "step 2/2" in primary_log and "Verified Pass@4" in primary_log
    assert "step" not in secondary_log and "Pass@" not in secondary_log
    prompts = server.get_prompts()
    assert len(set(prompts)) == len(prompts)

    single_host_settings = cliff_settings | {"mesh.fsdp": 1, "mesh.tensor": 1}
    expected = run_training(single_host_settings | {"run.dir": tmp_path / "single_host"})
    assert sorted(server.get_prompts()[len(prompts) :]) == sorted(prompts)
    assert read_jsonl(cliff_settings["run.dir"] / "eval.jsonl") == read_jsonl(expected / "eval.jsonl")
    assert len({len(row["token_ids"]) for row in read_rollouts(expected)}) > 5
    assert_equivalent_runs(
        run_training(single_host_settings | {"run.steps": 3}),
        run_training(single_host_settings | {"run.steps": 3, "run.dir": expected}),
    )


def test_two_hosts_branch_and_check_the_judge_as_one_host_does(cliff_settings, launch_hosts, tmp_path):
    cliff_settings |= SGD_SETTINGS | {"method": "first_error", "rollout.branches": 2, "run.steps": 1}
    cliff_settings |= {"rollout.prompts": 3, "judge_check.max_problems": 6}
    wait_for_exit(launch_hosts(cliff_settings))
    expected = run_training(cliff_settings | {"mesh.fsdp": 1, "run.dir": tmp_path / "single_host"})
    assert_equivalent_runs(cliff_settings["run.dir"], expected)
    (metrics,), (expected_metrics,) = map(read_metrics, (cliff_settings["run.dir"], expected))
    assert metrics["judge_check_tokens"] == expected_metrics["judge_check_tokens"] > 0


def test_teacher_failures_on_one_host_affect_only_its_groups(cliff_settings, server, launch_hosts, tmp_path):
    """With one group in each step, host 1 grades the even steps and is idle in the odd ones."""
    cliff_settings |= SGD_SETTINGS | {"rollout.prompts": 1, "run.steps": 4, "cliff.verdict": "teacher"}
    with MockServer() as failing_server:
        failing_server.select_fault = lambda prompt, _: None if '"ready"' in prompt else "empty"
        wait_for_exit(launch_hosts(cliff_settings, second_host_settings=failing_server.get_overrides()))
    rows = read_rollouts(cliff_settings["run.dir"])
    assert {(row["step"] % 2, row["credit"]) for row in rows} == {(0, "grpo"), (1, "cliff")}
    failed_questions = {row["question"] for row in rows if row["fallback"] == "empty"}
    server.select_fault = lambda prompt, _: (
        "empty" if any(question in prompt for question in failed_questions) else None
    )
    assert_equivalent_runs(
        cliff_settings["run.dir"], run_training(cliff_settings | {"run.dir": tmp_path / "single_host"})
    )


def test_fatal_error_or_cost_limit_stops_both_hosts_and_keeps_responses(cliff_settings, server, launch_hosts):
    cliff_settings |= {"mesh.fsdp": None, "rollout.prompts": 1, "run.steps": 50, "cliff.verdict": "teacher"}
    # Each call costs 2.
    cliff_settings |= {"teacher.input_price": 1e-9, "teacher.output_price": 200_000, "teacher.max_tokens": 10}
    run = cliff_settings["run.dir"]
    with MockServer() as failing_server:
        failing_server.select_fault = lambda prompt, _: (
            (401, {}, "Revoked") if extract_sentences(prompt) else None
        )
        processes = launch_hosts(cliff_settings, second_host_settings=failing_server.get_overrides())
        assert all("Revoked" in log for log in wait_for_exit(processes, 1))
    assert len(read_metrics(run)) == 1 and (run / "checkpoints/1").exists()

    logs = wait_for_exit(launch_hosts(cliff_settings | {"teacher.max_cost": 60}), 1)
    assert all("teacher.max_cost" in log for log in logs)
    total_cost = sum(record.get("cost", 0) for record in read_jsonl(*run.glob("teacher/*")))
    assert total_cost == pytest.approx(2 * (len(server.requests) + 2)) and 30 < total_cost <= 60
    assert not set(server.get_prompts()) & {
        prompt for prompt in failing_server.get_prompts() if not extract_sentences(prompt)
    }


def test_run_resumes_after_sigterm_or_sigkill_to_one_host(settings, launch_hosts, tmp_path):
    settings |= SGD_SETTINGS | {"run.steps": 10_000, "run.checkpoint_every": 10_000, "optim.lr": 0.01}
    wait_for_step(processes := launch_hosts(settings), run := settings["run.dir"], 2)
    processes[1].terminate()
    wait_for_exit(processes, 128 + signal.SIGTERM)
    saved_step = len(read_metrics(run))
    assert (run / f"checkpoints/{saved_step}").exists()

    wait_for_step(processes := launch_hosts(settings), run, saved_step + 2)
    processes[1].kill()
    assert processes[0].wait(120) not in (0, 1, 2)
    wait_for_exit(launch_hosts(settings | {"run.steps": saved_step + 3}))
    assert_equivalent_runs(
        run, run_training(settings | {"run.steps": saved_step + 3, "run.dir": tmp_path / "single_host"})
    )


def test_train_rejects_run_directory_that_is_not_shared(settings, launch_hosts, tmp_path):
    settings["mesh.fsdp"] = None
    logs = wait_for_exit(launch_hosts(settings, second_host_settings={"run.dir": tmp_path / "unshared"}), 1)
    assert all("not the same directory on every host" in log for log in logs)


def test_rrm_pipeline_runs_on_two_hosts(pipeline, server, launch_hosts):  # noqa: F811
    """The RRM decodes the requests of either host on the devices of both."""
    pipeline |= {"mesh.fsdp": None, "rrm.ppo.run.steps": 1, "run.steps": 1, "data.eval": None}
    wait_for_exit(launch_hosts(pipeline, "rrm", "all"))
    assert len(set(server.get_prompts())) == len(server.get_prompts())
    (report,) = (
        json.loads(file.read_text()) for file in pipeline["run.dir"].glob("assessments/*/report.json")
    )
    assert report["score_error"]["rows"] > 4 * report["score_error"]["missing"]
    assert {
        row["group"] for row in read_rollouts(pipeline["run.dir"] / "policy") if row["score_analysis"]
    } == {0, 1}
