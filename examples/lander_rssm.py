"""An adapter for a trained RSSM that somebody else wrote.

The model and its data are Nikolai Smolyanskiy's (github.com/nsmoly/LunarLander_RSSM, MIT), with the weights
saved as an .npz of the state dict. With them in the folder $WORLDGAUGE_TEST_DATA/lander:

    worldgauge evaluate examples/lander_rssm.py:epoch280 --data $WORLDGAUGE_TEST_DATA/lander/episodes.npz
"""

import os
from pathlib import Path

import numpy as np
import torch
from torch import nn

import worldgauge as wg

OBS, ACTIONS, HIDDEN, LATENT = 8, 4, 256, 16


def trunk(inputs, *head):
    first = [nn.Linear(inputs, HIDDEN), nn.LayerNorm(HIDDEN), nn.SiLU()]
    second = [nn.Linear(HIDDEN, HIDDEN), nn.LayerNorm(HIDDEN), nn.SiLU()]
    return nn.Sequential(*first, *second, *head)


class LanderRSSM(nn.Module):
    """The state is (h, z). With `sample`, z is drawn; otherwise it is set to its mean, as the author plans."""

    def __init__(self, weights, sample=False):
        super().__init__()
        self.name, self.sample = Path(weights).stem, sample
        self.rssm = nn.ModuleDict(
            {
                "gru": nn.GRUCell(LATENT + ACTIONS, HIDDEN),
                "obs_encoder": trunk(OBS),
                "prior_net": trunk(HIDDEN, nn.Linear(HIDDEN, 2 * LATENT)),
                "post_net": trunk(2 * HIDDEN, nn.Linear(HIDDEN, 2 * LATENT)),
            }
        )
        self.decoder_backbone = trunk(HIDDEN + LATENT)
        self.physics_head = nn.Linear(HIDDEN, 6)
        self.contact_head = nn.Linear(HIDDEN, 2)
        self.done_head = nn.Linear(HIDDEN, 1)
        self.reward_head = trunk(HIDDEN + LATENT, nn.Linear(HIDDEN, 1))
        with np.load(weights) as arrays:
            self.load_state_dict({key: torch.from_numpy(array) for key, array in arrays.items()})

    def observe(self, state, action, obs, rng):
        zeros = obs.new_zeros(len(obs), LATENT + ACTIONS)  # an episode opens with one recurrence on these
        h = self.rssm.gru(zeros) if state is None else self.recur(state, action)
        return self.decode(h, self.rssm.post_net(torch.cat([h, self.rssm.obs_encoder(obs)], -1)))

    def imagine(self, state, action, rng):
        h = self.recur(state, action)
        return self.decode(h, self.rssm.prior_net(h))

    def recur(self, state, action):
        h, z = state
        return self.rssm.gru(torch.cat([z, nn.functional.one_hot(action, ACTIONS)], -1), h)

    def decode(self, h, statistics):
        mean, log_std = statistics.chunk(2, -1)
        std = log_std.clamp(-5, 2).exp()
        z = mean + std * torch.randn_like(std) if self.sample else mean
        features = torch.cat([h, z], -1)
        decoded = self.decoder_backbone(features)
        return (h, z), wg.Prediction(
            obs=torch.cat([self.physics_head(decoded), self.contact_head(decoded).sigmoid()], -1),
            reward=self.reward_head(features)[:, 0],
            terminated=wg.Bernoulli(logits=self.done_head(decoded)[:, 0]),
            latent=wg.Normal(mean, std=std),
            features=features,
        )


def load(checkpoint, sample=False):
    return LanderRSSM(Path(os.environ["WORLDGAUGE_TEST_DATA"], "lander", f"rssm-{checkpoint}.npz"), sample)


def untrained():
    return load("untrained")


def epoch280():
    return load("epoch280")
