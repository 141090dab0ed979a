"""Carries out a plan under the guard, beside its oracle, and checks the guard's promises after every step.

While the state is healthy the oracle says exactly what a step must do, and the two must be equal bit for bit.
Once a fault is in the state, the guard has some freedom in when it acts and how far it goes back. Only the
promises are checked then, and afterwards the oracle starts again from the guarded run's state.
"""

import copy
import gc
import math
import weakref
from collections import Counter

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

import nanguard
from nanguard import NonFiniteError

from harness.long_runs.oracle import Oracle
from harness.long_runs.plans import CHANGES, OPTIONS
from harness.long_runs.training import LOWERING, Training, make_batch, seed

FRUITLESS_ROLLBACKS, FRUITLESS_REWINDS = 4, 6  # after which the manual lets a run stop
BAD_STEPS_BEFORE_A_TRIAL, STEPS_OF_A_TRIAL = 10, 4  # of a rewind
LATEST_REWIND = 40 + STEPS_OF_A_TRIAL  # the third trial, if bad data or a change has spoiled two
STEPS_BEFORE_A_SPIKE = 3  # the rule needs norms to compare with


class Guarded(Training):
    def protect(self, on_incident):
        options = self.plan.options | {"on_incident": on_incident}
        self.guard = nanguard.protect(self.model, self.optimizer, self.scaler, **options)
        self.loss = self.guard.watch(self.model) if self.setup.watch else self.model

    def step(self, batches):
        self.optimizer.zero_grad()
        for batch in batches:
            self.backward(self.loss(batch))
        assert all(
            each.grad.shape == each.shape for each in self.model.parameters()
        )  # as a logger reads them
        self.clip()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        if not self.guard.step_was_skipped:
            self.step_schedulers()


def state_of(training):
    """Every value that later steps depend on, by kind and name. A tensor is its bytes, so NaN equals NaN."""

    def raw(tensor):
        return (tensor.detach().numpy() + np.float32(0)).astype(np.float32).tobytes()  # -0.0 becomes 0.0

    model, optimizer, state = training.model, training.optimizer, {}
    # A parameter that was replaced or resized counts as another.
    age = {
        "head": training.changes.count("replace_head"),
        "points": training.changes.count("resize_parameter"),
    }
    for name, parameter in model.named_parameters():
        name = f"{name} #{age.get(name.partition('.')[0], 0)}"
        moments = optimizer.state.get(parameter, {})
        moments = moments if moments.get("step", 1) else {}  # an overflow starts a fused optimizer's state
        state["weight", name] = raw(parameter)
        state["moments", name] = b"".join(raw(moments[key]) for key in sorted(moments))
    exempt = training.plan.options.get("exempt", ())
    state |= {("buffer", name): raw(each) for name, each in model.named_buffers() if name not in exempt}
    state |= {("bank", name): raw(bank.rows()) for name, bank in training.banks().items()}
    state["loop", "rates"] = [group["lr"] for group in optimizer.param_groups]
    state["loop", "schedules"] = [scheduler.last_epoch for scheduler in training.schedulers]
    state["loop", "scaler"] = training.scaler.state_dict()
    return state


AUDITED = ("weight", "moments", "buffer")


def non_finite(state, kinds=(*AUDITED, "bank")):
    keys = [key for key in state if key[0] in kinds]
    if np.isfinite(np.frombuffer(b"".join(state[key] for key in keys), np.float32)).all():
        return []
    return [key for key in keys if not np.isfinite(np.frombuffer(state[key], np.float32)).all()]


def differences(one, other, kinds=(*AUDITED, "bank", "loop")):
    return [key for key in one if key[0] in kinds and key in other and one[key] != other[key]]


def is_bad_step(incident):
    """Whether it is about a step's loss or gradients, and not only about a failed audit."""
    of_a_step = {"gradients", "grad_norm", "loss", "exception", "spike", "rewind"}
    return incident.action != "noted" and not of_a_step.isdisjoint(incident.reasons)


class Table(Dataset):
    """A dataset whose records are the rows of ``batches``, which are given by their number in the run."""

    def __getitem__(self, index):
        number, row = divmod(index, 6)
        return {name: field[row] for name, field in self.batches[number].items()}


def check(plan):
    """Raises if the guard breaks a promise in this run. Returns the incidents."""
    run = CheckedRun(plan)
    try:
        run.go()
    finally:
        run.training.guard.remove()
    return run.incidents


class CheckedRun:
    def __init__(self, plan):
        self.plan, self.incidents = plan, []
        self.options = {name: values[0] for name, values in OPTIONS.items()} | plan.options
        self.training, self.oracle = Guarded(plan), None
        self.training.protect(self.incidents.append)
        self.history = []  # the finite states that the run has had since it began or was resumed
        self.first_batch = None  # a weak reference to one of its tensors
        self.steps = self.updates = self.updates_at_resume = self.updates_at_rollback = 0
        self.table, self.replaced = Table(), 0
        self.changed_at = 0  # the first step with the present remedies, under this guard
        self.loader, self.stored_fields = DataLoader(self.table, batch_sampler=[]), []
        self.is_unsaved = False  # whether the coming step saves tensors for the first time, as they are then
        self.first_step = 0  # of this guard, which has no earlier state to return to
        self.withheld = self.troubled = 0  # steps in a row that were not applied, and that were not clean
        self.unaudited = 0  # updates in a row that have left the state non-finite
        self.wrecked_for = 0  # steps in a row that sound data has met with useless weights

    @property
    def is_wrecked(self):
        """Whether the weights are useless, though they may be finite."""
        return bool(self.training.model.head.weight.abs().max() > 1e6)

    def go(self):
        for index in range(self.plan.steps):
            for _, name, *arguments in (event for event in self.plan.events if event[0] == index):
                self._remember(state_of(self.training))
                self._event(name, *arguments)
            if not self._step(index):
                return
        self._check_the_end()

    # Between steps

    def _event(self, name, *arguments):
        self._start_oracle()
        if name == "resume":
            self._resume()
        elif (name,) in CHANGES:
            self.training.change(name)
            self.oracle.change(name)
            self.is_unsaved |= name == "add_module"
        elif name == "poison" and self.is_unsaved:
            pass  # there would be no finite state to return to
        elif name != "wreck" or self.updates >= self.updates_at_resume + STEPS_BEFORE_A_SPIKE:
            for training in self.training, self.oracle:
                seed(0)
                getattr(training, name)(*arguments)
            if name == "forward_without_step":
                self.is_unsaved |= self.steps == self.first_step
                if non_finite(state_of(self.oracle)):  # whose buffers nothing restores
                    self.oracle = None

    def _resume(self):
        """Into fresh objects. The oracle goes on unbroken."""
        old = self.training
        if non_finite(state_of(old)) or self.is_wrecked:
            return
        old.guard.audit()
        saved, counters = old.save(), old.guard.state_dict()
        old.guard.remove()
        self.training = new = Guarded(self.plan)
        new.take_structure_of(old)
        new.protect(self.incidents.append)
        new.load(saved)
        new.guard.load_state_dict(counters)
        assert new.guard.state_dict() == counters
        self.stored_fields = counters.get("repairs", {}).get("fields", [])
        self.history, self.first_step = [state_of(new)], self.steps
        self.changed_at = self.steps
        self.updates_at_resume, self.oracle.window_start = self.updates, None

    # A step

    def _batches(self, index):
        knows_norms = self.updates >= self.updates_at_rollback + STEPS_BEFORE_A_SPIKE
        kinds = {
            micro_batch: kind
            for first, length, micro_batch, kind in self.plan.faults
            if first <= index < first + length and (kind != "spike" or knows_norms)
        }
        size = self.plan.setup.accumulate
        batches = [make_batch(index * size + at, kinds.get(at)) for at in range(size)]
        return self._delivered(index, batches) if self.options["repair"] else batches

    def _delivered(self, index, batches):
        """Pass the batches through a loader. The oracle then gets what the repairs have made of them."""
        rows, first = len(batches[0]["x"]), index * len(batches)
        self.loader.batch_sampler[:] = [
            list(range(number * rows, (number + 1) * rows)) for number in range(first, first + len(batches))
        ]
        self.table.batches = dict(enumerate(batches, first))
        delivered = list(self.training.guard.watch(self.loader))
        repaired = self.training.guard.state_dict().get("repairs", {}).get("fields", [])
        for given, batch in zip(batches, delivered, strict=True):
            bad = torch.zeros(rows, dtype=torch.bool)
            for name in (name for name in given for each in repaired if each["path"] == f"batch[{name!r}]"):
                bad |= ~given[name].isfinite().reshape(rows, -1).all(1)
            # Every record comes once, so only a non-finite row may be replaced, and by a whole sound one.
            origins = [int((given["y"] == row).all(1).nonzero()) for row in batch["y"]]
            moved = torch.tensor(origins) != torch.arange(rows)
            self.replaced += int(moved.sum())
            assert not (moved & ~bad).any(), index
            # A stored repair has to be proved again.
            # Each pass here is one step, and "auto" has to see one trained on before it alters the next.
            is_first_pass = self.options["repair"] == "auto" and index == self.changed_at
            if not (self.stored_fields or is_first_pass) and 2 * bad.sum() <= rows:
                assert moved.equal(bad), index
                assert not bad[origins].any()
            assert all(batch[name].nan_to_num().equal(given[name][origins].nan_to_num()) for name in given)
        return delivered

    def _step(self, index):
        """Returns whether the run goes on."""
        training, before = self.training, state_of(self.training)
        is_healthy = not (non_finite(before) or self.is_wrecked or training.bad_updates_to_come)
        self._remember(before)
        batches = self._batches(index)
        expected = self._ask_oracle(index, batches) if is_healthy and not self._may_be_in_a_trial() else None
        draw, remedies = torch.rand(1), self._remedies()

        seed(index)
        known, to_come = len(self.incidents), training.bad_updates_to_come
        self.first_batch = self.first_batch or weakref.ref(batches[0]["x"])
        try:
            training.step(batches)
        except NonFiniteError as error:
            assert error.incident.action == "raised"  # noqa: PT017
            self._check_the_stop(index, expected, is_healthy, before)
            return False
        after, incidents = state_of(training), self.incidents[known:]
        actions = [incident.action for incident in incidents if incident.action not in ("noted", "repaired")]

        if expected:
            assert actions == ([] if expected in ("clean", "overflow") else [expected]), (index, expected)
            assert training.guard.step_was_skipped == (expected in ("skipped", "overflow")), index
            assert not differences(after, state_of(self.oracle)), (index, expected)
            assert torch.rand(1) == draw, f"step {index} has changed the random stream"
        else:
            self.oracle = None
        had_bad_update = training.bad_updates_to_come < to_come and "rolled_back" not in actions
        self._check_promises(index, actions, before, after, had_bad_update)
        self._check_remedies(index, remedies, incidents)
        self._count(actions, after)
        return True

    def _start_oracle(self):
        if self.oracle is None:
            self.oracle = Oracle(self.plan)
            self.oracle.take_structure_of(self.training)
            self.oracle.load(self.training.save())

    def _ask_oracle(self, index, batches):
        self._start_oracle()
        lr_factor = self.training.guard.state_dict().get("rewinds", {}).get("lr_factor", 1.0)
        seed(index)
        return self.oracle.step(copy.deepcopy(batches), lr_factor, self._remedies())

    def _remedies(self, which="taken"):
        return set(self.training.guard.state_dict().get("remedies", {}).get(which, ()))

    def _check_remedies(self, index, before, incidents):
        """A remedy comes only when it is due, is announced, and is not kept waiting."""
        now, repair = self._remedies(), self.options["repair"]
        skips = [each for each in self.incidents if each.action == "skipped"]
        skips = [each for each in skips if each.step >= max(self.changed_at, index - 99)]
        assert sum(each.action == "repaired" for each in incidents) >= len(now ^ before), index
        assert now.isdisjoint(self._remedies("failed"))
        if now - before:
            assert repair is True or (repair and len(skips) >= 10), f"a remedy came early, at step {index}"
            assert self.options["diagnose"] or now <= {"apply", "drop"}
        if now != before:
            self.changed_at = index + 1
        elif repair and self.options["policy"] == "skip" and not (now or self._remedies("failed")):
            assert [each.reasons for each in skips[-10:]] != [("loss",)] * 10, f"no remedy by step {index}"

    def _may_be_in_a_trial(self):
        """A rewind's trial runs some steps on older weights."""
        patience = self.options["patience"] or math.inf
        return self.options["rewind"] and self.troubled >= min(patience, BAD_STEPS_BEFORE_A_TRIAL)

    def _remember(self, state):
        if not non_finite(state, AUDITED):
            self.history.append(state)

    def _count(self, actions, after):
        is_applied = not self.training.guard.step_was_skipped
        self.steps, self.is_unsaved = self.steps + 1, False
        self.updates += is_applied
        if "rolled_back" in actions:  # a rewind takes back the norms that spikes are judged by
            self.updates_at_rollback = self.updates
        has_changed = any(at == self.steps - 1 and (name,) in CHANGES for at, name, *_ in self.plan.events)
        if actions or is_applied:  # an overflow neither adds to a streak nor ends it
            self.withheld = 0 if is_applied else self.withheld + 1
            self.troubled = self.troubled + 1 if actions or self.is_wrecked or has_changed else 0
        self._remember(after)

    # The promises

    def _check_promises(self, index, actions, before, after, had_bad_update):
        options, was_skipped = self.options, self.training.guard.step_was_skipped
        # A bad step's audit comes before its update, and in a trial it may be of the older weights.
        if actions and not (had_bad_update or ("skipped" in actions and self._may_be_in_a_trial())):
            assert not non_finite(after, AUDITED), f"step {index} was {actions}, and the state not checked"
        if "rolled_back" in actions:
            assert was_skipped
            assert not non_finite(after), f"the rollback at step {index} left a bank poisoned"
            assert any(not differences(after, state, AUDITED) for state in self.history), (
                f"step {index} went back to a state that the run never had"
            )
            rate = Training(self.plan).optimizer.param_groups[0]["lr"]
            highest = rate * LOWERING ** self.training.changes.count("lower_rate")
            assert after["loop", "rates"][0] <= highest * 1.001, f"step {index} undid a rate set by hand"
        elif was_skipped:
            # In a trial, a training forward between the steps has swapped the older weights in already.
            own = [before, *self.history[-4:]] if self._may_be_in_a_trial() else [before]
            assert any(not differences(each, after, ("weight", "moments")) for each in own), (
                f"skipped step {index} has moved"
            )

        self.unaudited = self.unaudited + (not was_skipped) if non_finite(after, AUDITED) else 0
        interval = min(options["audit_every"] or math.inf, options["rollback_every"] or math.inf)
        assert self.unaudited < interval, f"no audit has found {non_finite(after)} by step {index}"
        has_bad_data = any(first <= index < first + length for first, length, *_ in self.plan.faults)
        counts = self.is_wrecked and actions and not has_bad_data
        self.wrecked_for = self.wrecked_for + 1 if counts else 0
        assert self.wrecked_for <= LATEST_REWIND, f"no rewind by step {index}"
        if "skipped" in actions and options["patience"]:
            trials = 1 + len(self.training.changes)  # a change to the parameters may start a trial again
            delay = STEPS_OF_A_TRIAL * trials if options["rewind"] else 0
            in_a_row = self.training.guard.metrics["consecutive"].compute()
            assert in_a_row < options["patience"] + delay, f"patience had run out at step {index}"

    def _check_the_stop(self, index, expected, is_healthy, before):
        """The run may stop only where its options cannot recover."""
        options, was_bad = self.options, is_bad_step(self.incidents[-1])
        is_out_of_patience = self.withheld + 1 >= (options["patience"] or math.inf)
        if is_healthy:
            assert not differences(before, state_of(self.training), ("weight", "moments"))
        if expected:
            assert expected == "raised" or (expected == "skipped" and is_out_of_patience), (index, expected)
        elif not (was_bad and (options["policy"] == "raise" or is_out_of_patience)):
            assert not is_healthy, f"a healthy run was stopped at step {index}"
            attempts = FRUITLESS_ROLLBACKS * bool(options["rollback_every"])
            attempts += FRUITLESS_REWINDS * options["rewind"]
            rollbacks = sum(incident.action == "rolled_back" for incident in self.incidents)
            has_no_earlier_state = index == self.first_step
            assert has_no_earlier_state or rollbacks >= attempts, f"step {index} could have gone back"

    def _check_the_end(self):
        training = self.training
        self._check_counts()
        if self.first_batch():
            gc.collect()
        assert self.first_batch() is None, "the first batch is still in memory"
        if poisoned := non_finite(state_of(training), AUDITED):
            try:
                training.guard.audit()
            except NonFiniteError:
                return
            raise AssertionError(f"the last audit passed over {poisoned}")
        training.guard.audit()
        self.oracle = None
        self._start_oracle()  # which saves the run, and loads it into fresh objects
        self.oracle.step([make_batch(0)], lr_factor=1.0)

    def _check_counts(self):
        counts = {name: value.item() for name, value in self.training.guard.metrics.compute().items()}
        bad = Counter(each.action for each in self.incidents if is_bad_step(each))
        rollbacks = sum(each.action == "rolled_back" for each in self.incidents)
        assert counts["bad_steps"] == bad.total()
        assert counts["skipped_steps"] == bad["skipped"] + bad["rolled_back"]
        assert counts["zeroed_steps"] == bad["zeroed"]
        assert counts["rollbacks"] == rollbacks
        assert counts["spikes"] == sum("spike" in each.reasons for each in self.incidents)
        assert counts["steps"] == self.steps
        assert counts["replaced_rows"] == self.replaced
