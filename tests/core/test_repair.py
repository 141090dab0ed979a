"""``repair=True``: bad rows and harmful records are replaced, and modules that overflow run in float32."""

import copy
import json
from functools import partial
from itertools import islice

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, random_split

import nanguard
from accelerate_nanguard import NanGuardPlugin
from lightning_nanguard import NanGuard
from nanguard._cli import main

from harness.in_accelerate import make_accelerator, reset
from harness.in_lightning import QUIET
from harness.ranks import on_ranks
from harness.records import Net, Records, pad_longest_first

NAN, INF = torch.nan, torch.inf
BAD = list(range(3, 128, 10))  # every batch of 16 in order has one or two


def table(bad=BAD, rows=128, value=NAN, column=2):
    x = torch.randn(rows, 4, generator=torch.Generator().manual_seed(0))
    y = x.sum(1, keepdim=True)
    x[bad, column] = value
    return TensorDataset(x, y)


def linear():
    torch.manual_seed(0)
    return nn.Linear(4, 1)


def mse(model, batch):
    return F.mse_loss(model(batch[0]), batch[1])


def count(guard, key):
    return int(guard.metrics[key].compute())


def repairs(guard):
    return [str(each) for each in guard.incidents if each.action == "repaired"]


class Run:
    """A plain loop that remembers the batches that it got."""

    def __init__(self, model=None, loss=mse, state=None, watch=True, scaler=None, **options):
        self.model, self.seen = model or linear(), []
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.05)
        self.scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
        self.guard = nanguard.protect(self.model, self.optimizer, self.scaler, **{"repair": True} | options)
        self.loss = (
            self.guard.watch(lambda batch: loss(self.model, batch)) if watch else partial(loss, self.model)
        )
        if state:
            self.guard.load_state_dict(json.loads(json.dumps(state)))

    def train(self, loader, epochs=1):
        for _ in range(epochs):
            for batch in self.guard.watch(loader) if isinstance(loader, DataLoader) else loader:
                self.seen.append(batch)
                self.optimizer.zero_grad()
                self.scaler.scale(self.loss(batch)).backward()
                self.scaler.step(self.optimizer)
                self.scaler.update()
        return self

    @property
    def skipped(self):
        return count(self.guard, "skipped_steps")


def report(capsys, *flags):
    capsys.readouterr()
    assert main(["report", "logs", *flags]) == 0
    return capsys.readouterr().out


# Bad rows


@pytest.mark.parametrize(("workers", "watch", "value"), [(0, True, NAN), (1, True, INF), (0, False, NAN)])
def test_only_the_bad_rows_are_replaced_and_by_whole_sound_rows(workers, watch, value, capsys):
    dataset = table(value=value)
    run = Run(watch=watch, log_dir="logs").train(DataLoader(dataset, 16, num_workers=workers), epochs=2)
    assert run.skipped == 1
    assert count(run.guard, "replaced_rows") == 2 * len(BAD) - 2
    for number, (x, y) in enumerate(run.seen[1:], 1):
        given = dataset[number % 8 * 16 : number % 8 * 16 + 16][0]
        is_sound = given.isfinite().all(1)
        assert x[is_sound].equal(given[is_sound])
        assert all((given == row).all(1).any() for row in x)
        assert y.equal(x.sum(1, keepdim=True))
    assert int((~dataset.tensors[0].isfinite()).sum()) == len(BAD)
    (message,) = repairs(run.guard)
    assert "batch[0] of the TensorDataset of 128 are now replaced" in message
    assert list(map(int, report(capsys, "--indices").split())) == BAD
    assert "all in column 2" in report(capsys)
    assert message.removeprefix("nanguard: ") in report(capsys)
    assert [each["step"] for each in json.loads(report(capsys, "--json"))["repairs"]] == [0]


def test_a_healthy_run_is_bitwise_the_same():
    def weights(**options):
        run = Run(nn.Sequential(linear(), nn.Dropout()), **options)
        return run.train(DataLoader(table([]), 16, shuffle=True), 2).model[0].weight, torch.rand(1)

    assert all(map(torch.equal, weights(), weights(repair=False)))


@pytest.mark.parametrize("watch", [True, False])
def test_a_missing_target(watch):
    dataset = table([])
    dataset.tensors[1][BAD] = NAN
    assert Run(watch=watch).train(DataLoader(dataset, 16), 2).skipped == 1


def masked_mse(model, batch):
    is_known = ~batch[1].isnan()
    return (model(batch[0])[is_known] - batch[1][is_known]).square().mean()


def test_labels_that_are_missing_on_purpose_stay_even_if_the_first_step_is_bad():
    dataset = table()
    dataset.tensors[1][::4] = NAN
    run = Run(loss=masked_mse).train(DataLoader(dataset, 16))
    assert (run.skipped, count(run.guard, "replaced_rows")) == (1, len(BAD) - 2)


@pytest.mark.parametrize(("meant", "faulty"), [(-INF, NAN), (NAN, NAN)])
def test_what_clean_steps_had_in_the_same_field_stays(meant, faulty):
    dataset = table(BAD[4:], value=faulty)
    dataset.tensors[0][::2, 0] = meant
    run = Run(nn.Linear(3, 1), lambda model, batch: mse(model, (batch[0][:, 1:], batch[1])))
    run.train(DataLoader(dataset, 16))
    assert (run.skipped, count(run.guard, "replaced_rows")) == (1, len(BAD[5:]))


def test_a_batch_with_no_sound_row_is_left_to_the_policy():
    run = Run().train(DataLoader(table([3, *range(32, 48)]), 16))
    assert [each.step for each in run.guard.incidents if each.action == "skipped"] == [0, 2]
    assert count(run.guard, "replaced_rows") == 0


def test_a_high_share_gets_one_warning(said):
    Run().train(DataLoader(table(list(range(0, 128, 4))), 16), epochs=4)
    assert sum("HIGH SHARE OF REPLACED ROWS: 25%" in each for each in said()) == 1
    Run().train(DataLoader(table(BAD[::2]), 16), epochs=4)
    assert sum("HIGH SHARE" in each for each in said()) == 1


def test_validation_is_never_altered_and_each_new_loader_costs_a_step():
    """The halves have one name, and this loop does not turn gradients off."""
    training, validation = random_split(table(), [64, 64], torch.Generator().manual_seed(0))
    state = None
    for skipped in (2, 4):
        run = Run(state=state)
        for _ in range(2):
            run.model.eval()
            batches = list(run.guard.watch(DataLoader(validation, 16)))
            assert sum(x.isnan().sum() for x, _ in batches) == len(set(validation.indices) & set(BAD))
            run.model.train()
            run.train(loader := DataLoader(training, 16))
            assert any(x.isnan().any() for x, _ in run.guard.watch(DataLoader(validation, 16)))
            with torch.no_grad():
                assert any(x.isnan().any() for x, _ in loader)
        assert run.skipped == skipped
        state = run.guard.state_dict()


def faults_seen(run, loader):
    """Score every batch, and return how many NaN they had."""
    seen = 0
    for x, _ in run.guard.watch(loader):
        seen += int(x.isnan().sum())
        run.model(x.nan_to_num())
    return seen


@pytest.mark.parametrize("settings", [{}, {"num_workers": 1, "persistent_workers": True}], ids=str)
@pytest.mark.parametrize("way", ["as in training", "eval", "no_grad"])
def test_scoring_the_training_loader_alters_nothing_and_costs_no_step(way, settings):
    run, loader = Run(), DataLoader(table(), 16, **settings)
    for _ in range(3):
        run.model.train()
        run.train(loader)
        run.model.train(way != "eval")
        with torch.set_grad_enabled(way != "no_grad"):
            assert faults_seen(run, loader) == faults_seen(run, DataLoader(loader.dataset, 16)) == len(BAD)
    assert (run.skipped, count(run.guard, "replaced_rows")) == (1, 3 * len(BAD) - 2)


def test_scoring_in_the_middle_of_an_epoch():
    def scoring_after_each_step():
        for batch in run.guard.watch(loader):
            yield batch
            assert faults_seen(run, loader) == len(BAD)

    run, loader = Run(), DataLoader(table(), 16)
    assert run.train(scoring_after_each_step()).skipped == 1


def test_a_loop_that_both_trains_and_scores_is_found_out_by_its_first_batch():
    run, loader, seen = Run(), DataLoader(table(), 16), []
    for trains in (True, False) * 3:
        seen.append(0)
        for x, y in run.guard.watch(loader):
            seen[-1] += int(x.isnan().sum())
            if trains:
                run.train([(x, y)])
    assert seen[1::2] == [len(BAD) - 2, len(BAD), len(BAD)]


def test_never_more_than_half_of_a_batch_is_replaced():
    run = Run().train(DataLoader(table([3, *range(16, 24), *range(32, 41)]), 16))
    assert (run.skipped, count(run.guard, "replaced_rows")) == (2, 8)
    run = Run().train(DataLoader(table([row for row in range(128) if row % 4]), 16))
    assert (run.skipped, repairs(run.guard)) == (8, [])


def test_names_go_with_their_rows_and_images_keep_their_layout():
    def collate(samples):
        x, y, names = torch.utils.data.default_collate(samples)
        return x.contiguous(memory_format=torch.channels_last), y, names

    x, y = table().tensors
    samples = [(x[row].view(2, 2, 1), y[row], str(row)) for row in range(128)]
    run = Run(nn.Sequential(nn.Flatten(), linear())).train(DataLoader(samples, 16, collate_fn=collate))
    assert run.skipped == 1
    for images, targets, names in run.seen[1:]:
        assert images.is_contiguous(memory_format=torch.channels_last)
        assert targets.equal(y[list(map(int, names))])


def test_remove_and_a_resume_without_the_option_replace_nothing():
    run = Run().train(loader := DataLoader(table(), 16))
    state = run.guard.state_dict()
    run.guard.remove()
    assert sum(x.isnan().sum() for x, _ in loader) == len(BAD)
    resumed = Run(state=state, repair=False).train(loader)
    assert resumed.skipped == 1 + 8
    assert resumed.guard.state_dict()["repairs"] == state["repairs"]


class Stream(IterableDataset):
    def __iter__(self):
        return iter(table())


def test_a_stream_and_micro_batches_that_are_cut_by_hand():
    def halves(loader):
        for x, y in loader:
            yield from zip(x.chunk(2), y.chunk(2), strict=True)

    run = Run()
    run.train(halves(run.guard.watch(DataLoader(Stream(), 16))))
    assert run.skipped == 2  # both halves of the first batch


def test_a_collate_function_that_sorts(capsys):
    def by_length(samples):
        batch = pad_longest_first(samples)
        return batch | {"lengths": torch.tensor([len(each["x"]) for each in samples])}

    def loss(model, batch):
        assert batch["lengths"].diff().max() <= 0
        return model(batch["x"], batch["labels"])["loss"]

    bad = [5, 20, 21, 41, 63]
    loader = DataLoader(Records(bad=bad, ragged=True), 8, collate_fn=by_length)
    assert Run(Net(), loss, log_dir="logs").train(loader).skipped == 1
    assert list(map(int, report(capsys, "--indices").split())) == bad


def test_lists_of_images_and_label_dicts():
    def loss(model, batch):
        return sum(F.mse_loss(model(x).mean(0), y["value"]) for x, y in zip(*batch, strict=True))

    samples = [(torch.randn(2 + i % 3, 4), {"value": torch.randn(1)}) for i in range(40)]
    for index in (2, 13, 39):
        samples[index][0][1, 1] = NAN
    run = Run(loss=loss).train(
        DataLoader(samples, 5, collate_fn=lambda batch: tuple(zip(*batch, strict=True)))
    )
    assert (run.skipped, count(run.guard, "replaced_rows")) == (1, 2)


def test_a_large_batch_that_was_fetched_ahead_and_converted():
    def ahead(loader):
        waiting = []
        for x, y in loader:
            waiting.append((x.double(), y.double()))
            yield from [waiting.pop(0)] if len(waiting) > 1 else []
        yield from waiting

    x = torch.randn(128, 8192) / 100
    x[BAD, 4001] = NAN
    run = Run(nn.Linear(8192, 1).double())
    assert run.train(ahead(run.guard.watch(DataLoader(TensorDataset(x, x[:, :1]), 16)))).skipped == 2


def test_a_nan_that_arises_after_the_loader_is_not_put_down_to_a_record():
    def augmented(loader):
        for number, (x, y) in enumerate(loader):
            x[5, 1] = NAN if number == 2 else x[5, 1]
            yield x, y

    run = Run()
    run.train(augmented(run.guard.watch(DataLoader(table([]), 16))))
    assert (run.skipped, repairs(run.guard)) == (1, [])


@pytest.mark.parametrize(
    "options",
    [
        {"policy": "zero"},
        {"policy": "drop"},
        {"skip_spikes": True, "rewind": True, "rollback_every": 2, "skip_errors": True},
        {"capture": 2, "log_dir": "logs", "patience": 2},
    ],
    ids=str,
)
def test_with_the_other_options(options):
    run = Run(**options).train(DataLoader(table(), 16), epochs=4)
    assert count(run.guard, "bad_steps") == 1
    assert torch.allclose(run.model.weight, torch.ones(4), atol=0.2)


def test_it_needs_diagnosis_and_a_sound_state():
    with pytest.raises(ValueError, match="diagnose must be True for repair=True"):
        Run(diagnose=False)
    guard = Run().train(DataLoader(table(), 16)).guard
    damaged = copy.deepcopy(state := guard.state_dict())
    damaged["repairs"]["fields"][0]["kinds"] = ["None"]
    with pytest.raises(ValueError, match="damaged"):
        guard.load_state_dict(damaged)
    assert guard.state_dict() == state


# Harmful records


def log_loss(model, batch):
    return model(**batch)["loss"]


@pytest.mark.parametrize(("collate", "workers"), [(None, 0), (pad_longest_first, 0), (None, 1)])
def test_a_harmful_record_costs_two_steps_and_one_after_a_resume(collate, workers):
    records = Records("forward", bad=(10, 41, 60), ragged=bool(collate))
    subset = torch.utils.data.Subset(records, range(8, 64))
    loader = DataLoader(subset, 8, collate_fn=collate, num_workers=workers)
    run = Run(Net(), log_loss).train(loader, 4)
    assert (run.skipped, count(run.guard, "replaced_rows")) == (6, 6)
    assert [each.cause.indices for each in run.guard.incidents if each.action == "repaired"] == [
        (10,),
        (41,),
        (60,),
    ]
    records.reads.clear()
    assert Run(Net(), log_loss, run.guard.state_dict()).train(loader, 3).skipped == 6 + 3
    assert workers or [records.reads.count(index) for index in (10, 41, 60)] == [1, 1, 1]


def read_in_an_epoch(run, loader):
    loader.dataset.reads.clear()
    run.train(loader)
    return set(loader.dataset.reads)


@pytest.mark.parametrize("is_new_guard", [True, False])
def test_a_corrected_record_is_trained_on_after_a_resume(is_new_guard):
    loader = DataLoader(records := Records("forward"), 8)
    run = Run(Net(), log_loss).train(loader, 3)
    state = run.guard.state_dict()
    assert state["repairs"]["records"] == {"Records of 64": [41]}
    records.x.abs_()
    run = Run(Net(), log_loss) if is_new_guard else run
    run.guard.load_state_dict(state)
    assert read_in_an_epoch(run, loader) == set(range(64))
    assert run.guard.state_dict()["repairs"] == state["repairs"]
    records.x[41] *= -1  # it has done no harm since, so one bad step is no longer enough
    assert read_in_an_epoch(run, loader) == set(range(64))
    records.x.abs_()
    assert read_in_an_epoch(run, loader) == set(range(64))


def test_a_record_is_harmful_only_in_its_own_dataset_and_in_any_loader_of_that():
    shards, run = [Records("forward"), Records("forward", bad=(), seed=1)], Run(Net(), log_loss)
    read = [read_in_an_epoch(run, DataLoader(shard, 8)) for shard in shards * 3]
    assert [set(range(64)) - each for each in read] == [set()] * 4 + [{41}, set()]


def test_a_shard_that_is_a_list_is_not_taken_for_the_next():
    run = Run(Net(), log_loss)
    for bad in ([41], []):
        run.seen.clear()
        run.train(DataLoader(list(map(Records("forward", bad=bad).__getitem__, range(64))), 8), 3)
        assert len(torch.cat([each["x"] for each in run.seen[-8:]]).unique(dim=0)) == 64 - len(bad)


def test_scoring_reads_the_harmful_record():
    run, records = Run(Net(), log_loss), Records("forward")
    for _ in range(4):
        run.train(loader := DataLoader(records, 8))
        assert sum((each["x"] < 0).sum() for each in run.guard.watch(loader)) == 1
    assert (run.skipped, count(run.guard, "replaced_rows")) == (2, 2)


class Augmented(Records):
    def __getitem__(self, index):
        sample = super().__getitem__(index)
        return sample | {"x": -sample["x"]} if torch.rand(()) < 0.02 else sample


def test_a_random_augmentation_bans_no_record():
    torch.manual_seed(0)
    loader = DataLoader(Augmented(size=256, bad=()), 16, shuffle=True)
    run = Run(Net(), log_loss).train(loader, 20)
    assert run.skipped > 50
    assert repairs(run.guard) == []


def test_a_value_that_the_loop_adds_to_a_row_is_not_the_records():
    def with_weights(epochs):
        for _ in range(epochs):
            for number, (x, y) in enumerate(run.guard.watch(DataLoader(dataset, 16))):
                yield x, y, torch.arange(16.0) - 5 * (number == 2) + 99 * (number != 2)

    dataset = table([])
    run = Run(loss=lambda model, batch: ((model(batch[0]) - batch[1]).squeeze(1) / batch[2]).square().mean())
    assert (run.train(with_weights(4)).skipped, repairs(run.guard)) == (4, [])


def test_a_loop_that_fetches_ahead_finds_a_record_in_two_steps_too():
    def ahead(epochs):
        for _ in range(epochs):
            batches = iter(loader)
            waiting = next(batches)
            for batch in batches:
                yield waiting
                waiting = batch
            yield waiting

    run = Run(Net(), log_loss)
    loader = run.guard.watch(DataLoader(Records("forward", bad=(1, 41, 63)), 8))
    assert run.train(ahead(5)).skipped == 6


def test_stand_ins_that_workers_read_in_vain_are_not_counted():
    run, loader = Run(Net(), log_loss), DataLoader(Records("forward"), 8, num_workers=1)
    for steps in (8, 8, 8, 5, 2):
        run.train(islice(run.guard.watch(loader), steps))
    assert count(run.guard, "replaced_rows") == 1


def test_the_budget_for_replays_does_not_end_the_search_for_records():
    torch.manual_seed(0)
    bad = list(range(0, 2000, 20))
    run = Run(Net(), log_loss, patience=None).train(
        DataLoader(Records("forward", 2000, bad), 16, shuffle=True), 2
    )
    assert run.guard.state_dict()["repairs"]["records"] == {"Records of 2000": bad}


def test_a_batch_sampler_that_yields_tensors():
    loader = DataLoader(Records("forward"), batch_sampler=torch.arange(64).view(8, 8))
    assert Run(Net(), log_loss).train(loader, 4).skipped == 2


def test_a_record_that_is_a_spike_is_replaced_too():
    dataset = table([])
    dataset.tensors[1][70] = 1e9
    assert Run(skip_spikes=True).train(DataLoader(dataset, 16), 4).skipped == 2


def test_a_run_that_has_diverged_blames_no_record():
    run = Run(nn.Sequential(linear(), nn.Linear(1, 1)), patience=None)
    run.optimizer.param_groups[0]["lr"] = 3.0
    run.train(DataLoader(table([]), 16, shuffle=True), 4)
    assert run.skipped > 8
    assert repairs(run.guard) == []


# Float16


class Block(nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(8), nn.Linear(8, 16), nn.Linear(16, 8, bias=False)
        self.up.weight.data *= gain
        self.down.weight.data *= gain

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).relu())


def overflowing():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), *map(Block, (1, 800, 900)), nn.LayerNorm(8), nn.Linear(8, 1))


def half_mse(model, batch):
    with torch.autocast("cpu", torch.float16):
        return F.mse_loss(model(batch[0]).float(), batch[1])


@pytest.mark.parametrize("watch", [True, False])
def test_the_modules_that_overflow_run_in_float32_until_remove(watch):
    loader, scaler = DataLoader(table([]), 16), torch.amp.GradScaler("cpu", 16.0)
    run = Run(overflowing(), half_mse, watch=watch, scaler=scaler).train(loader)
    assert run.skipped == 1
    assert "nanguard.keep_in_float32(model, ['2.down', '3.down'])" in repairs(run.guard)[0]
    assert run.model.state_dict().keys() == overflowing().state_dict().keys()
    resumed = Run(overflowing(), half_mse, run.guard.state_dict())
    with torch.no_grad():
        assert half_mse(resumed.model.eval(), run.seen[0]).isfinite()
        resumed.guard.remove()
        assert half_mse(resumed.model, run.seen[0]).isnan()


def test_rows_and_modules_are_repaired_in_one_run():
    run = Run(overflowing(), half_mse).train(DataLoader(table(), 16), 2)
    assert (run.skipped, len(repairs(run.guard))) == (2, 2)


@pytest.mark.heavy
def test_a_compiled_model_takes_the_repair():
    run = Run(torch.compile(overflowing(), backend="aot_eager"), half_mse).train(DataLoader(table([]), 16))
    assert run.skipped == 1


def test_float16_weights_get_the_list_and_no_repair():
    run = Run(overflowing().half(), lambda model, batch: mse(model, [each.half() for each in batch]))
    run.train(DataLoader(table([]), 64))
    assert (run.skipped, repairs(run.guard)) == (2, [])
    assert "2.down" in run.guard.incidents[0].cause.hint


# Without the option


def test_a_loop_whose_loader_is_not_followed_is_told(said):
    Run().train([table()[:16]])
    assert sum("guard.watch(loader)" in message for message in said()) == 1


# The other ways in. Each meets bad rows and an overflow, and is resumed.


class Lit(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.validated = overflowing(), []

    def training_step(self, batch):
        return half_mse(self.net, batch)

    def validation_step(self, batch):
        self.validated.append(
            (int(batch[0].isnan().sum()), bool(half_mse(self.net, table([])[:8]).isfinite()))
        )

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def test_lightning(capsys):
    def fit(epochs, checkpoint=None):
        module, guard = Lit(), NanGuard(repair=True, log_dir="logs")
        trainer = pl.Trainer(accelerator="cpu", max_epochs=epochs, callbacks=[guard], **QUIET)
        trainer.fit(module, DataLoader(table(), 16), DataLoader(table(), 128), ckpt_path=checkpoint)
        trainer.save_checkpoint("last.ckpt")
        trainer.validate(module, DataLoader(table(), 128), verbose=False)
        assert module.validated[-2:] == [(len(BAD), True)] * 2
        assert half_mse(module.net, table([])[:8]).isnan()  # the model is left as it came
        return count(guard, "skipped_steps"), count(guard, "replaced_rows")

    assert fit(1) == (2, len(BAD) - 2)
    assert fit(2, "last.ckpt") == (3, 2 * (len(BAD) - 2))
    assert list(map(int, report(capsys, "--indices").split())) == BAD


def test_lightning_repairs_every_epoch_and_validates_on_the_training_loader_as_it_is():
    module, guard, loader = Lit(), NanGuard(repair=True), DataLoader(table(), 16)
    pl.Trainer(accelerator="cpu", max_epochs=3, callbacks=[guard], **QUIET).fit(module, loader, loader)
    assert count(guard, "skipped_steps") == 2
    assert sum(faults for faults, _ in module.validated[-24:]) == 3 * len(BAD)


def under_accelerate(resumes):
    accelerator = make_accelerator()
    guard, model = NanGuardPlugin(repair=True).attach(accelerator), overflowing()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(table(), 16))
    if resumes:
        accelerator.load_state("saved")
    for batch in loader:
        optimizer.zero_grad()
        accelerator.backward(half_mse(model, batch))
        optimizer.step()
    accelerator.save_state("saved")
    return guard


class ForTrainer(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = overflowing()

    def forward(self, x, labels):
        return {"loss": half_mse(self.net, (x, labels))}


def under_the_trainer(resumes):
    from transformers import Trainer, TrainingArguments

    reset()
    arguments = TrainingArguments(
        "saved", per_device_train_batch_size=16, num_train_epochs=1 + resumes, use_cpu=True, report_to=[]
    )
    trainer = Trainer(ForTrainer(), arguments, train_dataset=[{"x": x, "labels": y} for x, y in table()])
    guard = NanGuardPlugin(repair=True).attach(trainer)
    trainer.train(resume_from_checkpoint=resumes)
    for bad in ([], BAD):
        loss = trainer.evaluate([{"x": x, "labels": y} for x, y in zip(*table(bad)[:8], strict=True)])[
            "eval_loss"
        ]
        assert bad or loss < 100
        assert any(each.action == "noted" for each in guard.incidents) == bool(bad)
    return guard


@pytest.mark.parametrize("train", [under_accelerate, under_the_trainer])
def test_accelerate_and_the_trainer(train):
    first = train(resumes=False)
    assert 2 <= count(first, "skipped_steps") <= 3  # a batch was fetched ahead
    assert len(repairs(first)) == 2
    resumed = train(resumes=True)
    assert 1 <= count(resumed, "skipped_steps") - count(first, "skipped_steps") <= 2  # to prove it again
    assert count(resumed, "replaced_rows") >= count(first, "replaced_rows") + len(BAD) // 2
    assert repairs(resumed) == []


def on_a_rank():
    """The first bad row is on rank 1 alone, and later ones are on both."""
    dataset = table([1, 40, 41, 42, 99])
    loader = DataLoader(dataset, 8, sampler=torch.utils.data.DistributedSampler(dataset, shuffle=False))
    run = Run(nn.parallel.DistributedDataParallel(overflowing()), half_mse, log_dir="logs").train(loader)
    assert (run.skipped, count(run.guard, "replaced_rows"), len(repairs(run.guard))) == (2, 4, 2)
    own, everyones = (run.guard.state_dict(), run.model.module[0].weight.tolist()), [None, None]
    dist.all_gather_object(everyones, own)
    assert everyones == [own, own]


@pytest.mark.heavy
def test_on_two_ranks(capsys):
    on_ranks(on_a_rank)
    assert report(capsys, "--indices").split() == ["1", "40", "41", "42", "99"]


def with_a_shard_on_each_rank():
    records = Records("forward", bad=[41] * dist.get_rank(), seed=dist.get_rank())
    run, loader = Run(nn.parallel.DistributedDataParallel(Net()), log_loss), DataLoader(records, 8)
    read = [read_in_an_epoch(run, loader) for _ in range(4)]
    assert set(range(64)) - read[-1] == ({41} if dist.get_rank() else set())
    # Its first step is skipped. In its second, which proves it harmful, only its rank is dropped.
    counts = [count(run.guard, key) for key in ("skipped_steps", "dropped_batches", "replaced_rows")]
    assert (counts, len(repairs(run.guard))) == ([1, 1, 2], 2)


@pytest.mark.heavy
def test_a_harmful_record_of_one_rank_costs_the_other_none():
    on_ranks(with_a_shard_on_each_rank)
