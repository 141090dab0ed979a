"""scikit-learn's digits, with a dead pixel in a few of the training batches."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader

STEPS, BATCH = 600, 64
CORRUPT = (120, 233, 234, 410, 555)


def _split():
    digits = load_digits()
    order = torch.randperm(len(digits.target), generator=torch.Generator().manual_seed(0))
    images, labels = torch.tensor(digits.data / 16).float()[order], torch.tensor(digits.target)[order]
    return (images[360:], labels[360:]), (images[:360], labels[:360])


def training_batches():
    (images, labels), _ = _split()
    generator, batches = torch.Generator().manual_seed(1), []
    for step in range(STEPS):
        rows = torch.randint(len(labels), (BATCH,), generator=generator)
        batches.append({"image": images[rows], "label": labels[rows]})
        if step in CORRUPT:
            batches[-1]["image"][step % BATCH, 20] = torch.nan
    return DataLoader(batches, batch_size=None)


def classifier():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 128), nn.BatchNorm1d(128), nn.ReLU(), nn.Linear(128, 10))


@torch.no_grad()
def report(model):
    _, (images, labels) = _split()
    accuracy = (model.cpu().eval()(images).argmax(1) == labels).float().mean()
    alive = all(parameter.isfinite().all() for parameter in model.parameters())
    print(f"test accuracy {accuracy:.1%}, weights {'finite' if alive else 'NaN'}")
