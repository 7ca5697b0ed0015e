"""Prompts and rollouts that follow from their numbers, so that any process can check them."""

import numpy as np
import torch
from PIL import Image

PROMPTS = 64
SESSIONS = 2


class Prompts(torch.utils.data.Dataset):
    """Its rows are like those of verl's RLHFDataset. verl loads it as `data.custom_cls`."""

    def __init__(self, data_files, **_):
        self._count = 4 if "test" in str(data_files) else PROMPTS

    def __len__(self):
        return self._count

    def __getitem__(self, index):
        return {
            "raw_prompt": chat_of(index),
            "data_source": "numbers",
            "reward_model": {"style": "rule", "ground_truth": str(index)},
            "extra_info": {"index": index, "difficulty": np.float32(index / 2), "hint": None},
            "dummy_tensor": torch.tensor([0], dtype=torch.uint8),
            "index": index,
            "tools_kwargs": {},
        }


def has_picture(index):
    return index % 2 == 1


def chat_of(index):
    text = f"What is {index}?"
    if not has_picture(index):
        return [{"role": "user", "content": text}]
    picture = Image.new("RGB", (20 + index, 30), (index, 0, 255))
    content = [{"type": "image", "image": picture}, {"type": "text", "text": text}]
    return [{"role": "user", "content": content}]


def prompt_of(index):
    return [index] * (3 + index % 4)


def response_of(index, session):
    return [100 + session, *range(1 + (index + session) % 3)]


def pixels_of(index):
    return torch.arange((index + 1) * 300.0).view(-1, 300)


def reward_of(index, session):
    """In every fourth group the rewards are equal, which DAPO filters out."""
    return 1.0 if index % 4 == 0 else float(session)


def outputs_of(index, session):
    """Some sessions give two trajectories, so that batches need padding."""
    return 2 if index % 5 == 2 and session == 0 else 1
