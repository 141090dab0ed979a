"""Data-parallel PPO on CartPole, where one worker's sensor gives a NaN in one minibatch.

torchrun --nproc-per-node 2 --master-addr 127.0.0.1 scripts/examples/ppo_two_workers.py [--unguarded]
"""

import argparse

import gymnasium
import torch
import torch.distributed as dist
from torch import nn
from torch.distributions import Categorical

import nanguard

ROUNDS, ENVIRONMENTS, HORIZON = 24, 8, 64
BAD_ROUND, BAD_RANK = 2, 1


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.actor, self.critic = (
            nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs))
            for outputs in (2, 1)
        )

    def forward(self, batch):
        log_p = self.actor(batch["observation"]).log_softmax(-1).gather(1, batch["action"][:, None])[:, 0]
        ratio = (log_p - batch["log_p"]).exp()
        advantage = (batch["advantage"] - batch["advantage"].mean()) / (batch["advantage"].std() + 1e-8)
        gain = torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
        return (self.critic(batch["observation"])[:, 0] - batch["return"]).square().mean() - gain.mean()


@torch.no_grad()
def collect(agent, environments, observation):
    """One rollout, the observation that follows it, and its mean episode length."""
    rows = []
    for _ in range(HORIZON):
        policy = Categorical(logits=agent.actor(observation))
        action = policy.sample()
        following, _, fell, timed_out, _ = environments.step(action.numpy())
        rows.append((observation, action, policy.log_prob(action), torch.tensor(fell | timed_out)))
        observation = torch.tensor(following)
    observations, actions, log_p, ended = map(torch.stack, zip(*rows, strict=True))
    values = agent.critic(torch.cat([observations, observation[None]]))[..., 0]
    advantages = torch.zeros(HORIZON + 1, ENVIRONMENTS)
    for t in reversed(range(HORIZON)):
        future = 0.98 * ~ended[t] * (values[t + 1] + 0.9 * advantages[t + 1])
        advantages[t] = 0.02 + future - values[t]
    columns = {"observation": observations, "action": actions, "log_p": log_p}
    columns |= {"advantage": advantages[:-1], "return": (advantages + values)[:-1]}
    length = ended.numel() / max(int(ended.sum()), 1)
    return {name: column.flatten(0, 1) for name, column in columns.items()}, observation, length


def main(guarded):
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    torch.manual_seed(rank)
    agent = Agent()
    model = nn.parallel.DistributedDataParallel(agent)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    if guarded:
        nanguard.protect(model, optimizer)
    same_step = {"autoreset_mode": gymnasium.vector.AutoresetMode.SAME_STEP}
    environments = gymnasium.make_vec("CartPole-v1", ENVIRONMENTS, "sync", same_step)
    observation = torch.tensor(environments.reset(seed=100 * rank)[0])
    for index in range(ROUNDS):
        rollout, observation, length = collect(agent, environments, observation)
        if rank == 0 and (index % 4 == 0 or index == ROUNDS - 1):
            print(f"round {index}: mean episode length {length:.0f}", flush=True)
        minibatches = [rows for _ in range(4) for rows in torch.randperm(HORIZON * ENVIRONMENTS).chunk(4)]
        for number, rows in enumerate(minibatches):
            batch = {name: column[rows] for name, column in rollout.items()}
            if (index, rank, number) == (BAD_ROUND, BAD_RANK, 5):
                batch["observation"][17, 2] = torch.nan
            optimizer.zero_grad()
            model(batch).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--unguarded", action="store_true")
    main(guarded=not parser.parse_args().unguarded)
