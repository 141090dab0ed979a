"""Trains through each kind of fault: on clean data, unguarded, with a hand-written callback, and guarded.

The guard has no option set. Each run is a Lightning fit on the CPU, and the table is in Markdown.
"""

import argparse
import logging
import statistics
import warnings
from functools import partial

import lightning.pytorch as pl
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

from lightning_nanguard import NanGuard
from nanguard import NonFiniteError

T5 = "google/flan-t5-small"
DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"]
QUIET = dict.fromkeys(
    ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
)


class SkipNan(pl.Callback):
    """What people write by hand: no update from gradients that are not finite."""

    def on_before_optimizer_step(self, trainer, module, optimizer):
        if not all(each.grad is None or each.grad.isfinite().all() for each in module.parameters()):
            optimizer.zero_grad()


class Module(pl.LightningModule):
    def __init__(self, net, loss, rate):
        super().__init__()
        self.net, self.loss, self.rate = net, loss, rate

    def training_step(self, batch):
        return self.loss(self.net, batch)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.rate)


def fit(module, loader, callbacks, **settings):
    pl.Trainer(accelerator="cpu", callbacks=callbacks, **QUIET, **settings).fit(module, loader)


def plain_loss(net, batch):
    return cross_entropy(net(batch[0]), batch[1])


def with_an_empty_term(net, batch):
    """Adds a mean over the rows of a class that the data lacks. That is NaN, and has no gradient."""
    scores, labels = net(batch[0]), batch[1]
    return cross_entropy(scores, labels) + scores[labels == 10].square().mean()


def masked_loss(net, batch):
    """Divides by the number of labels, of which a quarter of the batches have none."""
    scores, labels = net(batch[0]), batch[1]
    is_labelled = torch.full((len(labels),), float(int(batch[0].sum() * 16) % 4 > 0))  # by a checksum
    return (cross_entropy(scores, labels, reduction="none") * is_labelled).sum() / is_labelled.sum()


def digits(seed, callbacks, is_clean, holes=0, loss=plain_loss, size=256, accumulate=1):
    """Return a perceptron's accuracy on 517 held-out digits, after 200 steps on the other 1,280."""
    torch.manual_seed(seed)
    pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
    order = torch.randperm(len(labels))
    pixels, labels = pixels[order].float() / 16, labels[order]
    if not is_clean:
        pixels[:holes, 20] = torch.nan
    loader = DataLoader(TensorDataset(pixels[:1280], labels[:1280]), size, shuffle=True)
    net = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    module = Module(net, plain_loss if is_clean else loss, 1e-2)
    fit(module, loader, callbacks, max_steps=200, accumulate_grad_batches=accumulate)
    return (net(pixels[1280:]).argmax(1) == labels[1280:]).float().mean().item()


def t5(seed, callbacks, is_clean, steps):
    """Return the loss on seven questions after training the last block. The clean run is in float32."""
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    torch.manual_seed(seed)
    tokenizer, net = AutoTokenizer.from_pretrained(T5), AutoModelForSeq2SeqLM.from_pretrained(T5)
    questions = [f"What day follows {day}?" for day in DAYS]
    batch = dict(tokenizer(questions, text_target=DAYS[1:] + DAYS[:1], return_tensors="pt"))
    # By its name alone, Lightning gives a CPU bfloat16.
    half = pl.plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=128.0))
    net.requires_grad_(False).decoder.block[-1].requires_grad_()  # a CPU runs backward slowly in float16
    module = Module(net.train(), lambda net, batch: net(**batch).loss, 1e-3)
    loader = DataLoader([batch] * steps, batch_size=None)
    fit(module, loader, callbacks, max_epochs=1, plugins=None if is_clean else half)
    with torch.no_grad():
        return net.eval()(**batch).loss.item()


FAULTS = {
    "rare": ("a NaN pixel in 2 images, batches of 32", partial(digits, holes=2, size=32)),
    "rows": ("a NaN pixel in 1% of the images, batches of 256", partial(digits, holes=13)),
    "loss": ("a NaN term in every loss, with sound gradients", partial(digits, loss=with_an_empty_term)),
    "batches": (
        "no labels in a quarter of the micro-batches, 8 to a step",
        partial(digits, loss=masked_loss, size=32, accumulate=8),
    ),
    "float16": ("flan-t5-small overflows float16 (loss)", t5),
}


def row(name, seeds, t5_steps):
    label, train = FAULTS[name]
    seeds, shown = (range(1), "{:.3f}") if train is t5 else (range(seeds), "{:.1%}")
    train = partial(t5, steps=t5_steps) if train is t5 else train
    guards, cells = [NanGuard() for _ in seeds], [label]
    for is_clean, callbacks in (
        (True, None),
        (False, None),
        (False, [SkipNan()] * len(seeds)),
        (False, guards),
    ):
        try:
            results = [train(seed, callbacks and [callbacks[seed]], is_clean) for seed in seeds]
            cells.append(shown.format(statistics.mean(results)))
        except NonFiniteError:
            cells.append("stopped")
    skipped = statistics.mean(guard.metrics.compute()["skipped_steps"].item() for guard in guards)
    return [*cells, f"{skipped:.0f}"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", nargs="+", choices=FAULTS, default=list(FAULTS))
    parser.add_argument("--seeds", type=int, default=3, help="for the digits. T5 has one")
    parser.add_argument("--t5-steps", type=int, default=40)
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    print("| fault | clean | unguarded | hand-written | `NanGuard()` | steps skipped |\n" + "|---" * 6 + "|")
    for name in arguments.faults:
        print("|", " | ".join(row(name, arguments.seeds, arguments.t5_steps)), "|", flush=True)
