"""The VAE, the MDN-RNN and the controller."""

import gymnasium
import numpy as np
import pytest
from scipy import stats

import worldgauge as wg
from worldgauge import zoo
from worldgauge.errors import WorldgaugeError
from worldgauge.planning import OwnPolicy, play

torch = pytest.importorskip("torch")
pytest.importorskip("safetensors")
pytest.importorskip("cmaes")

from worldgauge.zoo.mdn_rnn import dream_scores, with_new_controller  # noqa: E402
from worldgauge.zoo.mdn_rnn.dream import dream_returns  # noqa: E402
from worldgauge.zoo.mdn_rnn.model import NextCode, State  # noqa: E402


class Signal(gymnasium.Env):
    """A lamp shows left or right at random. The action that matches it earns 1, and the other ends the game."""

    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, pixels=False):
        self.pixels = pixels
        frames = gymnasium.spaces.Box(0, 255, (12, 20, 3), np.uint8)
        self.observation_space = frames if pixels else gymnasium.spaces.Box(-1, 1, (1,))

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return self._shown(), {}

    def step(self, action):
        right = action == self.side
        return self._shown(), float(right), not right, False, {}

    def _shown(self):
        self.side = self.np_random.integers(2)
        if not self.pixels:
            return np.array([2 * self.side - 1], np.float32)
        frame = np.zeros((12, 20, 3), np.uint8)
        frame[:, 10 * self.side : 10 * self.side + 10, 0] = 255
        return frame


def tiny(env, **arguments):
    return zoo.train("mdn-rnn", env, preset="tiny", **arguments)


@pytest.fixture(scope="module", params=[False, True], ids=["vector", "pixels"])
def trained(request):
    def env():
        return Signal(request.param)

    steps = {
        "vision_steps": 150,
        "vision_rate": 0.01,
        "memory_steps": 250,
        "generations": 12,
        "population": 16,
        "dreams": 8,
    }
    return env, tiny(
        env, episodes=150, rounds=1, hidden=16, memory_batch=32, window=3, learning_rate=0.01, **steps
    )


def random_code(rows):
    generator = torch.Generator().manual_seed(0)
    logits, mean, spread = torch.randn(3, 1, 4, 2, generator=generator).expand(3, rows, 4, 2)
    return NextCode(logits, 3 * mean, spread.exp() / 2)


def test_the_mixture_agrees_with_pytorchs():
    code, z = random_code(50), torch.linspace(-9, 9, 100).reshape(50, 2)
    logits, mean, std = (part.movedim(-2, -1) for part in code)
    kinds = torch.distributions
    theirs = kinds.MixtureSameFamily(kinds.Categorical(logits=logits), kinds.Normal(mean, std)).log_prob(z)
    torch.testing.assert_close(code.log_prob(z), theirs)
    torch.testing.assert_close(wg.metrics.nll(code.head(), z), -theirs.sum(-1), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("temperature", [0.1, 1, 2])
def test_draws_follow_the_tempered_mixture(temperature):
    code, rng = random_code(4000), np.random.default_rng(0)
    noise = (torch.tensor(values).float() for values in (rng.random((4000, 2)), rng.normal(size=(4000, 2))))
    drawn = code.tempered(temperature).draw(*noise)[:, 1].numpy()
    logits, mean, std = (part[0, :, 1].double().numpy() for part in code)
    weights = np.exp(logits / temperature) / np.exp(logits / temperature).sum()
    test = stats.kstest(drawn, lambda x: stats.norm.cdf(x[:, None], mean, std * temperature**0.5) @ weights)
    assert test.pvalue > 0.01


def test_stepping_gives_the_states_that_training_saw():
    model = tiny("Pendulum-v1", generations=0)
    z, action = torch.randn(2, 5, 4), torch.randn(2, 5, 1)
    state = model.first_state(z[:, 0])
    for step in range(5):
        state = State(z[:, (step + 1) % 5], *model.memory.remember(state, action[:, step]))
    torch.testing.assert_close(state.h, model.memory.lstm(torch.cat([z, action], -1))[0][:, -1])


def test_a_dream_weights_rewards_by_survival():
    model = tiny("CartPole-v1", frame_skip=2)
    with torch.no_grad():
        model.memory.outcome[-1].weight.zero_()
        model.memory.outcome[-1].bias.zero_()  # the mean reward, and an even chance of ending
        returns = dream_returns(model, model.controller[None], model.first_state(torch.zeros(3, 4)), 3, 1.0)
    assert returns.tolist() == [[2 + 1 + 0.5] * 3]
    assert dream_scores(model, wg.collect("CartPole-v1", 4), 2).tolist() == [2 + 1] * 4


def test_a_controller_from_the_dream_wins_the_real_game(trained):
    env, model = trained
    assert play(model, env, OwnPolicy(), seeds=range(10), max_steps=20).returns.mean() > 18
    assert play(model, env, None, seeds=range(10), max_steps=20).returns.mean() < 3


def test_the_checks_take_it_as_it_is(trained):
    env, model = trained
    report = wg.evaluate(model, data=wg.collect(env, 60), checks=["prediction", "latent"], horizon=2)
    assert report.measure("reward/mse", step=1).value < 0.02
    assert "posterior-collapse" not in [finding.code for finding in report.findings]


def test_a_new_controller_leaves_the_model_alone(trained):
    env, model = trained
    before = model.controller.clone()
    other = with_new_controller(model, wg.collect(env, 20), temperature=0.5)
    assert torch.equal(model.controller, before)
    assert not torch.equal(other.controller, before)
    assert (model.config.temperature, other.config.temperature) == (1, 0.5)
    assert play(other, env, OwnPolicy(), seeds=range(10), max_steps=20).returns.mean() > 18


def test_without_rewards_there_is_no_reward_head_and_no_controller():
    data = wg.Episodes([wg.Episode(e.obs, e.action) for e in wg.collect("Pendulum-v1", 2, max_steps=20)])
    model = tiny(None, data=data)
    state, _ = model.observe(None, None, data[0].obs[:1], None)
    _, prior = model.imagine(state, data[0].action[:1], None)
    assert [name for name, _ in prior.heads()] == ["obs", "terminated", "latent", "features"]
    with pytest.raises(WorldgaugeError, match="no controller"):
        with_new_controller(model, data, temperature=1)


@pytest.mark.parametrize("env", ["Pendulum-v1", "Blackjack-v1"])
def test_it_follows_the_protocol_with_a_frame_skip(env):
    model = tiny(env, frame_skip=2)
    assert "sound" in str(wg.check_model(model, data=wg.collect(env, 40, max_steps=8)))
    assert np.isfinite(play(model, env, OwnPolicy(), seeds=range(2), max_steps=6).returns).all()
