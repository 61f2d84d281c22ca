"""A stand-in for the inference engine that solves the arithmetic task with a known error rate."""

import functools
import random
import re

import numpy as np

from cliff_jax.data import arithmetic
from cliff_jax.records import Completion
from tests.support import make_tiny_tokenizer, write_jsonl

STEP_COUNT, ERROR_RATE = 8, 0.12  # an error adds 1 to the running total, and is never corrected
_VERIFIER_SOURCE = """
def compute_reward(response, row):
    return float(response.endswith(f"Answer: {row['answer']}"))
"""


def write_long_task(directory):
    """Writes problems of `STEP_COUNT` steps. Returns the settings that use them and the rules teacher."""
    generator = random.Random(0)
    chains = [[generator.randint(1, 9) for _ in range(STEP_COUNT + 1)] for _ in range(100)]
    rows = [{"question": arithmetic.format_question(chain), "answer": str(sum(chain))} for chain in chains]
    (directory / "exact.py").write_text(_VERIFIER_SOURCE)
    return {
        "data.train": write_jsonl(directory / "long.jsonl", rows),
        "verifier": f"{directory}/exact.py:compute_reward",
        "teacher.backend": "rules",
        "rollout.max_tokens": 200,
    }


def generate_completions(engine, model, prompts, seed, step, on_progress, request_ids, prefixes=None):
    """Replaces `InferenceEngine.generate_completions`. Each character is one token."""
    tokenizer = _get_tokenizer()
    for index, (prompt, request_id) in enumerate(zip(prompts, request_ids, strict=True)):
        question = re.search(r"Start with \d+\.(?: Add \d+\.)+", tokenizer.decode(prompt))[0]
        chain = arithmetic.parse_question(question)
        prefix = tokenizer.decode(prefixes[index].token_ids) if prefixes else ""
        for sample_index in range(engine.samples_per_prompt):
            generator, text = random.Random(f"{seed} {step} {request_id} {sample_index}"), prefix
            totals = [chain[0], *map(int, re.findall(r"= (\d+)", prefix))]
            for term in chain[len(totals) :]:
                totals.append(totals[-1] + term + (generator.random() < ERROR_RATE))
                text += f"{totals[-2]} + {term} = {totals[-1]}. "
            token_ids = [*map(_encode_character, f"{text}Answer: {totals[-1]}"), tokenizer.eos_token_id]
            yield (
                index,
                sample_index,
                Completion(np.array(token_ids), np.zeros(len(token_ids), np.float32), False),
            )


_get_tokenizer = functools.cache(make_tiny_tokenizer)


@functools.cache
def _encode_character(character):
    return _get_tokenizer().encode(character, add_special_tokens=False)[0]
