"""Splits a group that has branches into the parts that are credited separately."""

from dataclasses import replace

from cliff_jax.records import Rollout, RolloutGroup


def split_group(group: RolloutGroup) -> list[RolloutGroup]:
    """Returns the fresh rollouts and any branches as groups. The branches' prefix moves to their prompt."""
    if not (point := group.branch_point):
        return [group]
    fresh_part = replace(group, rollouts=group.fresh_rollouts, branch_point=None)
    branches = group.rollouts[point.first_index :]
    branch_part = replace(
        fresh_part,
        prompt_ids=[*group.prompt_ids, *branches[0].completion.token_ids[: point.prefix_length].tolist()],
        rollouts=[_remove_prefix(branch, point.prefix_length) for branch in branches],
        credit=point.credit,
    )
    return [fresh_part, branch_part]


def _remove_prefix(rollout: Rollout, prefix_length: int) -> Rollout:
    """Sentences keep their indices, so those of the prefix remain, with no tokens."""
    return replace(
        rollout,
        completion=rollout.completion.slice_tokens(prefix_length),
        pitfall_token=rollout.pitfall_token and max(0, rollout.pitfall_token - prefix_length),
        sentence_starts=tuple(max(0, start - prefix_length) for start in rollout.sentence_starts),
    )
