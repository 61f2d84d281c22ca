import math
import re

import pytest

from cliff_jax.errors import UserError
from cliff_jax.inference.memory import EngineLimits, Workload
from cliff_jax.inference.programs import DECODE_STEPS_PER_CALL
from cliff_jax.inference.weights import get_inference_spec
from tests.programs import QWEN3_4B, make_spec, trace_decode


@pytest.mark.parametrize("sampling_tensor", [1, 4])
def test_decode_exchanges_neither_weights_nor_cache_nor_logits(sampling_tensor):
    spec = make_spec(QWEN3_4B | {"num_hidden_layers": 2}, (4, 1), sampling_tensor=sampling_tensor)
    text = trace_decode(spec, EngineLimits(48), Workload(12, 4096, 512)).lower().compile().as_text()
    results = re.findall(r"= (.*) (?:all-[\w-]+|reduce-scatter|collective-[\w-]+)\(", text)
    sizes = [math.prod(map(int, shape.split(","))) for shape in re.findall(r"\[([\d,]+)\]", str(results))]
    # With one tensor shard only the sampled tokens cross; with more, the rows' activations too.
    assert max(sizes) == 48 * (DECODE_STEPS_PER_CALL if sampling_tensor == 1 else 2560)


def test_an_invalid_sampling_tensor_lists_the_valid_sizes():
    with pytest.raises(UserError, match=r"mesh\.sampling_tensor=3 .* choose from 2, 4"):
        get_inference_spec(make_spec(QWEN3_4B, (2, 2), sampling_tensor=3))
