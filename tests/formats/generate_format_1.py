"""Writes format_1.tar.xz, the files that commit e824c76 stores, for test_format_1.py.

The archive defines format 1. Never regenerate it with later code to make a test pass; add another archive
for a new format. To run this script, from the repository root:

    git worktree add ../cliff-e824c76 e824c76
    make -C ../cliff-e824c76 .venv/installed
    ../cliff-e824c76/.venv/bin/python tests/formats/generate_format_1.py

The script imports `cliff_jax` and the mock server from that checkout, and exits if it is at another commit.
Timings, dates, UUIDs and the mock server's port differ between two invocations.

The archive contains these entries, and its configs use paths relative to its root:

    models/, data/, verifier.py, *.yaml   the inputs
    runs/{adamw,lora,ppo}                 run directories at STORED_STEP
    runs/eval, runs/rrm                   the output of `cliff eval` and `cliff rrm all`
    cache/teacher.sqlite                  the responses to every request that the test repeats
    expected/{adamw,lora,ppo}             logs and exports of uninterrupted runs of FINAL_STEP steps
    expected/{openai,gemini}              the output of commands that the test repeats from the cache
"""

import contextlib
import importlib.util
import io
import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from compression import zstd
from pathlib import Path

# JAX reads these at import time, so the functions below import cliff_jax themselves.
os.environ.update(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="2", JAX_DISABLE_MOST_OPTIMIZATIONS="1")

COMMIT = "e824c76"
ARCHIVE_PATH = Path(__file__).resolve().with_name("format_1.tar.xz")
STORED_STEP, FINAL_STEP = 2, 4
ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"

CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<turn>{{ message.role }}\n{{ message.content }}<end>\n"
    "{% endfor %}{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)
VERIFIER_SOURCE = """import zlib


def compute_reward(response, row):
    return float("Answer:" in response or "ready" in response or zlib.crc32(response.encode()) % 2)
"""
MODEL_CONFIG = {
    "vocab_size": 288,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 8,
    "max_position_embeddings": 512,
    "tie_word_embeddings": True,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": 1,
}
# Between them, these families have every parameter name: the output head, biases, and each kind of norm.
FAMILY_OVERRIDES = {
    "qwen2": {"tie_word_embeddings": False},
    "llama": {},
    "gemma3_text": {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 24},
    "qwen3": {},
}

COMMON_CONFIG = {
    "data.train": "data/train.jsonl",
    "verifier": "verifier.py:compute_reward",
    "verify.workers": 1,
    "rollout.prompts": 2,
    "rollout.samples": 4,
    "rollout.max_tokens": 12,
    "rollout.truncated": "grade",
    "optim.lr": 0.01,
    "mesh.fsdp": 1,
    "teacher.backend": "openai",
    "teacher.model": "mock",
    "teacher.cache": "cache",
    "run.keep_checkpoints": 1,
}
RUN_CONFIGS = {
    "adamw": {
        "method": "cliff",
        "model.path": "models/qwen2",
        "data.train": "data/train_with_code.jsonl",
        "data.eval": "data/eval.jsonl",
        "eval.samples": 4,
        "rollout.staleness": 1,
        "optim.weight_decay": 0.1,
        "mesh.fsdp": 2,
        "teacher.input_price": 1.0,
        "teacher.output_price": 2.0,
    },
    "lora": {
        "method": "rubric",
        "model.path": "models/llama",
        "lora.rank": 2,
        "lora.alpha": 4,
        "rubric.file": "runs/rrm/rubrics.jsonl",
        "teacher.backend": "gemini",
    },
    "ppo": {"method": "grpo", "estimator": "ppo", "model.path": "models/gemma3_text", "ppo.critic_lr": 0.01},
}
EVAL_CONFIG = {
    "model.path": "models/llama",
    "data.eval": "data/eval.jsonl",
    "eval.samples": 4,
    "run.dir": "runs/eval",
}
RRM_CONFIG = {
    "method": "rubric",
    "model.path": "models/llama",
    "rubric.rrm_tokens": 24,
    "rrm.model": "models/qwen3",
    "rrm.verifier": "teacher",
    "rrm.samples": 4,
    "rrm.held_out": 0.25,
    "rrm.sft.rollout.prompts": 4,
    "rrm.sft.optim.lr": 0.03,
    "rrm.sft.optim.decay_steps": 100,
    "rrm.ppo.rollout.prompts": 2,
    "rrm.ppo.rollout.samples": 2,
    "rrm.ppo.rollout.max_tokens": 20,
    "rrm.ppo.run.steps": 1,
    "lora.rank": 2,
    "run.checkpoint_every": 100,
    "run.steps": 1,
    "run.dir": "runs/rrm",
}


def find_checkout():
    """Returns the directory that `cliff_jax` is imported from, which must be an unmodified `COMMIT`."""
    checkout = Path(importlib.util.find_spec("cliff_jax").origin).parents[1]
    git_command = ["git", "-C", checkout, "describe", "--always", "--dirty", "--abbrev=7", "--exclude=*"]
    revision = subprocess.run(git_command, capture_output=True, text=True).stdout.strip()
    if revision != COMMIT:
        sys.exit(f"cliff_jax is imported from {checkout} at revision {revision!r}; expected {COMMIT}")
    return checkout


def write_jsonl(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_config(path, flat_config):
    """Writes dotted keys as nested JSON, which is valid YAML."""
    config = {}
    for key, value in flat_config.items():
        section, _, name = key.partition(".")
        config[section] = config.get(section, {}) | {name: value} if name else value
    Path(path).write_text(json.dumps(config, indent=2) + "\n")


def write_models():
    import numpy as np
    import safetensors.numpy
    import tokenizers
    import transformers
    from cliff_jax.model.base import describe

    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=MODEL_CONFIG["vocab_size"],
        special_tokens=["<s>", "</s>", "<turn>", "<end>"],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(["Start with ", ". Add ", "Total Score: ", "assistant"], trainer)
    for family, overrides in FAMILY_OVERRIDES.items():
        directory = Path("models", family)
        transformers.AutoConfig.for_model(family, **MODEL_CONFIG | overrides).save_pretrained(directory)
        transformers.PreTrainedTokenizerFast(
            tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=CHAT_TEMPLATE
        ).save_pretrained(directory)
        # Additional stop ids vary the response lengths. The RRM (qwen3) has to generate digits instead.
        stop_ids = [1] if family == "qwen3" else [1, *range(30, 60)]
        (directory / "generation_config.json").write_text(json.dumps({"eos_token_id": stop_ids}))
        generator, tensors = np.random.default_rng(0), {}
        for name, shape in describe(str(directory))[1].tensors().items():
            mean = float("norm" in name and family != "gemma3_text")
            # Multiples of 1/64 compress to a quarter of their size.
            tensors[name] = (np.round(generator.normal(mean, 0.15, shape) * 64) / 64).astype(np.float32)
        safetensors.numpy.save_file(tensors, directory / "model.safetensors", {"format": "pt"})


def write_inputs():
    from cliff_jax.data import arithmetic

    chains = [(start, operand) for start in range(1, 8) for operand in (1, 2)]
    rows = [{"question": arithmetic.question(chain), "answer": str(sum(chain))} for chain in chains]
    code_row = {"question": "Print twice the input.", "tests": [{"input": "2\n", "output": "4\n"}]}
    labeled_rows = [
        {
            "problem": row["question"],
            "steps": ["Add the operands.", f"Answer: {row['answer']}"],
            "label": index % 2 - 1,
            "final_answer_correct": True,
        }
        for index, row in enumerate(rows[:8])
    ]
    Path("data").mkdir()
    write_jsonl("data/eval.jsonl", rows[:3])
    write_jsonl("data/train.jsonl", rows[3:])
    write_jsonl("data/train_with_code.jsonl", [*rows[3:5], code_row])
    write_jsonl("data/labeled.jsonl", labeled_rows)
    Path("verifier.py").write_text(VERIFIER_SOURCE)
    write_config("eval.yaml", COMMON_CONFIG | EVAL_CONFIG)
    write_config("rrm.yaml", COMMON_CONFIG | RRM_CONFIG)
    write_models()


def run_command(*arguments, config=None):
    """Runs `cliff` in this process and returns its standard output."""
    from cliff_jax.main import main

    overrides = [f"{key}={value}" for key, value in (config or {}).items()]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        main([*map(str, arguments), *overrides], standalone_mode=False)
    return output.getvalue()


def write_run(name, server):
    """Writes runs/NAME and expected/NAME. The longer run also caches the teacher requests of a resume."""
    config = COMMON_CONFIG | RUN_CONFIGS[name]
    config |= server.settings(config["teacher.backend"])
    run_directory, expected_directory = Path("runs", name), Path("expected", name)
    run_command("train", config=config | {"run.dir": run_directory, "run.steps": STORED_STEP})
    uninterrupted_config = {"run.steps": FINAL_STEP, "run.checkpoint_every": 1, "run.keep_checkpoints": 4}
    run_command("train", config=config | uninterrupted_config | {"run.dir": "scratch"})
    expected_directory.mkdir(parents=True)
    for step in (STORED_STEP, FINAL_STEP):
        run_command("export", "scratch", "--step", step, "--to", f"scratch/export-{step}")
        shutil.move(f"scratch/export-{step}/model.safetensors", expected_directory / f"{step}.safetensors")
    for entry in ("metrics.jsonl", "eval.jsonl", "rollouts"):
        shutil.move(f"scratch/{entry}", expected_directory)
    shutil.rmtree("scratch")


def write_teacher_outputs(backend, server):
    """Caches the requests of commands whose prompts do not depend on sampling, and records their output."""
    expected_directory, config = Path("expected", backend), server.settings(backend)
    expected_directory.mkdir(parents=True)
    output = run_command("judge", "data/labeled.jsonl", "--json", config=config | {"teacher.cache": "cache"})
    (expected_directory / "judge.json").write_text(output)
    config |= {"run.dir": "scratch"}
    output = run_command("eval", "--config", "eval.yaml", "--json", config=config)
    (expected_directory / "eval.json").write_text(output)
    config |= {"rubric.rrm": "runs/rrm/ppo/export-1", "rrm.labelled": "data/labeled.jsonl"}
    report = json.loads(run_command("rrm", "assess", "--config", "rrm.yaml", "--json", config=config))
    shutil.move(Path(report["folder"], "responses.jsonl"), expected_directory)
    shutil.rmtree("scratch")


def check_prompt_coverage(checkout, prompts):
    """Exits unless each teacher template was requested. The local RRM's rrm.txt reaches no server."""
    for path in sorted((checkout / "cliff_jax/teacher/prompts").glob("*.txt")):
        literals = [part.strip() for part in re.split(r"\{[{%].*?[%}]\}", path.read_text())]
        is_requested = any(all(literal in prompt for literal in literals) for prompt in prompts)
        if not is_requested and path.name != "rrm.txt":
            sys.exit(f"no teacher request used the template {path.name}")


def check_relocatable(path, forbidden_strings):
    """Exits if the file, or a Zstandard frame in it (Parquet, Orbax), contains a forbidden string."""
    content = path.read_bytes()
    contents = [content]
    for match in re.finditer(re.escape(ZSTD_MAGIC), content):
        contents.append(zstd.ZstdDecompressor().decompress(content[match.start() :]))
    for string in forbidden_strings:
        if any(string.encode() in content for content in contents):
            sys.exit(f"{path} contains {string!r}")


def write_archive(forbidden_strings):
    """Writes the working directory in sorted order, with constant owners, modes and timestamps."""
    paths = sorted(path for path in Path().rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    for path in paths:
        check_relocatable(path, forbidden_strings)
    with tarfile.open(ARCHIVE_PATH, "w:xz", preset=9) as archive:
        for path in paths:
            member = tarfile.TarInfo(path.as_posix())
            member.size = path.stat().st_size
            archive.addfile(member, io.BytesIO(path.read_bytes()))


def generate_fixture():
    checkout = find_checkout()
    sys.path.insert(0, str(checkout))
    from tests.server import KEY, Server

    os.environ.pop("GOOGLE_API_KEY", None)
    os.environ.update(OPENAI_API_KEY=KEY, GEMINI_API_KEY=KEY)
    # Orbax writes the absolute checkpoint path to commit_success.txt, so this path must not identify a user.
    with (
        tempfile.TemporaryDirectory(prefix="cliff-format-1-", dir="/tmp") as directory,
        contextlib.chdir(directory),
        Server() as server,
    ):
        write_inputs()
        run_command("rrm", "all", "--config", "rrm.yaml", config=server.settings())
        run_command("eval", "--config", "eval.yaml", config=server.settings())
        for name in RUN_CONFIGS:
            write_run(name, server)
        for backend in ("openai", "gemini"):
            write_teacher_outputs(backend, server)
        check_prompt_coverage(checkout, server.prompts())
        write_archive([KEY, *map(str, (checkout, Path.home(), ARCHIVE_PATH.parent))])
    print(f"Wrote {ARCHIVE_PATH.name} ({ARCHIVE_PATH.stat().st_size:,} bytes)")


if __name__ == "__main__":
    generate_fixture()
