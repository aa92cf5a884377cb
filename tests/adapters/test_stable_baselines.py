"""An agent given as `policy` plays the episodes that it plays under Stable-Baselines3's own evaluation."""

import json

import gymnasium
import numpy as np
import pytest

import worldgauge as wg

sb3 = pytest.importorskip("stable_baselines3")

from stable_baselines3.common.evaluation import evaluate_policy  # noqa: E402
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize  # noqa: E402

SMALL = {"seed": 0, "device": "cpu"}


def pendulum():
    return gymnasium.make("Pendulum-v1", max_episode_steps=12)


def cartpole():
    return gymnasium.make("CartPole-v1", max_episode_steps=12)


def keyed():
    env = pendulum()
    frame = gymnasium.spaces.Box(0, 255, (36, 36, 3), np.uint8)
    space = gymnasium.spaces.Dict({"state": env.observation_space, "frame": frame})

    def observed(obs):
        return {"state": obs, "frame": np.full(frame.shape, 127 + 100 * obs[:2].repeat([1, 2]), np.uint8)}

    return gymnasium.wrappers.TransformObservation(env, observed, space)


def recurrent():
    contrib = pytest.importorskip("sb3_contrib")
    return contrib.RecurrentPPO("MlpLstmPolicy", pendulum(), seed=0, policy_kwargs={"lstm_hidden_size": 8})


def normalised():
    env = VecNormalize(DummyVecEnv([pendulum]), training=False, norm_reward=False)
    env.obs_rms.mean, env.obs_rms.var = np.array([0.5, -0.5, 2.0]), np.array([0.1, 0.2, 9.0])
    return sb3.PPO("MlpPolicy", env, **SMALL)


AGENTS = {
    "continuous": (pendulum, lambda: sb3.SAC("MlpPolicy", pendulum(), buffer_size=10, **SMALL)),
    "discrete": (cartpole, lambda: sb3.PPO("MlpPolicy", cartpole(), **SMALL)),
    "dict": (keyed, lambda: sb3.A2C("MultiInputPolicy", keyed(), **SMALL)),
    "recurrent": (pendulum, recurrent),
    "normalised": (pendulum, normalised),
}


@pytest.mark.filterwarnings("ignore:Evaluation environment is not wrapped")
@pytest.mark.parametrize("kind", AGENTS)
def test_it_takes_the_librarys_actions(kind):
    env, agent = AGENTS[kind][0], AGENTS[kind][1]()
    for episode in wg.collect(env, 2, policy=agent):
        taken = []
        agent.get_env().seed(episode.seed)
        evaluate_policy(
            agent, agent.get_env(), 1, callback=lambda seen, _, to=taken: to.append(seen["actions"][0])
        )
        np.testing.assert_allclose(episode.action, taken, rtol=1e-4, atol=1e-8)


@pytest.mark.parametrize("name", ["agent", "load"])
def test_from_the_command_line(command, tmp_path, name):
    agent = sb3.PPO("MlpPolicy", cartpole(), **SMALL)
    agent.save(tmp_path / "ppo.zip")
    (tmp_path / "mine.py").write_text(
        "import worldgauge as wg\nfrom stable_baselines3 import PPO\n"
        "model = wg.from_step(lambda obs, action: obs)\n"
        "def load(): return PPO.load('ppo.zip', device='cpu')\nagent = load()\n"
    )
    line = (
        f"evaluate mine.py:model --env CartPole-v1 --policy mine.py:{name} --episodes 3 --checks prediction"
    )
    code, out, err = command(*line.split(), "--json")
    assert code == 0, err
    assert json.loads(out)["data"]["hash"] == wg.collect("CartPole-v1", 3, policy=agent).fingerprint()
