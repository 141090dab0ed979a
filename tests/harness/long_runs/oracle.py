"""The manual's rules for one step, written out plainly, with no guard. It is told the remedies in force."""

import math

import torch

from harness.long_runs.training import Training

SPIKE = 1e8  # a gradient norm far above any of a healthy step here, and far below those of the fault "spike"


class Oracle(Training):
    """``step`` returns what should become of it: "clean", "overflow" or an incident's action.

    It returns None where it has no exact rule: for huge finite gradients that the loop clamps by hand or that
    the scaler unscales twice, and for an overflow at a loss scale of 1 or less, which the guard may or may
    not leave to the scaler.
    """

    def __init__(self, plan):
        super().__init__(plan)
        options = plan.options
        self.checks_loss = options.get("check_loss", True)
        self.policy = options.get("policy", "skip")
        self.has_sound_loss = True
        self.window_start = None  # the modules' state before the first training forward since a step

    def forward_without_step(self, fault):
        """The guard cannot tell these from the next step's own forwards, so a skip of that undoes them."""
        self.window_start = self.window_start or self._module_state()
        super().forward_without_step(fault)

    def evaluate_averaged_weights(self):
        super().evaluate_averaged_weights()
        self.window_start = None  # a state that was loaded stays

    def step(self, batches, lr_factor, remedies=()):
        self.optimizer.zero_grad()
        start, found, dropped = self._module_state(), set(), 0
        start = [now | earlier for now, earlier in zip(start, self.window_start or start, strict=True)]
        self.window_start, self.has_sound_loss = None, True
        drops = self.policy == "drop" or "drop" in remedies
        for batch in batches:
            before = self._module_state() if drops and batch is not batches[0] else start
            faults = self._forward_and_backward(batch, drops)
            if drops and faults & {"loss", "exception"}:
                self._restore(before, every_buffer=True)
                dropped += 1
            else:
                found |= faults
        found |= self._faults_in_gradients()

        is_unscaled_twice = self.setup.scaler and "list_parameter_twice" in self.changes
        if (self.setup.clip == "by hand" or is_unscaled_twice) and found & {"spike", "grad_norm"}:
            return None
        if (
            "gradients" in found
            and self.has_sound_loss
            and self.setup.scaler
            and self.scaler.get_scale() <= 1
        ):
            return None

        action = self._action(found, is_empty=dropped == len(batches))
        if action == "skipped" and found == {"loss"} and "apply" in remedies:
            action = "applied"
        if action == "overflow" and dropped:  # which is logged as dropped, and yet not applied
            return None
        if action in ("skipped", "raised"):
            self._restore(start, every_buffer=True)
            return action
        if action != "clean":
            self._restore(start, every_buffer=False)
        self._update(lr_factor)
        if action == "overflow":
            return action
        self.step_schedulers()
        return "dropped" if dropped else action

    def _forward_and_backward(self, batch, drops):
        try:
            loss = self.model(batch)
        except ValueError:
            return {"exception"}
        found = {"loss"} if (self.checks_loss or drops) and not loss.isfinite() else set()
        if not (found and drops):
            self.has_sound_loss &= bool(loss.isfinite())
            self.backward(loss)
        # Under a scaler, only a bad loss tells a fault from an overflow, which the scaler has to see.
        if self.policy == "zero" and not self._may_be_an_overflow():
            found |= self._faults_in_gradients() & {"gradients", "grad_norm"}
            for gradient in self._gradients():
                gradient.nan_to_num_(0.0, 0.0, 0.0)
        return found

    def _may_be_an_overflow(self):
        return self.has_sound_loss and self.scaler.get_scale() > 1

    def _gradients(self):
        return [each.grad for each in self.model.parameters() if each.grad is not None]

    def _faults_in_gradients(self):
        if not self._gradients():
            return set()
        values = torch.cat([each.flatten() for each in self._gradients()]) / self.scaler.get_scale()
        if not values.isfinite().all():
            return {"gradients"}
        norm = math.sqrt(values.square().sum())
        if norm == math.inf:
            return {"grad_norm"}
        return {"spike"} if norm > SPIKE and "skip_spikes" in self.plan.options else set()

    def _action(self, found, is_empty):
        if not found and not is_empty:
            return "clean"
        if found == {"gradients"} and self._may_be_an_overflow():
            return "overflow"
        if self.policy == "zero" and found <= {"loss", "gradients"}:
            return "zeroed"
        return "raised" if self.policy == "raise" else "skipped"

    def _update(self, lr_factor):
        self.clip()
        rates = [group["lr"] for group in self.optimizer.param_groups]
        for group in self.optimizer.param_groups:
            group["lr"] *= lr_factor
        self.scaler.step(self.optimizer)
        self.scaler.update()
        for group, rate in zip(self.optimizer.param_groups, rates, strict=True):
            group["lr"] = rate

    def _module_state(self):
        buffers = {buffer: buffer.clone() for buffer in self.model.buffers()}
        return buffers, {bank: bank.rows() for bank in self.banks().values()}

    def _restore(self, state, every_buffer):
        """A plain attribute keeps its finite changes, whatever becomes of the step."""
        buffers, banks = state
        for buffer, before in buffers.items():
            if every_buffer or not buffer.isfinite().all():
                buffer.copy_(before)
        for bank, before in banks.items():
            if not bank.rows().isfinite().all():
                bank.fill(before)
