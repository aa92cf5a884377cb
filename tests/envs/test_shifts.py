import gymnasium
import numpy as np
import pytest

from tests.envs.worlds import Walk, latest
from worldgauge.data.episodes import Episode, Episodes
from worldgauge.envs import shifts
from worldgauge.envs.collecting import collect
from worldgauge.errors import WorldgaugeError


def run(shift, env=None, **setting):
    return list(shift.conditions(env=env, **{"episodes": 2, "max_steps": 40, **setting}))


def pendulum_speed(episode, g=10.0):
    """The closed form of Pendulum's next angular velocity."""
    _, sin, speed = episode.obs[:-1].T
    return np.clip(speed + (1.5 * g * sin + 3 * episode.action[:, 0]) * 0.05, -8, 8)


def frames(shape, dtype=np.uint8):
    return Episodes([Episode({"image": np.full((4, *shape), 100, dtype), "n": np.arange(4)}, [0] * 3)])


@pytest.mark.parametrize("env", ["Pendulum-v1", lambda: gymnasium.make("Pendulum-v1")])
def test_physics_follows_the_closed_form(env):
    usual = collect(env, 2, max_steps=40)
    conditions = run(shifts.physics(g=[12, 15]), env) + run(shifts.physics(g=2, relative=True), env)
    assert [(c.shift, c.label, c.severity) for c in conditions] == [
        ("g", "g=12", 12),
        ("g", "g=15", 15),
        ("g", "g×2", 2),
    ]
    for condition, g in zip(conditions, [12, 15, 20], strict=True):
        episode = condition.inputs[1]
        assert episode.obs[1:, 2] == pytest.approx(pendulum_speed(episode, g), abs=1e-5)
        assert np.array_equal(episode.action, usual[1].action)
        assert condition.truth is condition.inputs
        assert not condition.visible


def test_cartpoles_derived_values_follow():
    (condition,) = run(shifts.physics(masspole=0.5, length=[1.0]), "CartPole-v1")
    episode = condition.inputs[0]
    _, _, angle, speed = episode.obs[:-1].T
    push = (np.where(episode.action, 10, -10) + 0.5 * speed**2 * np.sin(angle)) / 1.5
    turn = (9.8 * np.sin(angle) - np.cos(angle) * push) / (4 / 3 - 0.5 * np.cos(angle) ** 2 / 1.5)
    assert episode.obs[1:, 3] == pytest.approx(speed + 0.02 * turn, abs=1e-5)


def test_mujoco_parameters():
    pytest.importorskip("mujoco")
    hopper = latest("Hopper")
    still = {"policy": lambda obs: np.zeros(3), "max_steps": 2}
    for shift in (
        shifts.physics({"opt.gravity": [5, 20]}),
        shifts.physics(gravity=[[0, 0, -5], [0, 0, -20]]),
    ):
        falls = [np.diff(c.inputs[0].obs[:2, 6])[0] / 0.008 for c in run(shift, hopper, **still)]
        assert falls == pytest.approx([-5, -20], rel=0.05)
    assert len(run(shifts.physics(body_mass=[1.5, 2], relative=True), hopper)) == 2
    with pytest.raises(WorldgaugeError, match="relative=True"):
        run(shifts.physics(body_mass=[2]), hopper)
    (wide,) = run(shifts.start_states(reset_noise_scale=0.1), hopper)
    assert 0.02 < abs(wide.inputs[0].obs[0, 1:]).max() <= 0.1


def test_a_constructor_argument_that_is_no_attribute():
    (firm,) = run(shifts.physics(is_slippery=[False]), "FrozenLake-v1", policy=lambda obs: 2, max_steps=4)
    assert firm.inputs[0].obs.tolist() == [0, 1, 2, 3, 3]


def test_a_parameter_that_matters_only_beside_another():
    pytest.importorskip("Box2D")
    calm, gale = run(shifts.physics(enable_wind=True, wind_power=[5, 15]), latest("LunarLander"))
    assert not np.array_equal(calm.inputs[0].obs, gale.inputs[0].obs)
    with pytest.raises(WorldgaugeError, match="wind_power changes nothing"):
        run(shifts.physics(wind_power=[5]), latest("LunarLander"))


def test_start_states():
    (condition,) = run(shifts.start_states(low=[0.1], high=[0.15]), "CartPole-v1")
    assert all(((e.obs[0] >= 0.1) & (e.obs[0] <= 0.15)).all() for e in condition.inputs)
    assert condition.visible


def test_action_shifts():
    small, large = run(shifts.action_range(0.25, 4), "Pendulum-v1")
    usual = collect("Pendulum-v1", 2, max_steps=40)[1].action
    assert np.array_equal(small.inputs[1].action, usual / 4)
    assert np.array_equal(large.inputs[1].action, np.clip(4 * usual, -2, 2))
    (held,) = run(shifts.held_actions([4]), "Pendulum-v1")
    assert np.array_equal(held.inputs[1].action, usual[::4].repeat(4, axis=0))
    (steered,) = run(shifts.action_range(2), "Pendulum-v1", policy=lambda obs: [0.25])
    assert (steered.inputs[0].action == 0.5).all()
    assert (held.inputs.open_loop, steered.inputs.open_loop) == (True, False)


def test_other_policies_and_data_sets():
    left, random = run(shifts.policy(lambda obs: 0, random=None), "CartPole-v1")
    assert (left.label, left.inputs[0].action.any(), random.inputs.open_loop) == ("policy 1", False, True)
    (given,) = run(shifts.dataset(night=left.inputs), data=random.inputs)
    assert (given.label, given.inputs, given.visible) == ("night", left.inputs, False)
    with pytest.raises(WorldgaugeError, match="keeps the layout"):
        run(shifts.dataset(left.inputs), "Pendulum-v1")


def test_noise_is_in_each_elements_spread_and_leaves_the_truth():
    obs = np.random.default_rng(0).normal(size=(2, 2001, 3)) * [1, 100, 0] + [0, 0, 0.1]
    obs[1, :, 0] += 10
    data = Episodes([Episode(part.copy(), np.zeros(2000)) for part in obs])
    (condition,) = run(shifts.observation_noise(0.5), data=data)
    noise = np.array([e.obs for e in condition.inputs]) - obs
    assert noise.std((0, 1)) == pytest.approx(0.5 * obs.std((0, 1)), rel=0.05, abs=1e-12)
    assert condition.truth is data
    assert np.array_equal(data[0].obs, obs[0])


def test_delay():
    (late,) = run(shifts.delay(2), data=frames((8, 8)))
    assert (late.inputs[0].obs["n"].tolist(), late.truth[0].obs["n"].tolist()) == ([0, 0, 0, 1], [0, 1, 2, 3])


@pytest.mark.parametrize("shape", [(16, 16), (16, 16, 3), (3, 16, 16), (12, 16, 16), (4, 16, 16, 3)])
def test_image_shifts_in_each_layout(shape):
    dim, bright = (c.inputs[0].obs for c in run(shifts.brightness(0.5, 3), data=frames(shape)))
    assert (set(dim["image"].flat), set(bright["image"].flat)) == ({50}, {255})
    assert dim["n"].tolist() == [0, 1, 2, 3]
    (covered,) = run(shifts.occlusion(0.25), data=frames(shape, np.float32))
    image = covered.inputs[0].obs["image"]
    assert (image == 0).mean() == 0.25
    assert (image == image[0]).all()


def test_the_defaults_leave_an_exact_model_exact_or_excused():
    chosen = shifts.default_shifts(env="Pendulum-v1", policy=lambda obs: [0.0])
    assert [s.name for s in chosen] == ["policy", "held actions", "action range", "observation noise"]
    for shift in chosen:
        for condition in run(shift, "Pendulum-v1", policy=lambda obs: [0.0]):
            error = abs(pendulum_speed(condition.inputs[0]) - condition.truth[0].obs[1:, 2]).max()
            assert (error < 1e-5) == condition.visible
    assert [s.name for s in shifts.default_shifts(env="FrozenLake-v1")] == ["held actions"]
    assert [s.name for s in shifts.default_shifts(data=collect("CartPole-v1", 1))] == ["observation noise"]


def test_a_parameter_that_shows_only_under_the_policy_is_accepted():
    (condition,) = run(shifts.physics(max_speed=[6.5]), "Pendulum-v1", policy=lambda o: [2 * np.sign(o[2])])
    assert max(abs(e.obs[:, 2]).max() for e in condition.inputs) == 6.5


@pytest.mark.parametrize(
    ("shift", "env", "message"),
    [
        (lambda: shifts.physics(gravty=[1]), "CartPole-v1", "no parameter 'gravty'. Did you mean 'gravity'"),
        (lambda: shifts.physics(G=[1]), "Pendulum-v1", "Did you mean 'g'"),
        (lambda: shifts.physics(g=[10]), "Pendulum-v1", "Setting g changes nothing"),
        (lambda: shifts.physics(LINK_LENGTH_2=[2]), "Acrobot-v1", "changes nothing"),
        (lambda: shifts.physics(gain=[2], unused=[2]), Walk, "Setting unused changes nothing"),
        (lambda: shifts.physics(is_slippery=False), lambda: gymnasium.make("FrozenLake-v1"), "as an id"),
        (lambda: shifts.physics(g=[1, 2], m=[1]), None, "the same number"),
        (lambda: shifts.physics(g=[1]), None, "Give env="),
        (lambda: shifts.start_states(low=-0.1, hihg=0.1), "CartPole-v1", "Did you mean 'high'"),
        (lambda: shifts.action_range(2), "CartPole-v1", "needs continuous actions"),
        (lambda: shifts.held_actions(1), "CartPole-v1", "changes nothing"),
        (lambda: shifts.brightness(2), "CartPole-v1", "hold images"),
        (lambda: shifts.observation_noise(1), "FrozenLake-v1", "changes nothing"),
        (lambda: shifts.delay(1.5), None, "whole numbers"),
        (lambda: shifts.occlusion(), None, "one or more"),
        (lambda: shifts.dataset("night.npz"), None, "load_episodes"),
    ],
)
def test_mistakes_are_errors_before_anything_is_iterated(shift, env, message):
    with pytest.raises(WorldgaugeError, match=message):
        shift().conditions(env=env, episodes=2, max_steps=20)
