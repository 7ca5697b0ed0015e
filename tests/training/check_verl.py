"""verl's own trainer on tdserve.transfer_queue, without Ray. `./run test-training` runs it.

verl_support/job.py says which parts are verl's and which are stand-ins.
"""

import io
import json
import os
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch
from PIL import Image, ImageOps

import tdserve
import tdserve.transfer_queue as tq
from tests.support.processes import run
from tests.training.verl_support import task

SUPPORT = Path(__file__).with_name("verl_support")
BATCH = 4
SETTINGS = {
    "data.custom_cls.path": SUPPORT / "task.py",
    "data.custom_cls.name": "Prompts",
    "data.train_batch_size": BATCH,
    "data.shuffle": False,
    "data.dataloader_num_workers": 0,
    "actor_rollout_ref.actor.ppo_mini_batch_size": 2,
    "actor_rollout_ref.rollout.name": "vllm",
    "actor_rollout_ref.rollout.n": task.SESSIONS,
    "+actor_rollout_ref.rollout.agent.agent_loop_manager_class": "__main__.AgentManager",
    "algorithm.adv_estimator": "grpo",
    "trainer.logger": "[file]",
    "trainer.val_before_train": False,
    "trainer.total_training_steps": 3,
    "+test.failing": [],
    "+test.hanging": [],
    "+test.colocated_reward": False,
}


@pytest.fixture(autouse=True)
def set_up_as_the_manual_says(cpu_server, monkeypatch):
    monkeypatch.setenv("TDSERVE_ADDRESS", cpu_server.address)
    alias = run(sys.executable, "-m", "tdserve.transfer_queue").stdout.strip()
    monkeypatch.setenv("PYTHONPATH", alias, prepend=os.pathsep)


@pytest.fixture
def train(tmp_path, cpu_server):
    """Runs a job. Returns the rows that it trained on, checked, and each step's metrics."""

    def taken(pattern):
        lines = []
        for file in tmp_path.glob(pattern):
            lines += map(json.loads, file.read_text().splitlines())
            file.unlink()
        return lines

    def run_job(settings):
        overrides = [f"{name}={value}" for name, value in (SETTINGS | settings).items()]
        run(sys.executable, SUPPORT / "job.py", *overrides, cwd=tmp_path)
        with tdserve.connect(cpu_server.address) as client:
            assert [name for name in client if name.startswith("transfer_queue")] == []
        rows = taken("trained-*.jsonl")
        for row in rows:
            check_row(row, is_bypassed=settings.get("algorithm.rollout_correction.bypass_mode"))
        return rows, {line["step"]: line["data"] for line in taken("metrics.jsonl")}

    return run_job


def check_row(row, is_bypassed):
    index, session = row["index"], row["session_id"]
    prompt, response = task.prompt_of(index), task.response_of(index, session)
    tokens = prompt + response
    assert (row["prompts"], row["responses"], row["input_ids"]) == (prompt, response, tokens)
    assert row["position_ids"] == [list(range(len(tokens)))] * 4
    experts = [[[index, 1]] * 3] * len(response) + [[[0, 0]] * 3] * len(prompt)
    assert row["routed_experts"] == experts
    assert row["teacher_ids"] == [[token, token + 1] for token in tokens]
    assert row["teacher_logprobs"] == [[token / -8, (token + 1) / -8] for token in tokens]
    assert row["extra_info"] == {"index": index, "difficulty": index / 2, "hint": None}
    assert sum(row["rm_scores"]) == task.reward_of(index, session)
    recomputed = [token / -128 for token in before_responses(row)]
    assert row["old_log_probs"] == ([-1.0] * len(response) if is_bypassed else recomputed)
    assert len(row["advantages"]) == len(response)


def before_responses(row):
    """Returns the tokens at which a model predicts those of the response."""
    return row["input_ids"][len(row["prompts"]) - 1 : -1]


def whole_groups(rows):
    """Returns the prompts' numbers, after checking that each trajectory was trained on once."""
    seen = Counter((row["index"], row["session_id"]) for row in rows)
    indices = sorted({index for index, _ in seen})
    pairs = [(index, session) for index in indices for session in range(task.SESSIONS)]
    assert seen == {pair: task.outputs_of(*pair) for pair in pairs}
    return indices


def total(metrics, name):
    return sum(step.get(name, 0) for step in metrics.values())


def test_grpo_trains_on_each_trajectory_once_and_validates(train, tmp_path):
    rows, metrics = train(
        {
            "trainer.test_freq": 3,
            "trainer.rollout_data_dir": "rollouts",
            "actor_rollout_ref.actor.use_kl_loss": True,
        }
    )
    assert whole_groups(rows) == list(range(3 * BATCH))
    for row in rows:
        sign = 0 if row["index"] % 4 == 0 else 2 * row["session_id"] - 1
        assert row["advantages"][0] == pytest.approx(sign * 0.5**0.5, abs=1e-4)
        assert row["ref_log_prob"] == [token / -64 for token in before_responses(row)]
    assert metrics[3]["val-core/numbers/acc/mean@1"] == 0.25
    assert len(list(tmp_path.glob("rollouts/*.jsonl"))) == 3


def test_ppo_with_a_critic_a_reward_model_and_rollout_correction(train):
    rows, _ = train(
        {
            "algorithm.adv_estimator": "gae",
            "algorithm.use_kl_in_reward": True,
            "algorithm.rollout_correction.rollout_is": "token",
            "actor_rollout_ref.rollout.calculate_log_probs": True,
            "+test.colocated_reward": True,
        }
    )
    assert whole_groups(rows) == list(range(3 * BATCH))
    for row in rows:
        assert row["values"] == [token / 4 for token in before_responses(row)]
        weights = (torch.tensor(row["old_log_probs"]) + 1).exp().clamp(max=2)
        assert row["rollout_is_weights"] == pytest.approx(weights.tolist())


def test_dapo_replaces_groups_that_have_equal_rewards_or_fail(train):
    rows, metrics = train(
        {
            "algorithm.filter_groups.enable": True,
            "algorithm.filter_groups.metric": "acc",
            "trainer.v1.sampler.sync_refill_failed_groups": True,
            "+test.failing": [1],
        }
    )
    indices = whole_groups(rows)
    assert len(indices) == 3 * BATCH
    assert [index for index in indices if index % 4 == 0 or index == 1] == []
    assert total(metrics, "training/filter_groups/evicted_samples") >= 3
    assert total(metrics, "training/rollout_failure/evicted_samples") == 1


def test_the_async_trainer_resumes_with_the_prompts_that_were_in_flight(train):
    settings = {"trainer.v1.trainer_mode": "colocate_async", "trainer.save_freq": 2}
    first, metrics = train(
        settings | {"trainer.total_training_steps": 2, "+test.hanging": [1], "+test.failing": [2]}
    )
    assert not {1, 2} & set(whole_groups(first))
    assert total(metrics, "training/rollout_failure/evicted_samples") == 1

    second, metrics = train(settings | {"trainer.total_training_steps": 6})
    assert list(metrics) == [3, 4, 5, 6]
    indices = whole_groups(first + second)
    assert len(indices) == 6 * BATCH
    # The first run drew 13 prompts. All but the failed one are trained on, by one run or the other.
    assert indices[:12] == [0, 1, *range(3, 13)]


def test_the_separate_async_trainer_waits_for_enough_groups(train):
    rows, metrics = train(
        {
            "trainer.v1.trainer_mode": "separate_async",
            "trainer.v1.separate_async.parameter_sync_step": 2,
            "trainer.v1.separate_async.hybrid_rollout.enable_switch": True,
            "actor_rollout_ref.rollout.nnodes": 1,
            "actor_rollout_ref.rollout.checkpoint_engine.backend": "nccl",
            "actor_rollout_ref.model.mtp.enable": True,
            "actor_rollout_ref.model.mtp.enable_rollout": True,
            "algorithm.rollout_correction.bypass_mode": True,
            "+test.hanging": [1],
            "+test.failing": [2],
        }
    )
    indices = whole_groups(rows)
    assert len(indices) == 3 * BATCH
    assert not {1, 2} & set(indices)
    assert total(metrics, "training/rollout_failure/evicted_samples") == 1
    assert all("separate_async/decision/sampleable_count" in step for step in metrics.values())


def test_the_replay_buffer_drops_stale_groups_and_samples_the_oldest_others():
    assert run(sys.executable, SUPPORT / "staleness.py").stdout.splitlines()[-4:] == [
        "refilled 2",
        "sampled ['p3_0_0', 'p3_1_0', 'p4_0_0', 'p4_1_0']",
        "responses [[3], [3, 3], [4], [4, 4]]",
        "prompts left ['p5']",
    ]


def test_cached_rollouts_take_the_place_of_generation(train):
    settings = {
        "trainer.total_training_steps": 1,
        "skip.rollout_tq.enable": True,
        "skip.rollout_tq.steps": [1],
        "skip.rollout_tq.dump_dir": "cache",
    }
    generated, _ = train(settings)
    cached, _ = train(settings | {"+test.failing": list(range(BATCH))})
    assert {row["index"] for row in cached} == set(whole_groups(generated)) == set(range(BATCH))


@pytest.mark.parametrize("mode", ["1", "L", "P", "RGB", "RGBA", "I;16", "F"])
def test_pictures_come_back_with_the_same_pixels(mode):
    """Here because only this environment has Pillow. verl's data sets open theirs lazily."""
    made = Image.radial_gradient("L").resize((50, 33))
    made = ImageOps.colorize(made, "red", "blue").quantize(7) if mode == "P" else made.convert(mode)
    exif = Image.Exif()
    exif[0x0112] = 6  # It is to be turned.
    file = io.BytesIO()
    options = {"format": "tiff"} if mode == "F" else {"format": "png", "exif": exif}
    made.save(file, **options, **({"transparency": 2} if mode == "P" else {}))
    try:
        tq.init({})
        tq.kv_put("a", "train", {"image": Image.open(file)})
        (stored,) = tq.kv_batch_get("a", "train")["image"]
    finally:
        tq.close()
    expected = Image.open(file)
    assert (stored.mode, stored.tobytes()) == (mode, expected.tobytes())
    seen, wanted = (ImageOps.exif_transpose(one).convert("RGBA") for one in (stored, expected))
    assert (seen.size, seen.tobytes()) == (wanted.size, wanted.tobytes())
