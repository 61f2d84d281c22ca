"""The judge as a reward source: the teacher solves the problem, then locates each rollout's first error."""

import dataclasses
from collections.abc import Callable, Collection
from concurrent.futures import Future
from dataclasses import replace

from cliff_jax.config import Config
from cliff_jax.errors import UserError
from cliff_jax.model.tokenizer import Tokenizer
from cliff_jax.records import Rollout, RolloutGroup, Verdict
from cliff_jax.rewards.rubric import verify_teacher_solution
from cliff_jax.rewards.tasks import TaskCoroutine
from cliff_jax.teacher.interface import Teacher, TeacherCallError, get_result_or_error
from cliff_jax.text.sentences import find_token_index, split_sentences
from cliff_jax.verifiers.pool import VerifierPool

_FALLBACK_CREDIT_RULE = "grpo"  # for a group without a usable teacher solution


@dataclasses.dataclass(frozen=True)
class JudgeReward:
    """Adds the teacher's verdicts to a verified group, with the Pitfall Steps or rewards that they imply."""

    config: Config
    teacher: Teacher
    verifier: VerifierPool
    tokenizer: Tokenizer

    def needs_teacher(self, rewards: Collection[float | None], needs_parent: bool = False) -> bool:
        """Returns whether a verdict could change an advantage, or locate a prefix if `needs_parent`.

        Adding to `rewards` never makes it false.
        """
        algorithm = self.config.algorithm
        if algorithm.verdict_sets_reward:
            return any(reward is not None for reward in rewards)
        has_cliff_signal = algorithm.uses_cliff_credit and (1 in rewards or self.config.cliff.rescue)
        return 0 in rewards and (needs_parent or algorithm.uses_first_error_credit or has_cliff_signal)

    def judge_group(
        self, group: RolloutGroup, request_solution: Callable[[], Future[str]], needs_parent: bool = False
    ) -> TaskCoroutine[RolloutGroup]:
        """Returns `group` with its verdicts, and with the credit rule that applies after any fallback.

        With `needs_parent`, a failed rollout is judged even if no advantage depends on it.
        """
        config, algorithm = self.config, self.config.algorithm
        if invalid_rewards := {rollout.verifier_reward or 0 for rollout in group.rollouts} - {0, 1}:
            setting = "rollout.branches" if config.rollout.branches else f"method={config.method}"
            raise UserError(
                f"{setting} needs rewards of 0 or 1, but the verifier returned {min(invalid_rewards):g} for "
                f"{group.problem.source}; make it pass/fail, or use method=grpo with no branches"
            )
        # A fallback here means that the group has no rubric, so the credit rule sees only verifier rewards.
        credit = algorithm.credit_rule if group.fallback else config.method
        if algorithm.uses_first_error_credit:  # rollouts that need no verdict are credited by sentence too
            rollouts = [
                rollout if self._needs_verdict(rollout) else self._split_rollout(group, rollout)[0]
                for rollout in group.rollouts
            ]
            group = replace(group, rollouts=rollouts)
        rewards = {rollout.reward for rollout in group.rollouts}
        if not self.needs_teacher(rewards, needs_parent):
            return replace(group, credit=credit)

        solved_group = group
        if group.solution is None:  # a generated rubric includes a solution
            solution_future = request_solution()
            yield
            if isinstance(solution := get_result_or_error(solution_future), TeacherCallError):
                return replace(
                    group, credit=_FALLBACK_CREDIT_RULE, fallback=solution.cause, failure=str(solution)
                )
            solved_group = yield from verify_teacher_solution(group, solution, self.verifier)
        if config.cliff.filter and not solved_group.solution_correct:
            return replace(solved_group, credit=_FALLBACK_CREDIT_RULE)
        group = replace(solved_group, fallback=group.fallback, failure=group.failure)

        rollouts = list(group.rollouts)
        indices = list(range(len(rollouts)))
        if not self.needs_teacher(rewards):  # only the parent of the branches
            indices = [index for index in indices if self._needs_verdict(rollouts[index])][:1]
        requests = [self._request_verdict(group, rollouts[index]) for index in indices]
        yield
        for index, request in zip(indices, requests, strict=True):
            rollouts[index] = self._apply_verdict(*request)
        has_correct_rollout = any(rollout.reward for rollout in rollouts)
        is_rescued = algorithm.uses_cliff_credit and config.cliff.rescue and not has_correct_rollout
        return replace(group, rollouts=rollouts, credit="rescue" if is_rescued else credit)

    def _needs_verdict(self, rollout: Rollout) -> bool:
        is_accepted = rollout.reward and not self.config.algorithm.verdict_sets_reward
        return not (is_accepted or rollout.completion.truncated or rollout.verifier_error)

    def _split_rollout(self, group: RolloutGroup, rollout: Rollout) -> tuple[Rollout, list[str]]:
        """Returns `rollout` with its `sentence_starts`, and the text of each sentence."""
        text, token_ends = self.tokenizer.decode_response_with_offsets(rollout.completion.token_ids)
        sentences, offsets = split_sentences(text, is_code=group.problem.kind == "code")
        sentence_starts = tuple(find_token_index(offset, token_ends) for offset in offsets)
        return replace(rollout, sentence_starts=sentence_starts), sentences

    def _request_verdict(
        self, group: RolloutGroup, rollout: Rollout
    ) -> tuple[Rollout, Future[Verdict] | None]:
        """Returns `rollout` and its pending verdict, which is None if none is needed."""
        if not self._needs_verdict(rollout):
            return rollout, None
        rollout, sentences = self._split_rollout(group, rollout)
        if not sentences:
            return rollout, None
        if rollout.score:  # a correct answer that scored below `rubric.threshold`
            return rollout, self.teacher.audit_reasoning(group.problem, sentences)
        return rollout, self.teacher.locate_first_error(group.problem, str(group.solution), sentences)

    def _apply_verdict(self, rollout: Rollout, verdict_future: Future[Verdict] | None) -> Rollout:
        """If errors' locations are used, a failed rollout without one gets a `pitfall_token` of 0."""
        algorithm = self.config.algorithm
        try:
            verdict = verdict_future.result() if verdict_future else None
        except TeacherCallError as error:
            verdict, rollout = None, replace(rollout, fallback=error.cause, failure=str(error))
        if verdict:
            reward = float(verdict.correct) if algorithm.verdict_sets_reward else rollout.reward
            rollout = replace(rollout, verdict=verdict, reward=reward)
        uses_locations = algorithm.credit_uses_pitfalls or self.config.rollout.branches
        if rollout.reward or rollout.verifier_error or not uses_locations:
            return rollout
        if rollout.pitfall_sentence is not None:
            return replace(rollout, pitfall_token=rollout.sentence_starts[rollout.pitfall_sentence])
        fallback = rollout.fallback or (None if rollout.completion.truncated else "no_mistake")
        return replace(rollout, pitfall_token=0, fallback=fallback)
