"""Runs verl's training job, with its configuration's overrides as the arguments.

verl's own code does all that touches `transfer_queue`: the task runner, the trainer, the replay
buffers, the agent loop's workers and manager, and the dispatch to model workers with `tqbridge`.
What needs Ray or a GPU is replaced: the models, generation, and the trainer's `_setup` of them.
The model workers write each row that they train on to "trained-RANK.jsonl".
"""

# ruff: noqa: E402

import asyncio
import json
import os
import sys
from pathlib import Path
from unittest.mock import Mock

import without_ray

without_ray.install()

import hydra
import task
import torch
import verl.trainer.main_ppo
from verl.experimental.agent_loop import AgentLoopOutput
from verl.protocol import DataProto
from verl.single_controller.base import Worker, WorkerGroup
from verl.single_controller.base.decorator import (
    make_nd_compute_dataproto_dispatch_fn,
    register,
)
from verl.single_controller.ray.base import func_generator
from verl.trainer.ppo.v1 import AgentLoopManagerTQ, AgentLoopWorkerTQ, PPOTrainer
from verl.trainer.ppo.v1.trainer_separate_async import HybridEngineMode, PPOTrainerSeparateAsync
from verl.utils import tensordict_utils

ON_EACH_RANK = make_nd_compute_dataproto_dispatch_fn(mesh_name="actor")
# The data-parallel rank of each model worker. The last is the second's tensor-parallel partner.
DATA_RANKS = [0, 1, 1]
# The non-tensor fields that `update_actor` looks at.
ROW_VALUES = {"uid", "index", "session_id", "raw_prompt", "multi_modal_inputs", "extra_info"}


class Agents(AgentLoopWorkerTQ):
    def __init__(self, config):
        self.config = config
        self.background_tasks = set()
        self.reward_loop_worker_handles = None
        self.distillation_enabled = False

    async def _run_agent_loop(self, sampling_params, trajectory, *, agent_name, trace, **row):
        index, session, test = row["index"], row["session_id"], self.config.test
        assert row["raw_prompt"] == task.chat_of(index)
        if not trajectory["validate"]:
            if index in test.failing:
                raise RuntimeError("this rollout fails on purpose")
            if index in test.hanging and session == 1:  # So the other's trajectory is there.
                await asyncio.Event().wait()
        response, step = task.response_of(index, session), row["global_steps"]
        reward = task.reward_of(index, session)
        likeliest = torch.tensor([[token, token + 1] for token in task.prompt_of(index) + response])
        output = AgentLoopOutput(
            prompt_ids=task.prompt_of(index),
            response_ids=response,
            response_mask=[1] * len(response),
            response_logprobs=[-1.0] * len(response),
            routed_experts=[[[index, 1]] * 3] * len(response),
            reward_score=None if test.colocated_reward else reward,
            num_turns=2,
            metrics={},
            extra_fields={
                "reward_extra_info": {"acc": reward},
                "min_global_steps": step,
                "max_global_steps": step,
                "teacher_ids": likeliest.int(),  # As for distillation.
                "teacher_logprobs": likeliest / -8,
            },
        )
        outputs = [output.model_copy(deep=True) for _ in range(task.outputs_of(index, session))]
        await self._agent_loop_postprocess(outputs, trajectory["validate"], **row)

    def _compute_multi_modal_inputs(self, output, input_ids):
        index = output.prompt_ids[0]
        return {"pixel_values": task.pixels_of(index)} if task.has_picture(index) else {}

    def _compute_position_ids(self, input_ids, attention_mask, multi_modal_inputs):
        return torch.arange(input_ids.size(1)).expand(1, 4, -1)  # As for Qwen2-VL.


class AgentManager(AgentLoopManagerTQ):
    """verl loads it as `agent_loop_manager_class`."""

    @classmethod
    def create(cls, **_):
        manager = cls.__new__(cls)
        manager.agent_loop_workers = agents
        return manager


class Model(Worker):
    """Actor, reference and critic. Its outputs follow from the tokens."""

    def __init__(self, rank):
        self._rank = rank

    def query_collect_info(self, mesh_name):
        return DATA_RANKS.index(DATA_RANKS[self._rank]) == self._rank

    @register(dispatch_mode=ON_EACH_RANK)
    def compute_log_prob(self, data):
        assert data["calculate_entropy"]
        return self._output(log_probs=data["input_ids"] / -128, entropy=data["input_ids"] / 2)

    @register(dispatch_mode=ON_EACH_RANK)
    def compute_ref_log_prob(self, data):
        """It overwrites the actor's `log_probs` with another dtype."""
        return self._output(log_probs=(data["input_ids"] / -64).bfloat16())

    @register(dispatch_mode=ON_EACH_RANK, blocking=False)
    def infer_batch(self, data):
        return self._output(values=data["input_ids"] / 4)

    @register(dispatch_mode=ON_EACH_RANK, blocking=False)
    def train_mini_batch(self, data):
        assert data["returns"].offsets().equal(data["responses"].offsets())
        return self._output()

    @register(dispatch_mode=ON_EACH_RANK)
    def update_actor(self, data):
        tensordict_utils.maybe_fix_3d_position_ids(data)  # As verl's own worker does.
        columns = {
            name: entry.unbind() if torch.is_tensor(entry) else entry.tolist()
            for name, entry in data.items()
            if torch.is_tensor(entry) or name in ROW_VALUES
        }
        with open(f"trained-{self._rank}.jsonl", "a") as log:
            for values in zip(*columns.values(), strict=True):
                row = dict(zip(columns, values, strict=True))
                if not row["uid"].startswith("pad") and self.query_collect_info("actor"):
                    check_pictures(row)
                    print(json.dumps(row, default=lambda value: value.tolist()), file=log)
        return self._output()

    def _output(self, **tensors):
        return tensordict_utils.get_tensordict(tensors, {"metrics": {"mfu": [0.5]}})


def check_pictures(row):
    """Takes what JSON cannot hold out of the row."""
    index, inputs = row["index"], row.pop("multi_modal_inputs")
    assert row.pop("raw_prompt") == task.chat_of(index)
    assert list(inputs) == ["pixel_values"] * task.has_picture(index)
    assert all(pixels.equal(task.pixels_of(index)) for pixels in inputs.values())


class Models(WorkerGroup):
    def __init__(self):
        super().__init__(resource_pool=None)
        self._workers = [without_ray.Actor(Model, rank) for rank in range(len(DATA_RANKS))]
        self._bind_worker_method(Model, func_generator)
        self._dispatch_info["actor"] = DATA_RANKS
        self.save_checkpoint = self.load_checkpoint = Mock()
        self.save_model_to_cpu = self.restore_model_from_cpu = self.clear_cpu_model = Mock()

    def execute_all(self, method, *arguments):
        return [
            getattr(worker, method).remote(*own)
            for worker, *own in zip(self._workers, *arguments, strict=True)
        ]

    def execute_rank_zero(self, method, *arguments):
        raise NotImplementedError


def score(batch):
    """A reward model beside the trainer."""
    responses, prompts = batch.batch["responses"], batch.batch["prompts"]
    indices = prompts[:, 0].tolist()
    assert list(batch.non_tensor_batch["raw_prompt"]) == [*map(task.chat_of, indices)]
    rewards = [*map(task.reward_of, indices, (responses[:, 0] - 100).tolist())]
    scores = torch.zeros(responses.shape)
    scores[:, 0] = torch.tensor(rewards)
    extras = {"acc": torch.tensor(rewards).numpy()}
    return DataProto.from_dict({"rm_scores": scores}, extras, {"reward_extra_keys": ["acc"]})


def set_up(trainer):
    """In place of `PPOTrainer._setup`, in the same order."""
    decode = Mock(side_effect=lambda ids, **_: str(ids.tolist()))
    trainer.tokenizer = Mock(pad_token_id=0, eos_token_id=1, decode=decode)
    trainer.processor = None
    trainer._init_dataloader()
    trainer._init_dump_executor()
    trainer.resource_pool_manager = Mock(get_n_gpus=lambda: len(DATA_RANKS))
    trainer.ref_in_actor = False
    trainer.actor_rollout_wg = trainer.ref_policy_wg = trainer.critic_wg = models
    handles = None if trainer.config.test.colocated_reward else []
    trainer.reward_loop_manager = Mock(reward_loop_worker_handles=handles, compute_rm_score=score)
    trainer.llm_server_manager = trainer.checkpoint_manager = Mock()
    trainer.replay_buffer.poll_interval = 0.05
    trainer._load_checkpoint()


def set_up_separate_rollouts(trainer):
    """In place of `PPOTrainerSeparateAsync._setup`."""
    set_up(trainer)
    trainer.standalone_server_manager = Mock()
    trainer.standalone_checkpoint_manager = Mock(update_weights=lambda step: {})
    trainer.add_replicas_to_balancer = trainer.remove_replicas_from_balancer = Mock()
    trainer.clear_sticky_cache = Mock()
    trainer.current_mode = HybridEngineMode.ROLLOUT


if __name__ == "__main__":
    folder = Path(verl.trainer.__file__).with_name("config")
    with hydra.initialize_config_dir(str(folder), version_base=None):
        config = hydra.compose("ppo_trainer", sys.argv[1:])
    os.environ["VERL_FILE_LOGGER_PATH"] = "metrics.jsonl"
    models = Models()
    agents = [without_ray.Actor(Agents, config) for _ in range(2)]
    PPOTrainer._setup = set_up
    PPOTrainerSeparateAsync._setup = set_up_separate_rollouts
    verl.trainer.main_ppo.TaskRunnerV1().run(config)
