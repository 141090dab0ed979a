import torch

import nanguard

from harness.job import Net, batch_for, state_of


class Loop:
    """A plain guarded loop, stepped by the test."""

    def __init__(self, model=None, optimizer=None, loss=None, watch=True, guarded=True, **options):
        torch.manual_seed(0)
        self.model = Net() if model is None else model
        self.optimizer = optimizer or torch.optim.Adam(self.model.parameters(), 0.01)
        self.guard = nanguard.protect(self.model, self.optimizer, **options) if guarded else None
        self.loss = self.guard.watch(loss or self.model) if watch and guarded else loss or self.model
        self.steps = 0

    def step_on(self, *arguments, **keywords):
        self.optimizer.zero_grad()
        self.loss(*arguments, **keywords).backward()
        self.optimizer.step()
        self.steps += 1

    def run(self, *faults):
        for fault in faults:
            self.step_on(batch_for(self.steps, fault))
        return self

    @property
    def state(self):
        return state_of(self.model, self.optimizer)

    @property
    def cause(self):
        return self.guard.incidents[-1].cause
