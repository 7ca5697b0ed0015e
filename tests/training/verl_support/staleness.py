"""Drives verl's async replay buffer by hand, because in a job staleness depends on timing."""

# ruff: noqa: E402

import without_ray

without_ray.install()

import torch
import transfer_queue as tq
from omegaconf import OmegaConf
from verl.trainer.ppo.v1.replay_buffer import ReplayBufferAsync

if __name__ == "__main__":
    tq.init({})
    try:
        for step in [5, 1, 4, 2, 3]:
            for session in range(2):
                fields = {"responses": torch.full([session + 1], step)}
                tq.kv_put(f"p{step}_{session}_0", "train", fields, {"status": "success"})
            tag = {"is_prompt": True, "status": "finished", "global_steps": step}
            tq.kv_put(f"p{step}", "train", tag=tag)
        buffer = ReplayBufferAsync(
            trainer_mode="colocate_async",
            trainer_config=OmegaConf.create(),
            max_off_policy_threshold=3,
            max_off_policy_strategy="drop",
            sampler_kwargs=OmegaConf.create(),
            refill_fn=lambda count: print("refilled", count),
        )
        batch, _ = buffer.sample(global_steps=5, partition_id="train", batch_size=2)
        keys = sorted(batch.keys)
        print("sampled", keys)
        print("responses", [row.tolist() for row in tq.kv_batch_get(keys, "train")["responses"]])
        print("prompts left", [key for key in tq.kv_list()["train"] if "_" not in key])
    finally:
        tq.close()
