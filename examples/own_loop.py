"""Train a tiny SambaY in a loop of your own: python own_loop.py book.txt OUT"""

import argparse
from pathlib import Path

import torch

import longreach
from longreach.spec import default_learning_rate

ROWS, LENGTH = 4, 128


def fit(model: longreach.Model, text: str, steps: int) -> list[float]:
    """Each step's loss, on rows from random places in `text`. The rate falls linearly to zero."""
    rows = torch.tensor(model.tokenizer.encode(text)).unfold(0, LENGTH, 1)
    rate = default_learning_rate(model.spec, tokens_per_batch=ROWS * LENGTH)
    optimizer = torch.optim.AdamW(model.parameter_groups(rate, weight_decay=0.1), betas=(0.9, 0.95))
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / steps)
    losses = []
    for _ in range(steps):
        loss = model.loss(rows[torch.randint(len(rows), (ROWS,))])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--objective", choices=["ar", "diffusion"], default="ar")
    parser.add_argument("--steps", type=int, default=200)
    options = parser.parse_args()

    torch.manual_seed(0)
    model = longreach.Model(longreach.preset("sambay", size="tiny", objective=options.objective))
    losses = fit(model, options.text.read_text("utf-8"), options.steps)
    print(f"The loss went from {losses[0]:.3f} to {losses[-1]:.3f} nats a token.")
    model.save(options.out)
