"""scikit-learn's digits, with a dead pixel in some of the training images."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, Dataset

EPOCHS, BATCH, TEST_IMAGES = 10, 32, 360


def _split():
    digits = load_digits()
    order = torch.randperm(len(digits.target), generator=torch.Generator().manual_seed(0))
    images, labels = torch.tensor(digits.data / 16).float()[order], torch.tensor(digits.target)[order]
    return (images[TEST_IMAGES:], labels[TEST_IMAGES:]), (images[:TEST_IMAGES], labels[:TEST_IMAGES])


class Digits(Dataset):
    """The 1,437 training images. In ``corrupt`` of them, one pixel is NaN."""

    def __init__(self, corrupt):
        (self.images, self.labels), _ = _split()
        order = torch.randperm(len(self.labels), generator=torch.Generator().manual_seed(2))
        self.images[order[:corrupt], 20] = torch.nan

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return {"image": self.images[index], "label": self.labels[index]}


def training_loader(corrupt=2):
    return DataLoader(Digits(corrupt), BATCH, shuffle=True, generator=torch.Generator().manual_seed(1))


def classifier():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 128), nn.BatchNorm1d(128), nn.ReLU(), nn.Linear(128, 10))


@torch.no_grad()
def evaluate(model):
    """Return the loss and the accuracy on the held-out images."""
    _, (images, labels) = _split()
    logits = model.cpu().eval()(images)
    return nn.functional.cross_entropy(logits, labels), (logits.argmax(1) == labels).float().mean()


def report(model):
    _, accuracy = evaluate(model)
    alive = all(parameter.isfinite().all() for parameter in model.parameters())
    print(f"test accuracy {accuracy:.1%}, weights {'finite' if alive else 'NaN'}", flush=True)
