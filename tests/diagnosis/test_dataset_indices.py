"""``Cause.indices``: right where they can be known, and else empty."""

import copy
import gc
import json
import multiprocessing
import pickle
import weakref
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from accelerate import Accelerator, skip_first_batches
from torch.utils.data import (
    BatchSampler,
    ConcatDataset,
    DataLoader,
    IterableDataset,
    RandomSampler,
    Subset,
    TensorDataset,
    default_collate,
)
from transformers import Trainer

import nanguard
from accelerate_nanguard import NanGuardPlugin
from lightning_nanguard import NanGuard
from nanguard._cli import main
from nanguard._diagnosis.loaded_batches import Loaders

from harness.in_accelerate import reset
from harness.in_trainer import arguments
from harness.records import BAD, Lit, Net, Records, indices_of, lightning_trainer, pad, pad_longest_first

FAULTS = pytest.mark.parametrize("fault", ["input", "forward"])


def train(loader, through=iter, epochs=1, guarded=True, accumulate=1, **options):
    torch.manual_seed(0)
    net, seen = Net(), []
    optimizer = torch.optim.SGD(net.parameters(), 0.01)
    guard = nanguard.protect(net, optimizer, **options) if guarded else None

    def loss_of(batch):
        return net(**(batch if isinstance(batch, dict) else vars(batch)))["loss"]

    if guard:
        loss_of, loader = guard.watch(loss_of), guard.watch(loader)
    for _ in range(epochs):
        for number, batch in enumerate(through(loader), 1):
            loss_of(batch).backward()
            seen.append(batch)
            if number % accumulate == 0:
                optimizer.step()
                optimizer.zero_grad()
    return SimpleNamespace(guard=guard, seen=seen, indices=guard and indices_of(guard))


def shuffled(dataset, **settings):
    return DataLoader(dataset, **{"batch_size": 8, "shuffle": True, **settings})


def each_batch(change):
    return lambda loader: map(change, loader)


def drop_first(samples):
    return default_collate(
        [each for at, each in enumerate(samples) if at or each["x"].sum() != each["x"].sum()]
    )


def flip_in_place(batch):
    for tensor in batch.values():
        tensor.copy_(tensor.flip(0))
    return batch


def three_ahead(loader):
    waiting = []
    for batch in loader:
        waiting.append(batch)
        if len(waiting) > 3:
            yield waiting.pop(0)
    yield from waiting


def in_halves(loader):
    for batch in loader:
        for half in (slice(4), slice(4, None)):
            yield {key: value[half] for key, value in batch.items()}


LOADERS = {
    "shuffled": {},
    "workers": {"num_workers": 2},
    "lasting workers, out of order": {"num_workers": 2, "persistent_workers": True, "in_order": False},
    "reversed": {"collate_fn": lambda samples: default_collate(samples[::-1])},
    "an object": {"collate_fn": lambda samples: SimpleNamespace(**default_collate(samples))},
    "one sample a batch": {"batch_size": 1},
}
LOOPS = {
    "reshuffles": each_batch(lambda batch: {key: value.roll(3, 0) for key, value in batch.items()}),
    "reshuffles in place": each_batch(flip_in_place),
    "casts and reshapes": each_batch(lambda batch: batch | {"x": batch["x"].double().view(-1, 2, 3)}),
    "prefetches": three_ahead,
    "splits": in_halves,
}


@FAULTS
@pytest.mark.parametrize("kind", LOADERS)
def test_each_epoch_names_the_sample(kind, fault):
    run = train(shuffled(Records(fault), **LOADERS[kind]), epochs=2)
    assert run.indices == [(BAD,)] * 2
    assert f"  dataset index {BAD} in the Records of 64\n" in str(run.guard.incidents[0])


@FAULTS
@pytest.mark.parametrize("loop", LOOPS)
def test_rows_are_followed_through_the_loop(loop, fault):
    assert train(shuffled(Records(fault)), LOOPS[loop]).indices == [(BAD,)]


@FAULTS
@pytest.mark.parametrize("workers", [0, 1])
def test_a_collate_function_that_pads_and_sorts_changes_no_index_and_no_draw(workers, fault):
    def run(guarded):
        records = Records(fault, ragged=True)
        loader = shuffled(records, collate_fn=pad_longest_first, num_workers=workers)
        result = train(loader, epochs=2, guarded=guarded, accumulate=2)
        return result.indices, [each["x"].nan_to_num().tolist() for each in result.seen], records.reads

    (indices, *guarded), state = run(True), torch.get_rng_state()
    assert indices == [(BAD,)] * 2
    assert guarded == list(run(False)[1:])
    assert torch.equal(state, torch.get_rng_state())


def test_a_collate_function_that_drops_rows():
    assert train(shuffled(Records(), collate_fn=drop_first), epochs=3).indices == [(BAD,)] * 3


def test_several_samples_of_one_batch_and_one_drawn_twice():
    assert train(DataLoader(Records(bad=(9, 12, 13)), 8)).indices == [(9, 12, 13)]
    assert train(DataLoader(Records(), 4, sampler=[0, BAD, 2, BAD])).indices == [(BAD,)]


def test_large_rows_are_known_by_some_of_their_values():
    x = torch.rand(16, 3, 64, 64) + 0.1
    x[11, 2, 5, 6] = torch.nan
    loader = shuffled(TensorDataset(x, torch.zeros(16)))
    assert train(loader, each_batch(lambda b: {"x": b[0].flip(0), "labels": b[1]})).indices == [(11,)]


def test_an_index_is_that_of_the_dataset_behind_any_subsets():
    inner = Subset(Records(), torch.arange(63, 15, -1))
    assert train(shuffled(Subset(inner, range(8, 40)))).indices == [(BAD,)]
    assert train(shuffled(ConcatDataset([Records(size=8, bad=()), Records(seed=1)]))).indices == [(8 + BAD,)]


def test_a_dataset_that_makes_its_own_batches():
    records = Records()
    batches = [default_collate([records[at] for at in range(start, start + 8)]) for start in range(0, 64, 8)]
    assert train(shuffled(batches, batch_size=None)).indices == [(BAD // 8,)]
    table = TensorDataset(records.x, records.y)
    loader = DataLoader(table, batch_size=None, sampler=BatchSampler(RandomSampler(table), 8, False))
    assert train(loader, each_batch(lambda b: {"x": b[0], "labels": b[1]})).indices == [(BAD,)]


class Stream(IterableDataset):
    def __iter__(self):
        return (Records()[at] for at in range(32, 48))


class ReadsInOrder(Records):
    def __getitems__(self, indices):
        return [self[at] for at in sorted(indices)]


def mix(batch):
    return batch | {"x": 0.9 * batch["x"] + 0.1 * batch["x"].roll(1, 0)}


def pack(samples):
    return {"x": pad(samples)["x"].view(4, 12), "labels": pad(samples)["labels"][:4]}


UNKNOWABLE = {
    "a stream": lambda: train(DataLoader(Stream(), 8)),
    "a dataset that sorts what it is asked for": lambda: train(shuffled(Subset(ReadsInOrder(), range(64)))),
    "packed rows": lambda: train(shuffled(Records(), collate_fn=pack)),
    "mixup in the collate function": lambda: train(shuffled(Records(), collate_fn=lambda s: mix(pad(s)))),
    "inputs and labels of different samples": lambda: train(
        shuffled(Records("forward")), each_batch(lambda b: b | {"labels": torch.rand(8)})
    ),
    "batches fetched long before": lambda: train(DataLoader(Records(), 2), list),
}


@pytest.mark.parametrize("kind", UNKNOWABLE)
def test_what_cannot_be_known_is_empty(kind):
    (incident,) = UNKNOWABLE[kind]().guard.incidents
    assert incident.cause.samples
    assert incident.cause.indices == ()
    assert "  dataset" not in str(incident)


@pytest.mark.parametrize("change", [mix, lambda batch: batch | {"x": batch["x"] / batch["x"].sum()}])
def test_a_nan_that_the_loop_has_spread_is_traced_back_to_its_record(change):
    assert train(shuffled(Records()), each_batch(change)).indices == [(BAD,)]


def test_labels_show_that_preprocessed_rows_are_in_the_loaders_order():
    records = Records("forward")
    records.y = torch.rand(64)
    assert train(shuffled(records), each_batch(lambda b: b | {"x": b["x"] / 255})).indices == [(BAD,)]
    flipped = each_batch(lambda b: {"x": b["x"].flip(0) / 255, "labels": b["labels"].flip(0)})
    assert train(shuffled(records), flipped).indices == [()]


def test_a_loader_that_only_its_iterator_remembers():
    net = Net()
    optimizer = torch.optim.SGD(net.parameters(), 0.01)
    guard = nanguard.protect(net, optimizer)
    for batch in guard.watch(shuffled(Records())):
        net(**batch)["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert indices_of(guard) == [(BAD,)]


def test_a_row_from_two_loaders_is_blamed_only_on_the_input_that_shows_it():
    for fault, expected in (("input", (BAD,)), ("forward", ())):
        net = Net()
        optimizer = torch.optim.SGD(net.parameters(), 0.01)
        guard = nanguard.protect(net, optimizer)
        loss_of = guard.watch(lambda a, b, net=net: net(a["x"] * b["x"], a["labels"])["loss"])
        loaders = [guard.watch(shuffled(each)) for each in (Records(bad=(), seed=1), Records(fault))]
        for batches in zip(*loaders, strict=True):
            optimizer.zero_grad()
            loss_of(*batches).backward()
            optimizer.step()
        assert indices_of(guard) == [expected]
        assert not expected or "in the Records of 64 #2" in str(guard.incidents[0])


def test_a_followed_loader_is_copied_freed_and_left_as_any_other():
    loader = shuffled(Records(bad=()), num_workers=1, persistent_workers=True)
    before, others = set(vars(loader)), set(multiprocessing.active_children())
    guard = train(loader).guard
    for twin in (copy.copy(loader), copy.deepcopy(guard.watch(shuffled(Records())))):
        assert set(vars(twin)) == before
    del twin
    assert b"nanguard" not in pickle.dumps(guard.watch(shuffled(Records())))
    gc.disable()
    try:
        alive = weakref.ref(loader)
        del loader
        assert alive() is None
        assert set(multiprocessing.active_children()) <= others
    finally:
        gc.enable()
    loader = guard.watch(shuffled(Records()))
    guard.remove()
    assert set(vars(loader)) == before


def test_the_report_leads_to_a_dataset_that_trains_cleanly(capsys):
    records = Records(size=400, bad=range(3, 400, 7))  # more than the budget for replays covers
    train(shuffled(records, batch_size=2), log_dir="logs")
    assert main(["report", "logs", "--indices"]) == 0
    bad = set(map(int, capsys.readouterr().out.split()))
    assert bad == set(range(3, 400, 7))
    assert train(shuffled(Subset(records, [at for at in range(400) if at not in bad]))).indices == []


@FAULTS
def test_lightning_with_workers_accumulation_and_a_resume(fault):
    def fit(epochs, **resume):
        guard = NanGuard()
        trainer = lightning_trainer(guard, max_epochs=epochs, accumulate_grad_batches=2)
        # The bad sample is in a batch that is asked for before training starts.
        loader = DataLoader(Records(fault), 4, sampler=range(BAD - 6, 64), num_workers=1)
        trainer.fit(Lit(), loader, **resume)
        trainer.save_checkpoint("last.ckpt")
        assert "_get_iterator" not in vars(loader)
        return indices_of(guard)

    assert fit(1) == [(BAD,)]
    assert fit(3, ckpt_path="last.ckpt") == [(BAD,)] * 2


@FAULTS
def test_accelerate_with_accumulation_and_skipped_batches(fault):
    reset()
    accelerator, net = Accelerator(cpu=True, gradient_accumulation_steps=2), Net()
    loader = DataLoader(Records(fault), 4, sampler=range(63, -1, -1))
    net, optimizer, loader = accelerator.prepare(net, torch.optim.SGD(net.parameters(), 0.01), loader)
    guard = NanGuardPlugin().attach(accelerator)
    loss_of = guard.watch(lambda batch: net(**batch)["loss"])
    for batches in (skip_first_batches(loader, 2), loader):
        for batch in batches:
            with accelerator.accumulate(net):
                accelerator.backward(loss_of(batch))
                optimizer.step()
                optimizer.zero_grad()
    assert indices_of(guard) == [(BAD,)] * 2
    guard.remove()
    assert "_add_dataloader" not in vars(accelerator.gradient_state)


@pytest.mark.heavy
@FAULTS
def test_the_trainer_with_a_collator_accumulation_and_a_resume(fault):
    def run(**resume):
        settings = arguments(
            per_device_train_batch_size=2,
            gradient_accumulation_steps=16,
            num_train_epochs=2,
            save_strategy="steps",
            save_steps=1,
        )
        trainer = Trainer(Net(), settings, pad_longest_first, Records(fault, ragged=True))
        guard = NanGuardPlugin().attach(trainer)
        trainer.train(**resume)
        return guard

    guard = run()
    assert indices_of(guard) == [(BAD,)] * 2
    later = [incident.cause.indices for incident in guard.incidents if incident.step >= 1]
    assert indices_of(run(resume_from_checkpoint="out/checkpoint-1")) == later
    record = json.loads(Path("out/nanguard/incidents.jsonl").read_text().splitlines()[0])
    assert (record["cause"]["indices"], record["cause"]["dataset"]) == ([BAD], "Records of 64")


class Tokens(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = torch.nn.Embedding(50, 50)

    def forward(self, input_ids, labels):
        return {"loss": torch.nn.functional.cross_entropy(self.embedding(input_ids)[0], labels[0])}


def test_the_trainer_names_a_record_with_no_label():
    records = [{"input_ids": [at, 1, 2], "labels": [-100] * 3 if at == 7 else [3, at, 4]} for at in range(12)]
    trainer = Trainer(Tokens(), arguments(per_device_train_batch_size=1), train_dataset=records)
    guard = NanGuardPlugin().attach(trainer)
    trainer.train()
    assert indices_of(guard) == [(7,)]


class Doubler:
    def __init__(self):
        self.keys = []

    def replace_keys(self, loader, loader_pass, keys):
        return keys

    def replace_batch(self, loader, loader_pass, keys, batch, samples):
        self.keys.append(keys)
        return 2 * batch


class Counting(IterableDataset):
    def __iter__(self):
        return iter(range(4))


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(("dataset", "keys"), [(range(4), [[0, 1], [2, 3]]), (Counting(), [None, None])])
def test_a_replacer_comes_before_the_loop_and_the_records(dataset, keys, workers):
    loaders, loader = Loaders(), DataLoader(dataset, 2, num_workers=workers)
    loaders.replacers.add(doubler := Doubler())
    loaders.follow(loader)
    assert [each.tolist() for each in loader] == [[0, 2], [4, 6]]
    assert doubler.keys == keys
    (recent,) = loaders.recent.values()
    assert recent.batches[-1].fingerprints[0].values.tolist() == [4, 6]
    loaders.stop()
    assert [each.tolist() for each in loader] == [[0, 1], [2, 3]]


def without_names(batch):
    return {"x": batch["x"], "labels": batch["labels"]}


class Named(Records):
    def __getitem__(self, index):
        return super().__getitem__(index) | {"speaker_id": index, "meta": {"uid": f"u{index}"}}


class NamedStream(IterableDataset):
    def __iter__(self):
        return (Named()[at] for at in range(32, 48))


class Listed(Records):
    def __init__(self):
        super().__init__()
        self.rows = [{"text": f"no. {at}", "id": f"u{at}"} for at in range(64)]


NAMED = {
    "in the batch": lambda: shuffled(Named()),
    "in the samples": lambda: shuffled(Named(), collate_fn=pad),
    "in a worker's samples": lambda: shuffled(Named(), collate_fn=pad, num_workers=1),
    "in the dataset": lambda: shuffled(Subset(Listed(), range(30, 60))),
    "in a stream's batch": lambda: DataLoader(NamedStream(), 8, num_workers=1),
    "in a stream's samples": lambda: DataLoader(NamedStream(), 8, collate_fn=pad),
}


@pytest.mark.parametrize("where", NAMED)
def test_a_record_goes_by_its_own_name(where):
    (incident,) = train(NAMED[where](), each_batch(without_names)).guard.incidents
    assert (incident.cause.ids, incident.cause.indices) == ((f"u{BAD}",), () if "stream" in where else (BAD,))
    assert f"u{BAD}" in str(incident)


@FAULTS
def test_a_collate_function_that_crops_anywhere(fault):
    def crop(samples):
        starts = torch.randint(1, 4, (len(samples),))
        return pad([each | {"x": each["x"][at : at + 4]} for each, at in zip(samples, starts, strict=True)])

    records = Records(fault)
    records.x = torch.cat([torch.rand(64, 2) + 0.1, records.x], 1)
    assert train(shuffled(records, collate_fn=crop)).indices == [(BAD,)]


def test_a_collate_function_that_normalises():
    loader = shuffled(Records(), collate_fn=lambda samples: pad([s | {"x": s["x"] / 3} for s in samples]))
    assert train(loader).indices == [(BAD,)]


def test_folds(capsys):
    parts = torch.utils.data.random_split(Records(), [32, 32])
    assert train(shuffled(ConcatDataset(parts))).indices == [(BAD,)]
    for seed, bad in ((1, 3), (1, 3), (2, 4)):
        train(shuffled(Records(size=16, bad=[bad], seed=seed)), log_dir="logs")
        assert main(["report", "logs", "--indices"]) == (0 if seed == 1 else 2)
    assert capsys.readouterr().out == "3\n3\n"


def test_a_delivered_nan_is_named_though_no_module_was_called():
    net = Net()
    optimizer = torch.optim.SGD(net.parameters(), 0.01)
    guard = nanguard.protect(net, optimizer)
    for batch in guard.watch(DataLoader(Records(bad=(BAD, BAD + 8)), 8)):
        optimizer.zero_grad()
        (net.weight * batch["x"]).mean().backward()
        optimizer.step()
    assert indices_of(guard) == [(BAD,), (BAD + 8,)]


@pytest.mark.heavy
def test_a_column_that_the_trainer_removes_still_names_the_record():
    from datasets import Dataset

    rows = [
        {"id": f"u{at}", "input_ids": [at, 1], "labels": [-100 if at == 7 else 3] * 2} for at in range(12)
    ]
    trainer = Trainer(
        Tokens(), arguments(per_device_train_batch_size=1), train_dataset=Dataset.from_list(rows)
    )
    guard = NanGuardPlugin().attach(trainer)
    trainer.train()
    assert [(each.cause.indices, each.cause.ids) for each in guard.incidents] == [((7,), ("u7",))]


@pytest.mark.heavy
def test_an_index_is_that_of_the_dataset_before_trl_filtered_it():
    import trl
    from datasets import Dataset
    from transformers import LlamaConfig, LlamaForCausalLM

    from harness.fine_tuning import SIZES, fragile, settings, text, tokenizer

    prompts = [f"{text(at)} " * (30 if at < 3 else 1) for at in range(11)]  # the first three are too long
    rows = [
        {"id": f"u{at}", "prompt": prompts[at], "completion": text(100 + at, at == 9)} for at in range(11)
    ]
    trainer = trl.SFTTrainer(
        fragile(LlamaForCausalLM, LlamaConfig(**SIZES)),
        args=settings(trl.SFTConfig, max_length=30),
        train_dataset=Dataset.from_list(rows),
        processing_class=tokenizer(),
        callbacks=[guard := NanGuardPlugin()],
    )
    trainer.train()
    assert len(trainer.train_dataset) == 8
    (incident,) = guard.incidents
    assert "index 9 in the Dataset of 11: u9" in str(incident)
