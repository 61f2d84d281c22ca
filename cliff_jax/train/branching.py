"""`rollout.branches`: part of each group continues from the sound prefix of one of its failed rollouts."""

import dataclasses
import functools
from dataclasses import replace
from typing import Any, override

from cliff_jax.records import BranchPoint, RolloutGroup, TrainState
from cliff_jax.rewards.manager import GroupRewardTask
from cliff_jax.train.batch import RolloutBatch
from cliff_jax.train.context import StepContext
from cliff_jax.train.metrics import GroupSequences, compute_branch_metrics
from cliff_jax.train.rollout_sources import PolicySource, RoundSource, SampledBatch

_FIRST_REQUEST_ID = 2**30  # above those of the fresh rollouts, so that the random numbers are independent


@dataclasses.dataclass(frozen=True)
class BranchingSource(RoundSource):
    """Waits for the verdicts on the fresh rollouts of `source`, and then samples the branches."""

    context: StepContext
    source: PolicySource

    @override
    def generate_batch(self, step: int, resample_round: int = 0) -> RolloutBatch:
        fresh_batch = self.source.generate_batch(step, resample_round)
        groups, branch_count = fresh_batch.get_groups(), self.context.config.rollout.branches
        tasks = [
            GroupRewardTask(self.context.reward_manager, problem, prompt_ids, branch_count)
            for problem, prompt_ids in zip(fresh_batch.problems, fresh_batch.prompts, strict=True)
        ]
        sampled_batch = SampledBatch(fresh_batch.problems, fresh_batch.prompts, reward_tasks=tasks)
        prefixes = [
            group.rollouts[parent_index or 0].completion.slice_tokens(0, prefix_length)
            for group, (parent_index, prefix_length) in zip(groups, map(find_parent, groups), strict=True)
        ]
        engine = replace(self.source.engine, samples_per_prompt=branch_count)
        first_request_id = _FIRST_REQUEST_ID + resample_round * len(groups)
        self.source.sample_completions(sampled_batch, engine, step, first_request_id, prefixes)
        branch_batch = self.source.collect_rewards(sampled_batch)

        @functools.cache
        def get_group(index: int) -> RolloutGroup:
            return _append_branches(groups[index], branch_batch.get_group(index))

        branch_completions = {
            (group_index, self.source.engine.samples_per_prompt + sample_index): completion
            for (group_index, sample_index), completion in branch_batch.completions.items()
        }
        return replace(
            fresh_batch,
            completions=fresh_batch.completions | branch_completions,
            group_getters=[functools.partial(get_group, index) for index in range(len(groups))],
        )

    @override
    def finish_batch(self, step: int, batch: RolloutBatch, sequences: GroupSequences) -> dict[str, Any]:
        return self.source.finish_batch(step, batch, sequences) | compute_branch_metrics(batch.get_groups())

    @override
    def get_state(self, completed_step: int) -> TrainState:
        return self.source.get_state(completed_step)


def find_parent(group: RolloutGroup) -> tuple[int | None, int]:
    """Returns the index of the first rollout with a located error, and the tokens before that error."""
    for index, rollout in enumerate(group.rollouts):
        if rollout.pitfall_sentence is not None:
            return index, rollout.sentence_starts[rollout.pitfall_sentence]
    return None, 0


def _append_branches(fresh_part: RolloutGroup, branch_part: RolloutGroup) -> RolloutGroup:
    """The teacher's solution, rubric and any failure are those of a part that has them."""
    return replace(
        branch_part if branch_part.solution else fresh_part,
        rollouts=fresh_part.rollouts + branch_part.rollouts,
        credit=fresh_part.credit,
        fallback=fresh_part.fallback or branch_part.fallback,
        failure=fresh_part.failure or branch_part.failure,
        rubric=fresh_part.rubric or branch_part.rubric,
        branch_point=BranchPoint(len(fresh_part.rollouts), *find_parent(fresh_part), branch_part.credit),
    )
