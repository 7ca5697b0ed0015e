"""Asynchronous GRPO: a small language model learns to shout, although its workers may be killed.

    pip install transformers
    python async_grpo.py HOST:PORT [--kill-every SECONDS]

    prompts -> actor -> rollouts -> reward    -+
                 ^               -> reference -+-> learner -> policy -+
                 +----------------------------------------------------+

Any worker may die at any moment. Its lease runs out, and its successor gets the same rows.
"""

import argparse
import contextlib
import itertools
import multiprocessing
import random
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers

import tdserve

OPENINGS = ["He said:", "The sign on the door read", "Breaking news:", "She wrote back,"]
GROUP_SIZE = 8
GROUPS_PER_STEP = 4
NEW_TOKENS = 8
LEASE_SECONDS = 5
LEARNING_RATE = 1e-3
CLIP = 0.2
KL_WEIGHT = 0.002


def load_model(name: str) -> tuple[Any, torch.nn.Module]:
    """Returns the model and its last block, which alone is trained so that a CPU is enough."""
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    block = next(part for part in model.modules() if isinstance(part, torch.nn.ModuleList))[-1]
    model.requires_grad_(False)
    return model, block.requires_grad_(True)


def log_probabilities(model: Any, rows: Any) -> list[torch.Tensor]:
    """Returns, for each row, those of the tokens in its completion."""
    prompts, completions = rows["prompt"].unbind(), rows["completion"].unbind()
    whole = [torch.cat(parts) for parts in zip(prompts, completions, strict=True)]
    hidden = model.base_model(torch.nn.utils.rnn.pad_sequence(whole, batch_first=True))[0]
    before = [hidden[i, len(prompts[i]) - 1 : len(whole[i]) - 1] for i in range(len(whole))]
    logits = model.get_output_embeddings()(torch.cat(before))
    flat = -torch.nn.functional.cross_entropy(logits, torch.cat(completions), reduction="none")
    return list(flat.split([len(completion) for completion in completions]))


def each_work(queue: tdserve.Queue, count: int, **query: Any) -> Iterator[tdserve.Work]:
    with contextlib.suppress(tdserve.EndOfQueueError):
        while True:
            yield queue.take(count, lease=LEASE_SECONDS, **query)


def act(client: tdserve.Client, model_name: str) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_name)
    model, block = load_model(model_name)
    rollouts = client.queue("rollouts")
    stops = [tokenizer.eos_token_id, *tokenizer("\n").input_ids]
    for work in each_work(client.queue("prompts"), 1):
        with work, torch.no_grad():
            client["policy"].at("weights").fetch(out=block.state_dict())
            number, prompt = int(work["number"]), tokenizer(work["text"][0]).input_ids
            torch.manual_seed(number)
            sampled = model.generate(
                torch.tensor([prompt] * GROUP_SIZE),
                attention_mask=torch.ones(GROUP_SIZE, len(prompt)),
                max_new_tokens=NEW_TOKENS,
                do_sample=True,
                top_k=0,
                eos_token_id=stops,
                pad_token_id=stops[0],
                return_dict_in_generate=True,
                output_logits=True,
            )
            tokens = sampled.sequences[:, len(prompt) :]
            logprobs = torch.stack(sampled.logits, 1).log_softmax(-1).gather(2, tokens[..., None])
            is_stop = torch.isin(tokens, torch.tensor(stops))
            is_kept = is_stop.cumsum(1) - is_stop.long() == 0  # Up to and with the first stop.
            group = {
                "uid": [f"{number}/{i}" for i in range(GROUP_SIZE)],
                "group": number,  # One value counts for each row.
                "prompt": [prompt] * GROUP_SIZE,
                "completion": [row[kept] for row, kept in zip(tokens, is_kept, strict=True)],
                "logprob": [row[kept, 0] for row, kept in zip(logprobs, is_kept, strict=True)],
            }
            # An actor may have died between this append and its acknowledgement of the prompt.
            with contextlib.suppress(KeyError):
                rollouts.append(group)


def reward(client: tdserve.Client, model_name: str) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_name)
    for work in each_work(
        client.queue("rollouts"), GROUP_SIZE, consumer="reward", select=["completion"]
    ):
        with work:
            texts = [tokenizer.decode(tokens) for tokens in work["completion"].unbind()]
            work.ack({"reward": [sum(map(str.isupper, text)) / len(text) for text in texts]})


def refer(client: tdserve.Client, model_name: str) -> None:
    model, _ = load_model(model_name)
    select = ["prompt", "completion"]
    for work in each_work(
        client.queue("rollouts"), GROUP_SIZE, consumer="reference", select=select
    ):
        with work, torch.no_grad():
            work.ack({"ref_logprob": log_probabilities(model, work.fetch())})


def loss_of(model: Any, group: Any) -> torch.Tensor:
    rewards = group["reward"]
    advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
    losses = []
    for i, logprob in enumerate(log_probabilities(model, group)):
        ratio = (logprob - group["logprob"][i]).exp()
        gain = torch.minimum(ratio * advantages[i], ratio.clamp(1 - CLIP, 1 + CLIP) * advantages[i])
        drift = group["ref_logprob"][i] - logprob
        losses.append((KL_WEIGHT * (drift.exp() - drift - 1) - gain).mean())
    return torch.stack(losses).mean()


def learn(client: tdserve.Client, model_name: str) -> None:
    model, block = load_model(model_name)
    optimizer = torch.optim.Adam(block.parameters(), lr=LEARNING_RATE)
    state: dict[str, Any] = {
        "weights": block.state_dict(),
        "trained": "",
        "rewards": torch.empty(0),
        "moments": {},
    }
    with contextlib.suppress(tdserve.VersionConflictError):  # Unless this is the first learner.
        client.put("policy", state, expected_version=0)
    with client["policy"].snapshot() as saved:
        version: int | None = saved.version
        saved.at("weights").fetch(out=block.state_dict())
        trained, rewards = saved["trained"].split(), saved["rewards"]
        by_number = {int(i): own for i, own in saved["moments"].to_dict().items()}
        optimizer.load_state_dict(optimizer.state_dict() | {"state": by_number})

    select = ["prompt", "completion", "logprob", "ref_logprob", "reward"]
    query = {"consumer": "train", "select": select, "group_by": "group", "group_size": GROUP_SIZE}
    for work in each_work(client.queue("rollouts"), GROUPS_PER_STEP, **query):
        with work:
            # A learner may have died between saving a step and acknowledging its rows. The policy
            # lists the rows that it was trained on, so none is trained on twice.
            groups = [g for g in work.group_by("group")[1].fetch() if g["uid"][0] not in trained]
            if not groups:
                continue
            optimizer.zero_grad()
            for group in groups:
                (loss_of(model, group) / len(groups)).backward()
            optimizer.step()
            mean = torch.cat([group["reward"] for group in groups]).mean()
            trained += [uid for group in groups for uid in group["uid"]]
            rewards = torch.cat([rewards, mean[None]])
            moments = {str(i): own for i, own in optimizer.state_dict()["state"].items()}
            state |= {"trained": " ".join(trained), "rewards": rewards, "moments": moments}
            version = client.put("policy", state, expected_version=version).written_version
            print(f"step {len(rewards)}: mean reward {mean:.3f}", flush=True)


def run_worker(
    role: Callable[[tdserve.Client, str], None], client: tdserve.Client, model: str
) -> None:
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    if role is act:
        client.wait("policy")
    role(client, model)


def supervise(client: tdserve.Client, model: str, kill_every: float | None) -> None:
    """Runs the workers to their ends, and replaces those that are killed."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["tdserve", "transformers.generation.utils", "transformers.modeling_utils"]
    )

    def start(role: Callable[[tdserve.Client, str], None]) -> Any:
        process = context.Process(target=run_worker, args=(role, client, model), daemon=True)
        process.start()
        return process

    roles = [act, act, reward, refer, learn]
    workers = [start(role) for role in roles]
    prompts, rollouts = client.queue("prompts"), client.queue("rollouts")
    chance = random.Random(0)
    while any(worker.exitcode != 0 for worker in workers):
        time.sleep(0.1)
        if prompts.counts().rows == 0:
            rollouts.finish()
        if kill_every and chance.random() < 0.1 / kill_every:
            chance.choice(workers).kill()
        for i, worker in enumerate(workers):
            if worker.exitcode is not None and worker.exitcode > 0:
                raise SystemExit(f"the worker {roles[i].__name__} has failed")
            if worker.exitcode:
                print(f"restarting {roles[i].__name__}", flush=True)
                workers[i] = start(roles[i])


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a language model by asynchronous GRPO.")
    parser.add_argument(
        "address", help="of a server without the names prompts, rollouts and policy"
    )
    parser.add_argument("--model", default="distilbert/distilgpt2", help="on the hub, or a folder")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument(
        "--kill-every", type=float, help="kill a worker about every so many seconds"
    )
    arguments = parser.parse_args()

    client = tdserve.connect(arguments.address)
    count = arguments.steps * GROUPS_PER_STEP
    # A death counts as a delivery, and here it is never the row's fault.
    prompts = client.queue("prompts", key="number", max_deliveries=100)
    prompts.append(
        {"number": [*range(count)], "text": [*itertools.islice(itertools.cycle(OPENINGS), count)]}
    )
    prompts.finish()
    # The bound keeps the actors from running far ahead of the policy.
    client.queue(
        "rollouts",
        key="uid",
        consumers=["reward", "reference", "train"],
        max_rows=2 * GROUPS_PER_STEP * GROUP_SIZE,
        max_deliveries=100,
    )
    supervise(client, arguments.model, arguments.kill_every)
    print(f"trained on {len(client['policy']['trained'].split())} of {count * GROUP_SIZE} rows")


if __name__ == "__main__":
    main()
