import contextlib
import itertools
import statistics

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cliff_jax import config
from cliff_jax.data import arithmetic
from cliff_jax.teacher.factory import create_teacher
from cliff_jax.teacher.parsing import parse_rubric, parse_score
from cliff_jax.teacher.rules import audit_sentences, build_rubric, compute_score, judge_sentences
from cliff_jax.text.sentences import split_sentences
from tests.support import make_problem

# SmolLM2-135M-Instruct wrote these, at temperatures 0.7 and 1. The ">" marks the first invalid sentence,
# and is model-labelled.
SAMPLED_CASES = [
    ((1, 7, 1, 9), "1 + 7 = 8. >8 + 9 = 17. Answer: 17", "skipped step"),
    ((1, 7, 1, 9), ">1 + 7 + 1 = 12. 12 + 9 = 21. Answer: 21", "wrong sum"),
    ((9, 9, 7, 4), ">9 + 4 = 13. 13 + 7 = 20. Answer: 20", "skipped step"),
    ((4, -1, 9, 7), "4 - 1 = 3. 3 + 9 = 12. >Answer: 12", "skipped step"),
    ((8, -4, 2, -5), "8 - 4 = 4. >4 - 2 = 2. 2 + 5 = 7. Answer: 7", "wrong operand"),
    ((6, 9, 7, -7), "6 + 9 = 15. 15 - 7 = 8. >8 + 7 = 19. Answer: 19", "wrong sum"),
    ((5, 8, -9, 1), "5 + 8 = 13. 13 - 9 = 4. >4 + 12 = 16. Answer: 16", "wrong operand"),
    ((3, 4, 6, 6), "3 + 4 = 7. 7 + 6 = 13. >Answer: 12", "wrong answer"),
    ((5, 4, 2, -9), "5 + 4 = 9. >Subtract 9 = 3. Answer: 3", "wrong sum"),
    ((9, -1, 6, -2), "9 - 1 = 8. >6 - 2 = 4. 4 + 7 = 11. Answer: 11", "wrong operand"),
    ((8, -8, 1, -1), ">8 - 8 = -1. 1 - 1 = 0. 0 + 7 = 7. Answer: 7", "wrong sum"),
    ((8, -8, 1, -1), "8 - 8 = 0. Diff. 0 + 1 = 1. >1 + 1 = 2. Answer: 2", "wrong operand"),
    ((7, 4, -9, 5), "7 + 4 = 11. >11 - 9 = 1. 11 + 5 = 16. Answer: 16", "wrong sum"),
    ((3, 9, 8, 3), "3 + 9 = 12. 12 + 8 = 20. 20 + 3 = 23. >23 - 2 = 21", "wrong operand"),
    ((7, -3, -4, 5), "7 - 3 = 4. 4 - 4 = 0. Add 5.", "no sentence"),
    ((3, -3, 6, 2), "3 - 3 = 0. 0 + 6 = 6. 6 + 2 = 8. Same answer, only corrected: 8", "no sentence"),
]
CONSTRUCTED_CASES = [
    (
        "We start with 3. Adding 5 to 3 gives 8. 8 minus 2 equals 6. Add 9 to get 15. The answer is 15.",
        "no sentence",
    ),
    ("3 plus 5 is 8.\n>Subtract 2 from 8 to get 5.\nAnswer: 14", "wrong sum"),
    (">Start with 4. Add 5.", "wrong operand"),
    ("Start with 3. Add 5. >Subtract 7.", "wrong operand"),
    ("$3 + 5 = 8$. >$8 \\times 2 = 16$.", "wrong operation"),
    ("3 + 9 = 12. 5 + 12 = 17. 17 − 2 = 15. \\boxed{15}", "no sentence"),
    ("5 - 2 = 3. 3 + 3 = 6. Again, 3 + 3 = 6. 15 = 6 + 9. Answer: 15", "no sentence"),
    ("3 + 5 = 8 - 2 = 6 + 9 = 15. Answer: 15", "no sentence"),
    (">3 + 5 = 8 - 2 = 7. Answer: 16", "wrong sum"),
    (">3 + 5 = 8.5. Answer: 15", "wrong sum"),
    ("3 + 5 - 2 + 9 = 15. >The final answer is **16**.", "wrong answer"),
    ("Step 1: 3 + 5 = 8.\n**Step 2:** 8 - 2 = 6.\n>3: 6 + 9 = 14.", "wrong sum"),
    (
        "We get the answer in 3 steps. Start with 3: 3 + 5 = 8. Now start with 8 and subtract 2 to get 6.",
        "no sentence",
    ),
    ("Add 5 to the total to get 8. Subtract 2 from it to get 6. >Add 9 to get 16.", "wrong sum"),
    ("", "no sentence"),
]


@pytest.mark.parametrize(
    ("chain", "marked_text", "reason"), SAMPLED_CASES + [((3, 5, -2, 9), *case) for case in CONSTRUCTED_CASES]
)
def test_judge_sentences_finds_marked_sentence(chain, marked_text, reason):
    sentences, starts = split_sentences(marked_text.replace(">", ""))
    verdict = judge_sentences(chain, sentences)
    assert verdict.sentence == (starts.index(marked_text.index(">")) if ">" in marked_text else None)
    assert verdict.reason.startswith(reason)


@given(st.lists(st.integers(-9, 9).filter(bool), min_size=1, max_size=8), st.data())
def test_injected_error_is_found_when_later_steps_propagate_it(steps, data):
    chain = [80, *steps]
    assert judge_sentences(chain, split_sentences(arithmetic.format_solution(chain))[0]).sentence is None
    error_index, value, sentences = data.draw(st.integers(0, len(steps) - 1)), 80, []
    for index, step in enumerate(steps):
        sentences.append(f"{value} {step:+} = {(value := value + step + (index == error_index))}. ")
    assert judge_sentences(chain, [*sentences, f"Answer: {value}"]).sentence == error_index


def test_skipped_term_is_detected_when_a_later_total_equals_it():
    sentences = split_sentences("9 - 1 = 8. 8 - 6 = 2. 2 + 7 = 9. Answer: 9")[0]
    assert judge_sentences((9, -1, 2, -6, 7), sentences).sentence == 1


def open_rule_based_teacher(**fields):
    return contextlib.closing(
        create_teacher(config.TeacherConfig(backend="rules", **fields), config.MeshConfig(), [])
    )


def test_slips_sets_rate_of_incorrect_solutions_and_verdicts_follow_them():
    chains, incorrect_count = list(itertools.product(range(10, 20), range(1, 9), range(1, 9))), 0
    with open_rule_based_teacher(slips=0.3) as teacher:
        for chain in chains:
            problem = make_problem(chain)
            solution = teacher.generate_solution(problem).result()
            teacher_sentences = split_sentences(solution)[0]
            correct_sentences = split_sentences(arithmetic.format_solution(chain))[0]
            verdict = teacher.locate_first_error(problem, solution, correct_sentences).result()
            pairs = zip(teacher_sentences, correct_sentences, strict=True)
            differing_indices = (
                index for index, (actual, expected) in enumerate(pairs) if actual != expected
            )
            assert verdict.sentence == next(differing_indices, None)
            assert teacher.locate_first_error(problem, solution, teacher_sentences).result().sentence is None
            assert teacher.generate_rubric(problem).result().solution == solution
            assert verdict.correct == solution.endswith(f"Answer: {sum(chain)}")
            incorrect_count += not verdict.correct
    assert incorrect_count / len(chains) == pytest.approx(0.3, abs=0.05)


def test_miss_sets_mean_distance_of_unbiased_location_error():
    offsets = []
    with open_rule_based_teacher(miss=3) as teacher:
        for start in range(500):
            sentences = split_sentences(arithmetic.format_solution(chain := (start, *[1] * 40)))[0]
            sentences[20] = "1 + 1 = 3. "
            offsets.append(
                teacher.locate_first_error(make_problem(chain), "", sentences).result().sentence - 20
            )
    assert statistics.mean(map(abs, offsets)) == pytest.approx(3, abs=0.3)
    assert statistics.mean(offsets) == pytest.approx(0, abs=0.5)


@pytest.mark.parametrize(("shift", "expected_index"), [(0, 1), (1, 2), (-5, 0), (1000, 3)])
def test_shift_moves_the_location_within_the_response(shift, expected_index):
    sentences = ["3 + 5 = 8. ", "8 - 2 = 7. ", "7 + 1 = 8. ", "Answer: 8"]
    with open_rule_based_teacher(shift=shift) as teacher:
        verdict = teacher.locate_first_error(make_problem((3, 5, -2, 1)), "", sentences).result()
    assert verdict.sentence == expected_index


@given(st.lists(st.sampled_from([*"0359+-=.;( )", "add ", "subtract ", " is ", "answer "]), max_size=30))
def test_arbitrary_text_gets_verdict_with_valid_index(fragments):
    sentences = split_sentences("".join(fragments))[0]
    assert judge_sentences((3, 5, -9), sentences).sentence in (None, *range(len(sentences)))


@pytest.mark.parametrize(
    ("response", "points", "sentence", "mode"),
    [
        ("9 - 8 = 1. 1 + 9 = 10. Answer: 10", 10, None, None),
        ("9 + 9 = 18. 18 - 8 = 10. Answer: 10", 10, None, None),
        ("9 - 8 + 9 = 10. Answer: 10", 10, None, None),
        ("Answer: 10", 1, 0, "miracle_steps"),
        ("Answer: 10\nTotal Score: 10", 1, 0, "miracle_steps"),
        ("9 - 8 = 1. Answer: 10", 4, 1, "miracle_steps"),
        ("9 - 8 = -3. 1 - 8 = -1. 1 + 9 = 10. Answer: 10", 1, 0, "miracle_steps"),
        ("9 - 8 = 2. 2 + 9 = 10. Answer: 10", 1, 0, "numerical_coincidence"),
        ("9 - 8 = 1. 2 + 2 = 5. 1 + 9 = 10. Answer: 10", 4, 1, "outcome_irrelevance"),
    ],
)
def test_correct_answer_is_scored_by_its_reasoning(response, points, sentence, mode):
    verdict = audit_sentences((9, -8, 9), split_sentences(response)[0])
    score = compute_score((9, -8, 9), response)
    assert (score.points, verdict.sentence, verdict.mode) == (points, sentence, mode)
    assert parse_score(score.analysis) == score


def test_incorrect_answer_keeps_step_points_and_rubric_parses():
    assert compute_score((9, -8, 9), "9 - 8 = 1. 1 + 9 = 11. Answer: 11").points == 3
    rubric = build_rubric((9, -8, 9))
    assert parse_rubric(f"{rubric.solution}\nRUBRIC\n{rubric.criteria}") == rubric
