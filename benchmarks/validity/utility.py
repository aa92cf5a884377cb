"""Exact reward, termination, value and policy heads, and the same with one of them spoiled."""

from dataclasses import replace
from functools import cache, partial

import gymnasium as gym
import numpy as np

import worldgauge as wg
from benchmarks.validity.case import Case
from tests.simulators import WORLDS, LinearEnv, cartpole, linear, model_of, pendulum
from tests.worlds import NOISE, A, B


class Agent:
    """Exact dynamics with a value and a policy. A fault changes one head: `value=lambda value: -value`."""

    def __init__(self, dynamics, value, policy, discount, faults):
        self.dynamics, self.value, self.policy = dynamics, value, policy
        self.discount, self.faults = discount, faults

    def observe(self, state, action, obs, rng):
        return obs, self.predict(obs)

    def imagine(self, state, action, rng):
        obs, reward, terminated = self.dynamics(state, action, rng)
        state = obs if isinstance(obs, np.ndarray) else obs.sample(rng)
        return state, self.predict(state, obs=obs, reward=reward, terminated=terminated)

    def predict(self, state, **heads):
        exact = wg.Prediction(value=self.value(state), policy=self.policy(state), **heads)
        spoiled = {name: self.faults[name](head) for name, head in exact.heads() if name in self.faults}
        return replace(exact, **spoiled)


def balance(obs):
    return (obs @ [0.1, 0.5, 10, 2] > 0).astype(int)


def cartpole_agent(**faults):
    """Its policy never drops the pole, so wherever it plays its value is that of an endless run."""
    return Agent(
        lambda obs, action, rng: cartpole(obs, action),
        lambda obs: np.full(len(obs), 100.0),
        lambda obs: wg.Categorical(logits=20 * np.eye(2)[balance(obs)]),
        0.99,
        faults,
    )


def swing_up(obs):
    angle, speed = np.arctan2(obs[:, 1], obs[:, 0]), obs[:, 2]
    energy = speed**2 / 2 + 15 * (obs[:, 0] - 1)
    return np.clip(np.where(obs[:, 0] > 0.85, -10 * angle - 2 * speed, -energy * speed), -2, 2)[:, None]


def pendulum_agent(**faults):
    def value(obs):
        total = 0
        for step in range(16):
            obs, reward, _ = pendulum(obs, swing_up(obs))
            total += 0.75**step * reward
        return total

    return Agent(lambda obs, action, rng: pendulum(obs, action), value, swing_up, 0.75, faults)


def linear_agent(**faults):
    """A regulator gentle enough to stay inside the action's bounds, with its value in closed form."""
    discount, cost = 0.9, np.array([[1, 0, -1], [0, 1, 0], [-1, 0, 1.0]])
    a, b = np.block([[A, np.zeros((2, 1))], [0, 0, 1]]), np.vstack([B, [[0]]])
    to_go = cost
    for _ in range(200):
        gain = -np.linalg.solve(5 + discount * b.T @ to_go @ b, discount * b.T @ to_go @ a)
        to_go = cost + 5 * gain.T @ gain + discount * (a + b @ gain).T @ to_go @ (a + b @ gain)
    for _ in range(200):  # the world does not charge for actions
        to_go = cost + discount * (a + b @ gain).T @ to_go @ (a + b @ gain)
    noise = discount / (1 - discount) * np.sum(np.square(NOISE) * np.diag(to_go)[:2])

    def lifted(obs):
        return np.hstack([obs, np.ones((len(obs), 1))])

    return Agent(
        lambda obs, action, rng: linear(obs, action),
        lambda obs: -(lifted(obs) @ to_go * lifted(obs)).sum(1) - noise,
        lambda obs: lifted(obs) @ gain.T,
        discount,
        faults,
    )


@cache
def solved(env, discount):
    """The transition table of a toy-text world, [states, actions, outcomes, 4], and its optimal Q."""
    rules = gym.make(env).unwrapped.P
    table = np.array([[(rules[s][a] * 3)[:3] for a in rules[s]] for s in rules], float)
    chance, following, reward, ended = np.moveaxis(table, -1, 0)
    chance /= chance.sum(-1, keepdims=True)
    q = np.zeros(chance.shape[:2])
    for _ in range(500):
        q = (chance * (reward + discount * (1 - ended) * q.max(1)[following.astype(int)])).sum(-1)
    return table, q


def tabular_agent(env, discount=0.95, **faults):
    """The optimal agent. It draws each outcome, so its forecast is the mixture of its particles."""
    table, q = solved(env, discount)

    def dynamics(obs, action, rng):
        outcomes = table[obs, action]
        drawn = (outcomes[..., 0].cumsum(1) < rng.random((len(obs), 1))).sum(1).clip(0, 2)
        _, following, reward, ended = outcomes[np.arange(len(obs)), drawn].T
        return following.astype(int), reward, ended

    return Agent(dynamics, lambda obs: q.max(1)[obs], lambda obs: q.argmax(1)[obs], discount, faults)


class Hazard(LinearEnv):
    """Noisy rewards, and endings that come by chance, more often far from the centre."""

    def step(self, action):
        chance = hazard_of(self.state[None])[0]
        obs, reward, _, truncated = super().step(action)[:4]
        return obs, reward + 3 * self.np_random.normal(), self.np_random.random() < chance, truncated, {}


def hazard_of(obs):
    return 0.02 + 0.2 * np.tanh(np.square(obs).sum(1) / 4)


def hazard(obs, action):
    return *linear(obs, action)[:2], hazard_of(obs)


class Spring(gym.Env):
    """It settles from starts of very unequal size, so a few episodes hold most of the reward."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (1,), np.float64)
    action_space = gym.spaces.Box(-1, 1, (1,), np.float64)

    def __init__(self, bonus=0.0):
        self.bonus = bonus

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.steps = self.np_random.normal(0, 1.5, (1, 1)), 0
        return self.x[0], {}

    def step(self, action):
        self.x, reward, _ = spring(self.x, action[None])
        self.steps += 1
        return self.x[0], self.bonus + reward[0], False, self.steps >= 20, {}


def spring(obs, action):
    following = 0.9 * obs + 0.3 * np.clip(action, -1, 1)
    return following, -np.square(following[:, 0]), np.zeros(len(obs))


def settle(obs):
    return np.clip(-3 * obs, -1, 1)


def settled_value(obs):
    total = 0
    for step in range(15):
        obs, reward, _ = spring(obs, settle(obs))
        total += 0.9**step * reward
    return total


def spring_agent(**faults):
    return Agent(lambda obs, action, rng: spring(obs, action), settled_value, settle, 0.9, faults)


def spring_step(**faults):
    """The same agent as one function, so that `observe` fills no head."""
    agent = spring_agent(**faults)
    model = wg.from_step(lambda obs, action: agent.imagine(obs, action, None)[1])
    model.discount = agent.discount
    return model


def spring_critic(**faults):
    """It has no policy head to say whose value it is."""
    return spring_agent(policy=lambda head: None, **faults)


def short_mountain():
    return gym.make("MountainCarContinuous-v0", max_episode_steps=200)


def rock(obs):
    return np.sign(obs[1:] + 1e-9)


def case(name, env, model, expected=None, *, offline=False, **settings):
    """`offline` plays the episodes beforehand, and gives the check no environment."""

    def run(seed):
        given = {"env": env, **settings}
        if offline:
            given["data"] = wg.collect(given.pop("env"), policy=given.pop("policy", None), seed=seed)
        return wg.evaluate(model(), checks="utility", horizon=8, seed=seed, **given)

    return Case(f"{name}, recorded" if offline else name, run, expected)


def dynamics_case(world, fault, expected, policy=None, **faults):
    env, dynamics = {**WORLDS, "hazard": (Hazard, hazard), "spring": (Spring, spring)}[world]
    env = short_mountain if world == "mountain car" else env
    return case(
        f"{world}: {fault}", env, lambda: model_of(dynamics, **faults), expected, offline=True, policy=policy
    )


def one(policy):
    """For one observation, as `wg.collect` calls it."""
    return lambda obs: policy(np.asarray(obs)[None])[0]


def opposite(head):
    return wg.Categorical(probs=head.probs[:, ::-1])


LAKE, TAXI = "FrozenLake-v1", next(name for name in gym.registry if name.startswith("Taxi"))
AGENTS = {
    "cartpole": ("CartPole-v1", cartpole_agent),
    "pendulum": ("Pendulum-v1", pendulum_agent),
    "noisy linear": (LinearEnv, linear_agent),
    "spring": (Spring, spring_agent),
    "spring, from_step": (Spring, spring_step),
    "spring, no policy head": (Spring, spring_critic),
    "slippery lake": (LAKE, lambda **faults: tabular_agent(LAKE, **faults)),
    "taxi": (TAXI, lambda **faults: tabular_agent(TAXI, **faults)),
}


def agent_case(world, fault, expected, offline=False, player=None, **faults):
    env, agent = AGENTS[world]
    return case(f"{world}: {fault}", env, lambda: agent(**faults), expected, offline=offline, policy=player)


def regulate(obs):
    return -obs[:1]


CASES = [
    *(dynamics_case(world, "exact dynamics", None) for world in (*WORLDS, "hazard")),
    dynamics_case("hazard", "exact dynamics, closed loop", None, regulate),
    dynamics_case("mountain car", "exact dynamics, reaching the goal", None, rock),
    dynamics_case("cartpole", "reward 2% high", None, reward=lambda reward: 1.02 * reward),
    *(agent_case(world, "exact agent", None) for world in AGENTS),
    agent_case("noisy linear", "exact agent, random actions", None, offline=True),
    agent_case("noisy linear", "exact agent, its own actions", None, True, one(linear_agent().policy)),
    dynamics_case("pendulum", "reward halved", "wrong-reward", reward=lambda reward: reward / 2),
    dynamics_case("cartpole", "reward zero", "wrong-reward", reward=np.zeros_like),
    dynamics_case("noisy linear", "reward negated", "wrong-reward", reward=np.negative),
    dynamics_case("mountain car", "goal unpaid", "wrong-reward", rock, reward=lambda r: np.minimum(r, 0)),
    dynamics_case("spring", "reward halved", "wrong-reward", reward=lambda reward: reward / 2),
    *(
        case(
            f"spring with a bonus of 100: {fault}",
            partial(Spring, 100.0),
            partial(model_of, spring, reward=reward),
            expected,
            offline=True,
        )
        for fault, reward, expected in (
            ("bonus 2% high", lambda reward: 102 + reward, None),
            ("cost left out", lambda reward: 100 + 0 * reward, "wrong-reward"),
        )
    ),
    dynamics_case("cartpole", "never ends", "wrong-termination", terminated=np.zeros_like),
    dynamics_case("mountain car", "never ends", "wrong-termination", rock, terminated=np.zeros_like),
    dynamics_case("hazard", "never ends", "wrong-termination", terminated=np.zeros_like),
    dynamics_case("pendulum", "ends one step in ten", "wrong-termination", terminated=lambda p: p + 0.1),
    dynamics_case("hazard", "chance of going on", "wrong-termination", terminated=lambda p: 1 - p),
    agent_case("cartpole", "value halved", "wrong-value", value=lambda value: value / 2),
    agent_case("pendulum", "value negated", "wrong-value", value=np.negative),
    agent_case("noisy linear", "value doubled", "wrong-value", value=lambda value: 2 * value),
    agent_case("taxi", "value 5 too high", "wrong-value", value=lambda value: value + 5),
    agent_case("spring, from_step", "value doubled", "wrong-value", value=lambda value: 2 * value),
    agent_case(
        "spring, no policy head", "value 10 too high", "wrong-value", False, settle, value=lambda v: v + 10
    ),
    agent_case("cartpole", "policy reversed", "wrong-policy", policy=opposite),
    agent_case("pendulum", "policy reversed", "wrong-policy", policy=np.negative),
    agent_case("pendulum", "policy idle", "wrong-policy", policy=np.zeros_like),
    agent_case("spring", "policy idle", "wrong-policy", policy=np.zeros_like),
    agent_case("spring, from_step", "policy reversed", "wrong-policy", policy=np.negative),
    agent_case("cartpole", "policy uniform", "wrong-policy", policy=lambda head: head.map(np.zeros_like)),
    agent_case("noisy linear", "policy reversed", "wrong-policy", policy=lambda action: -3 * action),
    agent_case("cartpole", "policy reversed", "wrong-policy", True, one(balance), policy=opposite),
    agent_case("pendulum", "policy reversed", "wrong-policy", True, one(swing_up), policy=np.negative),
    agent_case(
        "noisy linear", "policy idle", "wrong-policy", True, one(linear_agent().policy), policy=np.zeros_like
    ),
]
