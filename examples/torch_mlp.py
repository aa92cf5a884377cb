"""A plain PyTorch MLP, trained on Pendulum-v1 in a few seconds and then evaluated.

python examples/torch_mlp.py
worldgauge evaluate examples/torch_mlp.py:model --env Pendulum-v1
"""

import numpy as np
import torch
from torch import nn

import worldgauge as wg


class MLP(nn.Module):
    """Gives a Gaussian over the next observation, and the reward."""

    def __init__(self, obs_size=3, action_size=1, width=64):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(obs_size + action_size, width),
            nn.SiLU(),
            nn.Linear(width, width),
            nn.SiLU(),
            nn.Linear(width, 2 * obs_size + 1),
        )

    def forward(self, obs, action):
        output = self.layers(torch.cat([obs, action], -1))
        change, log_std = output[:, :-1].chunk(2, -1)
        next_obs = torch.distributions.Normal(obs + change, log_std.clamp(-7, 2).exp())
        return wg.Prediction(obs=next_obs, reward=output[:, -1])


def train(episodes, steps=3000):
    torch.manual_seed(0)
    columns = zip(*((e.obs[:-1], e.action, e.reward, e.obs[1:]) for e in episodes), strict=True)
    obs, action, reward, next_obs = (torch.tensor(np.concatenate(column)).float() for column in columns)
    net = MLP()
    optimiser = torch.optim.Adam(net.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 1e-2, total_steps=steps)
    for rows in torch.randint(len(obs), (steps, 256)):
        predicted = net(obs[rows], action[rows])
        loss = (predicted.reward - reward[rows]).square().mean() - predicted.obs.log_prob(
            next_obs[rows]
        ).mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()
    return net


def model(steps=3000):
    """The whole adapter is `from_step`: a module of (obs, action) is given tensors on its own device."""
    return wg.from_step(train(wg.collect("Pendulum-v1", 50, seed=1), steps))


if __name__ == "__main__":
    print(wg.evaluate(model(), env="Pendulum-v1"))
