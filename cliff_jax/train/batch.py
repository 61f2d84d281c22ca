"""One step's groups of rollouts, whose rewards may still be arriving."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import numpy as np

from cliff_jax.records import Completion, Problem, RolloutGroup
from cliff_jax.train.packing import TrainingSequence

type Completions = dict[tuple[int, int], Completion]  # by (group index, sample index), in finishing order


@dataclasses.dataclass
class RolloutBatch:
    """Completions are available at once. `get_group` blocks until that group has its rewards."""

    problems: list[Problem]  # with their verifier inputs
    prompts: list[list[int]]
    completions: Completions
    group_getters: list[Callable[[], RolloutGroup]]
    training_indices: list[int]  # the groups to train on; the others are only logged
    check_groups: Callable[[Sequence[RolloutGroup]], None]  # raises if too many reward calls failed
    checked_count: int = 0

    @classmethod
    def from_groups(cls, groups: Sequence[RolloutGroup]) -> RolloutBatch:
        """Wraps groups that are complete and need no check. A group with no rollout is not trained on."""
        completions = {
            (group_index, sample_index): rollout.completion
            for group_index, group in enumerate(groups)
            for sample_index, rollout in enumerate(group.rollouts)
        }
        problems, prompts = [group.problem for group in groups], [group.prompt_ids for group in groups]
        training_indices = [index for index, group in enumerate(groups) if group.rollouts]
        return cls(
            problems, prompts, completions, make_group_getters(groups), training_indices, lambda _: None
        )

    def __len__(self) -> int:
        return len(self.prompts)

    def get_group(self, index: int) -> RolloutGroup:
        """Blocks until the group at `index` is verified and judged."""
        return self.group_getters[index]()

    def get_groups(self) -> list[RolloutGroup]:
        """Blocks until every group is verified and judged."""
        return [get_group() for get_group in self.group_getters]

    def check_failure_rates(self) -> None:
        """Waits for the groups that are not yet checked, and raises `UserError` if too many calls failed."""
        if self.checked_count < len(self):
            self.check_groups(self.get_groups()[self.checked_count :])
            self.checked_count = len(self)

    def split_mini_batches(self, max_count: int) -> list[list[int]]:
        """Returns the group indices of each mini-batch.

        They are in the order in which the groups finished sampling, which is the order in which they reach
        the teacher, and which does not depend on the teacher's latency.
        """
        last_positions = {group_index: position for position, (group_index, _) in enumerate(self.completions)}
        count = min(max_count, len(self.training_indices))
        return [sorted(self.training_indices[i::count], key=last_positions.__getitem__) for i in range(count)]

    def build_sequences(self) -> list[TrainingSequence]:
        """Returns every completion in index order, with zero advantages. Waits for no reward."""
        return [
            TrainingSequence(
                group_index, self.prompts[group_index], completion, np.zeros_like(completion.logprobs)
            )
            for (group_index, _), completion in sorted(self.completions.items(), key=lambda item: item[0])
        ]

    def append_batch(self, other: RolloutBatch) -> None:
        """Adds the groups of `other` after these. `training_indices` is unchanged."""
        offset = len(self)
        self.completions = self.completions | {
            (offset + group_index, sample_index): completion
            for (group_index, sample_index), completion in other.completions.items()
        }
        self.problems, self.prompts = self.problems + other.problems, self.prompts + other.prompts
        self.group_getters = self.group_getters + other.group_getters


def make_group_getters(groups: Sequence[RolloutGroup]) -> list[Callable[[], RolloutGroup]]:
    """Returns `RolloutBatch.group_getters` for groups that already have their rewards."""
    return [functools.partial(groups.__getitem__, index) for index in range(len(groups))]
