import pytest

from cliff_jax.config import load_config
from cliff_jax.model.tokenizer import Tokenizer
from cliff_jax.rewards.manager import GroupRewardTask, RewardManager
from cliff_jax.verifiers.pool import VerifierPool
from tests.rewards.groups import locate_marked_error, make_completion
from tests.support import format_overrides, make_problem, open_teacher


@pytest.fixture
def compute_rewards(make_tiny_model, server):
    """Returns a function that turns response texts into a rewarded group. They finish in reverse order."""
    server.generate_response = locate_marked_error

    def compute_group_rewards(texts, overrides=None, problem=None, before_last_completion=lambda: None):
        settings = server.get_overrides() | {"model.path": "-", "data.train": "-", "verify.workers": 1}
        settings |= {"rollout.samples": len(texts)} | (overrides or {})
        config = load_config(None, format_overrides(settings))
        with (
            open_teacher(settings) as teacher,
            VerifierPool("auto", config.verify) as verifier,
            RewardManager(config, Tokenizer(make_tiny_model()), verifier, teacher) as manager,
        ):
            reward_task = GroupRewardTask(
                manager, problem or make_problem(), [0], manager.config.rollout.samples
            )
            for index, text in reversed(list(enumerate(texts))):
                if index == 0:
                    before_last_completion()
                reward_task.add_completion(index, make_completion(text))
            return reward_task.task.future.result(timeout=60)

    return compute_group_rewards
