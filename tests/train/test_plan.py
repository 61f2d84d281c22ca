import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import pytest
from click.testing import CliRunner

from cliff_jax.config import load_config
from cliff_jax.errors import UserError
from cliff_jax.evaluate.benchmarks import evaluate_model
from cliff_jax.inference import model_runner
from cliff_jax.inference.memory import EngineLimits, Workload, estimate_inference_bytes
from cliff_jax.main import main
from cliff_jax.model.lora import Lora
from cliff_jax.model.spec import ModelSpec
from cliff_jax.train import memory
from tests.model.test_families import GEMMA3_1B
from tests.programs import PHI4_MINI, QWEN3_4B, get_compiled_bytes, make_spec, trace_decode, trace_update
from tests.support import format_overrides, run_training

PAPER_SETTINGS = {"rollout.prompts": 64, "rollout.samples": 12, "rollout.max_tokens": 4096}


@pytest.fixture
def run_plan(tmp_path):
    """Returns a function that runs `cliff plan` on a directory with only Qwen3-4B's config."""
    (tmp_path / "config.json").write_text(json.dumps(QWEN3_4B))

    def invoke_plan(accelerator, *arguments):
        settings = format_overrides(PAPER_SETTINGS | {"model.path": tmp_path})
        result = CliRunner().invoke(main, ["plan", "--accelerator", accelerator, *settings, *arguments])
        return json.loads(result.stdout) if "--json" in arguments else result.output

    return invoke_plan


@pytest.mark.parametrize(
    ("model", "mesh", "tokens", "remat", "kl", "lora"),
    [
        (QWEN3_4B, (4, 1), 8192, True, 0, None),
        (PHI4_MINI, (2, 2), 4096, False, 0.1, None),
        (GEMMA3_1B, (1, 1), 4096, False, 0, Lora(16, 16)),
    ],
)
def test_update_memory_estimate_matches_xla_analysis(model, mesh, tokens, remat, kl, lora):
    # The moments are not among this program's inputs, and with SGD there are none.
    config = load_config(None, ["model.path=-", "data.train=-", "optim.name=sgd", f"loss.kl={kl}"])
    spec = make_spec(model, mesh, lora=lora)
    components = memory.estimate_resident_bytes(config, spec) | memory.estimate_update_bytes(
        config, spec, tokens, remat
    )
    assert sum(components.values()) == pytest.approx(
        get_compiled_bytes(trace_update(spec, tokens, remat, kl).lower().compile()), rel=0.25
    )


def test_sampling_memory_estimate_matches_xla_analysis():
    spec = make_spec(QWEN3_4B | {"num_hidden_layers": 4}, (4, 1), sampling_tensor=2)
    engine = EngineLimits(96), Workload(12, 4096, 512)
    expected = get_compiled_bytes(trace_decode(spec, *engine).lower().compile())
    assert sum(estimate_inference_bytes(spec, *engine).values()) == pytest.approx(expected, rel=0.25)


def test_estimate_for_paper_settings_matches_closed_forms(run_plan):
    estimate = run_plan("v5litepod-16", "--json", "teacher.input_price=1", "teacher.output_price=0")
    parameter_count = 4_022_468_096
    assert estimate["fits"] and estimate["parameters"] == parameter_count
    assert estimate["bytes"]["held"] == {
        "trained weights": parameter_count / 4,
        "optimiser": parameter_count / 2,
    }
    assert estimate["mesh"] == {"fsdp": 16, "tensor": 1, "sampling_tensor": 4}
    assert estimate["bytes"]["sampling"]["sampler's weights"] == parameter_count / 2
    free_bytes = 0.85 * 16 * 2**30 - parameter_count * (1 / 4 + 1 / 2 + 1 / 2)
    assert (
        estimate["slots"] == 768 and 0.9 * free_bytes < estimate["bytes"]["sampling"]["KV cache"] < free_bytes
    )
    matmul_seconds = 8 * parameter_count * 768 * (4096 + 512) / (16 * 197e12)  # forward twice, and backward
    assert estimate["remat"] and matmul_seconds < estimate["step_seconds"]["update"] < 1.25 * matmul_seconds
    teacher = estimate["teacher"]
    assert teacher["calls"] == 200 * 64 * (1 + 11) and teacher["cost"] == teacher["input_tokens"] / 1e6


@pytest.mark.parametrize(
    ("override", "expected_length"),
    [("teacher.backend=gemini", 5000), ("teacher.reasoning=none", 1000), ("teacher.reasoning=xhigh", 16_384)],
)
def test_teacher_cost_includes_thinking(run_plan, override, expected_length):
    usage = run_plan("v5litepod-16", "--json", "teacher.output_price=2", override)["teacher"]
    assert usage["output_tokens"] == 1000 * usage["calls"] + usage["thinking_tokens"]
    assert usage["cost"] == pytest.approx(2e-6 * expected_length * usage["calls"])
    assert usage["cost_at_max_tokens"] == pytest.approx(2e-6 * 16_384 * usage["calls"])


def test_text_output_equals_the_example_in_the_docs(run_plan):
    page = (Path(__file__).parents[2] / "docs/memory.md").read_text()
    assert run_plan("v5litepod-16") == page.partition("```text\n")[2].partition("```")[0]


def test_plan_reports_whether_run_fits_and_rejects_invalid_arguments(run_plan):
    assert "(4 chips): does not fit; use more chips" in run_plan("v5litepod-4")
    assert "(4 chips): fits" in run_plan("v5litepod-4", "lora.rank=16")
    assert run_plan("v5p-8", "--json", "method=sft")["teacher"] is None
    assert "v5e-16 is not a TPU type" in run_plan("v5e-16")
    assert "needs 32 devices, but there are 16" in run_plan("v6e-16", "mesh.fsdp=32")


def test_sft_memory_depends_on_longest_example(run_plan, settings, monkeypatch):
    for max_tokens, expected_length, expected_fits in [("null", 131_072, False), (16_384, 16_384, True)]:
        overrides = "method=sft", "mesh.fsdp=16", f"data.max_prompt_tokens={max_tokens}"
        estimate = run_plan("v5litepod-16", "--json", *overrides)
        assert estimate["prompt_tokens"] + estimate["response_tokens"] == expected_length
        assert estimate["fits"] == (estimate["peak_bytes"] <= 0.85 * 16 * 2**30) == expected_fits
    monkeypatch.setattr(ModelSpec, "get_device_bytes", lambda _: 7 * 10**5)
    with pytest.raises(UserError, match=r"an example of \d+ tokens needs .* data\.max_prompt_tokens"):
        run_training(settings | {"method": "sft"})


@pytest.mark.parametrize("error_type", [jax.errors.JaxRuntimeError, ValueError])
def test_out_of_memory_error_names_settings_to_change(settings, monkeypatch, error_type):
    def raise_out_of_memory(*_, **__):
        raise error_type("RESOURCE_EXHAUSTED: out of memory")

    monkeypatch.setattr(model_runner, "reshard_for_inference", raise_out_of_memory)
    with pytest.raises(
        UserError, match=r"kv_cache_gib below \d.*slots well below 128.* optim\.micro_batch_tokens below \d+"
    ):
        run_training(settings)
    with pytest.raises(UserError, match=r"ran out of memory; lower rollout\.kv_cache_gib"):
        evaluate_model(
            load_config(None, format_overrides(settings | {"data.eval": "arithmetic", "eval.judge": False}))
        )


def test_state_is_sharded_evenly_over_eight_devices(make_tiny_model):
    script = f"""import collections, jax
from cliff_jax import config
from cliff_jax.model.loader import ModelLoader
from cliff_jax.train.optimizer import init_state
model = ModelLoader(config.ModelConfig(path="{make_tiny_model()}"), config.MeshConfig()).load_decoder()
device_bytes = collections.Counter()
for array in jax.tree.leaves(init_state(model, config.OptimConfig())):
    device_bytes.update({{shard.device: shard.data.nbytes for shard in array.addressable_shards}})
print([size / (12 * model.spec.architecture.parameter_count) for size in device_bytes.values()])"""
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "8"}
    fractions = json.loads(subprocess.check_output([sys.executable, "-c", script], env=environment))
    assert fractions == pytest.approx([1 / 8] * 8, rel=0.04)  # every device has all the norms


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["method=first_error"], 200 * 64 * (1 + 12) + 4 * 2048 * (1 + 4)),  # with four checks of the judge
        (["method=grpo", "rollout.branches=4"], 200 * 64 * (1 + 1)),
    ],
)
def test_teacher_calls_follow_the_rollouts_that_a_method_judges(run_plan, overrides, expected):
    assert run_plan("v5litepod-16", "--json", *overrides)["teacher"]["calls"] == expected
