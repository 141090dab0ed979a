"""What a long run is made of, how one is drawn, and how one that fails is cut down.

A suite can afford only a few dozen of these runs. Hypothesis spends that many on small examples and on their
near copies, so each plan here is drawn afresh from a seed.
"""

import random
from dataclasses import dataclass, field, fields, replace

# Each option's values. A value that is listed twice is drawn twice as often, and the first is the default.
OPTIONS = {
    "policy": ["skip", "skip", "skip", "drop", "drop", "zero", "zero", "raise"],
    "patience": [100, 100, None, 4],
    "check_loss": [True, True, True, False],
    "diagnose": [True, True, False],
    "audit_every": [100, 1, 7, None],
    "rollback_every": [None, 1, 3, 10],
    "rewind": [False, True],
    "skip_spikes": [False, True],
    "skip_errors": [False, True],
    "repair": ["auto", "auto", "auto", True, True, False],
    "capture": [None, None, 2],
    "log_dir": [None, None, "logs"],
    "exempt": [(), ("best",)],
}
# The same for the fields of ``Setup``.
SETUPS = {
    "optimizer": ["adamw", "sgd", "fused_adamw"],
    "accumulate": [1, 1, 2, 3],
    "clip": [None, "norm", "value", "by hand"],
    "watch": [True, True, False],
    "scaler": [False, False, False, True],
    "scheduler": [False, True],
    "bank": ["deque", "list", "tensor"],
    "bank_length": [3, 65, 300],
}
DATA_FAULTS = ["input", "nan", "posinf", "loss", "overflow"]
# The guard makes no promise about an exception or a finite fault, unless it has the option for it.
NEEDS = {"error": "skip_errors", "spike": "skip_spikes", "wreck": "rewind"}
# Methods of ``Training`` that are called between two steps, with their arguments.
CHANGES = [
    ("add_scheduler",),
    ("lower_rate",),
    ("add_group",),
    ("add_parameter",),
    ("add_module",),
    ("replace_head",),
    ("resize_parameter",),
    ("list_parameter_twice",),
]
ASIDES = [
    ("evaluate_averaged_weights",),
    ("evaluate_averaged_weights",),
    ("forward_without_step", None),
    ("forward_without_step", "input"),
    ("mark_best",),
    ("resume",),
    ("resume",),
]
STATE_FAULTS = [("poison", what) for what in ("weight", "buffer", "optimizer state", "update")]


@dataclass(frozen=True)
class Setup:
    """How the user's loop is written."""

    optimizer: str = "adamw"
    accumulate: int = 1
    clip: str | None = None
    watch: bool = True  # whether the guard is shown the function that computes the loss
    scaler: bool = False
    scheduler: bool = False
    bank: str = "deque"  # what holds the model's memory bank, which is a plain attribute
    bank_length: int = 3


@dataclass(frozen=True)
class Plan:
    """One run. Its ``repr`` is the code that builds it."""

    steps: int = 40
    setup: Setup = Setup()
    options: dict = field(default_factory=dict)  # those that differ from the defaults
    faults: list = field(default_factory=list)  # the first step, how many steps, the micro-batch, the kind
    events: list = field(default_factory=list)  # the step that it precedes, the method and its arguments


def draw_plan(seed):
    draw = random.Random(seed)

    def choices(table):
        drawn = {name: draw.choice(values) for name, values in table.items()}
        return {name: value for name, value in drawn.items() if value != table[name][0]}

    options, setup = choices(OPTIONS), Setup(**choices(SETUPS))
    if "skip_errors" in options:  # which is refused with nothing watched
        setup = replace(setup, watch=True)
    if options.get("repair"):  # which is refused without diagnosis
        options.pop("diagnose", None)
    # A rewind's states are 100 updates apart, so a few runs get as far as the third.
    steps = draw.choice([40] * 12 + [60] * 3 + [220] * ("rewind" in options))

    def fault():
        kinds = DATA_FAULTS + [kind for kind in ("error", "error", "spike") if NEEDS[kind] in options]
        length = draw.choice([1] * 7 + [2, 4, 13])
        return draw.randrange(steps), length, draw.randrange(setup.accumulate), draw.choice(kinds)

    def events(kinds, most):
        return [(draw.randrange(steps), *draw.choice(kinds)) for _ in range(draw.randint(0, most))]

    faults = [fault() for _ in range(draw.randint(0, 4))]
    if draw.random() < 0.6:  # so frequent that a remedy is due
        at, kind = draw.randrange(setup.accumulate), draw.choice(["input", "input", "loss", "nan"])
        faults += [(step, 1, at, kind) for step in range(steps) if draw.random() < 0.7][:30]
    # Without a way back the first fault in the state ends the run, so those runs get fewer.
    can_go_back = "rollback_every" in options or "rewind" in options
    state_faults = STATE_FAULTS + [("wreck",)] * (NEEDS["wreck"] in options)
    every_event = events(CHANGES, 6) + events(ASIDES, 5) + events(state_faults, 3 if can_go_back else 1)
    return Plan(steps, setup, options, faults, sorted(every_event, key=lambda event: event[0]))


def simplest(plan, fails):
    """Leave out of a plan, one at a time, all that ``fails(plan)`` stays true without."""
    at = 0
    while at < len(candidates := _one_simpler(plan)):
        if fails(candidates[at]):
            plan = candidates[at]
        else:
            at += 1
    return plan


def _one_simpler(plan):
    def without_each(items):
        return [items[:at] + items[at + 1 :] for at in range(len(items))]

    kinds = [kind for *_, kind in plan.faults] + [name for _, name, *_ in plan.events]
    needed = {NEEDS.get(kind) for kind in kinds}
    options = [dict(each) for each in without_each(list(plan.options.items()))]
    setups = [replace(plan.setup, **{each.name: each.default}) for each in fields(Setup)]
    return [
        *(replace(plan, faults=each) for each in without_each(plan.faults)),
        *(replace(plan, events=each) for each in without_each(plan.events)),
        *(replace(plan, options=each) for each in options if needed <= {None, *each}),
        *(replace(plan, setup=each) for each in setups if each != plan.setup),
    ]
