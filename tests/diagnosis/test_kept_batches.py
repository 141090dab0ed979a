"""What diagnosis keeps of a step's batches is bounded, and reading samples again disturbs no other read."""

import gc
import os
import socket
import threading

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import nanguard

MIB = 1 << 20


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 1)

    def forward(self, x):
        return self.linear(x[:, :4].log())


def guarded(watched=True):
    gc.collect()  # an earlier test's batches
    net = Net()
    optimizer = torch.optim.SGD(net.parameters(), 0.01)
    guard = nanguard.protect(net, optimizer)

    def loss_of(x):
        return net(x).square().mean()

    return net, optimizer, guard, guard.watch(loss_of) if watched else loss_of


def large_batch():
    return torch.ones(4, MIB)  # 16 MiB


def mib_alive():
    """Of the large batches, and of their clones."""
    tensors = (each for each in gc.get_objects() if type(each) is torch.Tensor and each.shape == (4, MIB))
    return 16 * len({each.data_ptr() for each in tensors})


@pytest.mark.parametrize("watched", [True, False])
@pytest.mark.parametrize(
    ("value", "phase", "guilty"), [(torch.nan, "input", 1), (0.0, "forward", 1), (0.0, "forward", 10)]
)
def test_accumulation_keeps_a_bounded_part_and_the_guilty_micro_batch(watched, value, phase, guilty):
    _, optimizer, guard, loss_of = guarded(watched)
    for step in range(2):  # the first step's batches are cloned, and the second's are not
        for number in range(14):
            x = large_batch()
            if (step, number) == (1, guilty):
                x[2, 0] = value
            loss_of(x).backward()
            if number in (7, 13):
                assert mib_alive() <= 128 + 32  # the latest batch, and its clone or the suspect
        optimizer.step()
        optimizer.zero_grad()
    (incident,) = guard.incidents
    assert (incident.cause.phase, incident.cause.samples) == (phase, (2,))


def test_the_random_state_is_dropped_with_its_batch():
    def states_alive():
        shape = torch.get_rng_state().shape
        return sum(type(each) is torch.Tensor and each.shape == shape for each in gc.get_objects())

    *_, loss_of = guarded()
    before = states_alive()
    for _ in range(30):
        loss_of(large_batch()).backward()
    assert states_alive() - before <= 128 // 16 + 3


def test_a_draw_from_numpy_is_replayed_though_the_first_steps_dropped_their_batches():
    class Shifted(Net):
        def forward(self, x):
            return super().forward(x[:, :4] - np.random.uniform(0, 0.5))

    net = Shifted()
    optimizer = torch.optim.SGD(net.parameters(), 0.01)
    guard = nanguard.protect(net, optimizer)
    for _ in range(2):
        for _ in range(12):
            net(large_batch()).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    x = torch.ones(4, 4)
    x[2, 0] = 0.25
    np.random.seed(4)  # whose first draw takes that value below zero
    net(x).square().mean().backward()
    np.random.seed(7)  # whose first draw does not
    optimizer.step()
    (incident,) = guard.incidents
    assert (incident.cause.phase, incident.cause.samples) == ("forward", (2,))


@pytest.mark.parametrize("watched", [True, False])
def test_forwards_that_lead_to_no_step_keep_a_bounded_part(watched):
    _, optimizer, guard, loss_of = guarded(watched)
    loss_of(torch.ones(4, 4)).backward()
    optimizer.step()
    for _ in range(14):
        x = large_batch()
        optimizer.zero_grad()
        loss_of(x)
    assert mib_alive() <= 128 + 16
    assert not guard.incidents


def test_slices_of_datasets_in_memory_are_all_replayed():
    net, optimizer, guard, _ = guarded()
    loss_of = guard.watch(lambda x: (net.linear.weight * x).square().sum(1).sqrt().mean())
    datasets = [torch.empty(9 * MIB, 4) for _ in range(2)]  # each above the limit
    for step in range(2):
        for number, dataset in enumerate(datasets * 2):
            x = dataset[4 * number : 4 * number + 4].fill_(1)
            if (step, number) == (1, 0):
                x[3] = 0  # which shows only in backward
            loss_of(x).backward()
        optimizer.step()
        optimizer.zero_grad()
    cause = guard.incidents[0].cause
    assert (cause.phase, cause.op, cause.samples) == ("backward", "sqrt", (3,))


ROWS = np.arange(1, 1 + 32 * 4, dtype=np.float32).reshape(32, 4)
ROWS[9, 1] = np.nan


class Rows(Dataset):
    def __init__(self, read):
        self.read = read

    def __len__(self):
        return len(ROWS)

    def __getitem__(self, index):
        return torch.frombuffer(bytearray(self.read(index)), dtype=torch.float32)


def stacked(samples):
    return torch.stack(samples)


def train_on(read):
    _, optimizer, guard, loss_of = guarded()
    seen = []
    loader = guard.watch(DataLoader(Rows(read), 4, num_workers=1, collate_fn=stacked))
    for x in loader:
        seen.append(x.clone())
        loss_of(x).backward()
        optimizer.step()
        optimizer.zero_grad()
    np.testing.assert_array_equal(torch.cat(seen).numpy(), ROWS)
    (incident,) = guard.incidents
    return incident.cause


def test_reading_samples_again_does_not_move_an_open_file(tmp_path):
    ROWS.tofile(tmp_path / "rows")
    with open(tmp_path / "rows", "rb", buffering=0) as file:
        position = [0]  # each process believes that it alone moves the file

        def read(index):
            if position[0] != index:
                file.seek(16 * index)
            position[0] = index + 1
            return file.read(16)

        assert train_on(read).indices == (9,)


def test_reading_samples_again_does_not_use_an_open_connection():
    client, server = socket.socketpair()
    asked = []

    def serve():
        while len(asked) < len(ROWS) and (request := os.read(server.fileno(), 1)):
            asked.append(request[0])
            server.sendall(ROWS[request[0]].tobytes())

    def read(index):
        client.sendall(bytes([index]))
        return client.recv(16)

    with client, server:
        client.settimeout(20)
        thread = threading.Thread(target=serve, daemon=True)
        thread.start()
        cause = train_on(read)
        thread.join()
    assert asked == list(range(len(ROWS)))
    assert (cause.samples, cause.indices) == ((1,), ())
