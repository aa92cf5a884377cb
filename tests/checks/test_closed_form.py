"""Measures against what a linear-Gaussian system gives in closed form, or against SciPy on the same numbers."""

import numpy as np
import pytest
from scipy import stats

import worldgauge as wg
from tests.worlds import NOISE, A, B, Encoder, Kalman, linear_episodes, linear_model

HORIZON = 8


def covariances(steps):
    """Of the state k steps on, given the state now."""
    cov = np.zeros((2, 2))
    return [cov := A @ cov @ A.T + NOISE**2 * np.eye(2) for _ in range(steps)]


@pytest.mark.parametrize("particles", [2, 8])
def test_few_particles_do_not_count_against_an_exact_model(particles):
    data = linear_episodes(0, 600)
    report = wg.evaluate(
        linear_model(), data=data, horizon=HORIZON, particles=particles, checks=["prediction", "calibration"]
    )
    variances = np.array([np.diag(cov) for cov in covariances(HORIZON)])
    assert report.curve("obs/mse").value == pytest.approx(variances.mean(1), rel=0.04)
    assert report.curve("obs/crps").value == pytest.approx(np.sqrt(variances / np.pi).mean(1), rel=0.03)
    assert report.curve("obs/sharpness").value == pytest.approx(np.sqrt(variances.mean(1)), rel=0.02)
    assert report.curve("obs/coverage90").value == pytest.approx([0.9] * HORIZON, abs=0.01)
    assert max(report.curve("obs/miscalibration").value) < 0.01
    assert "bound" in report.curve("obs/nll").note


def test_the_particle_nll_falls_to_the_closed_form_from_above():
    data, entropy = (
        linear_episodes(0, 150),
        [stats.multivariate_normal(cov=cov).entropy() for cov in covariances(3)],
    )
    few, many = (
        wg.evaluate(linear_model(), data=data, horizon=3, particles=n, checks="prediction")
        .curve("obs/nll")
        .value
        for n in (4, 300)
    )
    assert many == pytest.approx(entropy, abs=0.04)
    assert few[0] == pytest.approx(many[0])
    assert few[2] > many[2] + 0.2


def filtered_by_hand(episode, noise):
    """For each transition: the k-step squared errors and NLLs, and the KL."""
    mean, cov, r = np.zeros(2), np.eye(2), noise**2 * np.eye(2)
    for t in range(len(episode) + 1):
        prior = mean, cov
        posterior_cov = np.linalg.inv(np.linalg.inv(cov) + np.linalg.inv(r))
        mean, cov = (
            posterior_cov @ (np.linalg.solve(cov, mean) + np.linalg.solve(r, episode.obs[t])),
            posterior_cov,
        )
        if t:
            ratio, gap = np.linalg.solve(prior[1], cov), mean - prior[0]
            yield (
                "kl",
                1,
                (np.trace(ratio) + gap @ np.linalg.solve(prior[1], gap) - 2 - np.log(np.linalg.det(ratio)))
                / 2,
            )
        ahead = mean, cov
        for k in range(min(HORIZON, len(episode) - t)):
            ahead = A @ ahead[0] + B @ episode.action[t + k], A @ ahead[1] @ A.T + NOISE**2 * np.eye(2)
            yield "mse", k + 1, np.mean((ahead[0] - episode.obs[t + k + 1]) ** 2)
            yield (
                "nll",
                k + 1,
                -stats.multivariate_normal(ahead[0], ahead[1] + r).logpdf(episode.obs[t + k + 1]),
            )
            mean, cov = ahead if k == 0 else (mean, cov)


def test_a_kalman_filter_scores_what_a_plain_loop_gives_at_every_step():
    data = linear_episodes(0, 4, 15, obs_noise=0.3)
    report = wg.evaluate(Kalman(0.3), data=data, horizon=HORIZON, particles=2)
    terms = [term for episode in data for term in filtered_by_hand(episode, 0.3)]
    for name, steps in (("obs/mse", HORIZON), ("obs/nll", HORIZON), ("latent/kl", 1)):
        expected = [
            np.mean([v for n, k, v in terms if name.endswith(n) and k == step])
            for step in range(1, steps + 1)
        ]
        assert report.curve(name).value == pytest.approx(expected, rel=1e-9)


def test_the_elbo_is_a_bound_and_the_objectives_are_not_called_one():
    data = linear_episodes(0, 60, obs_noise=0.3)
    report = wg.evaluate(Kalman(0.3), data=data, horizon=1, beta=0.5, free_bits=50, particles=50)
    nll, kl = report.measure("obs/reconstruction_nll").value, report.measure("latent/kl").value
    assert report.measure("latent/elbo").value == pytest.approx(-nll - kl)
    # The exact posterior makes the bound tight.
    assert report.measure("latent/elbo").value == pytest.approx(-report.measure("obs/nll").value, abs=0.01)
    assert report.measure("latent/beta_objective").value == pytest.approx(nll + 0.5 * kl)
    assert report.measure("latent/free_bits_objective").value == pytest.approx(nll + 25)
    assert "not a bound" in report.curve("latent/beta_objective").note

    wrong = wg.evaluate(Kalman(0.3, a=0.8 * A), data=data, horizon=1)
    assert wrong.measure("latent/elbo").high < -report.measure("obs/nll").value


def test_decoding_the_mean_gives_no_elbo():
    class CarriesADraw(Kalman):
        def observe(self, state, action, obs, rng):
            (_, cov), prediction = super().observe(state, action, obs, rng)
            return (prediction.latent.sample(rng), cov), prediction

    report = wg.evaluate(
        CarriesADraw(0.3, decode_draws=False), data=linear_episodes(0, 5, obs_noise=0.3), horizon=1
    )
    assert "latent/elbo" not in report.meanings
    assert "no ELBO" in report.notes["latent"][0]


def test_the_baselines():
    time = np.arange(12.0)[:, None]
    episodes = [wg.Episode(speed * time, np.zeros(11)) for speed in (1, 2)]
    report = wg.evaluate(
        wg.from_step(lambda obs, action: obs), data=episodes, context=2, horizon=3, checks="prediction"
    )
    assert report.curve("obs/mse", "persistence").value == pytest.approx([2.5, 10, 22.5])
    assert report.curve("obs/mae", "persistence").value == pytest.approx([1.5, 3, 4.5])
    assert report.curve("obs/mse", "constant_velocity").value == (0, 0, 0)
    everything = np.concatenate([time, 2 * time])
    targets = np.concatenate([time[2:], 2 * time[2:]])
    assert report.measure("obs/mse", 1, "mean").value == pytest.approx(
        np.mean((targets - everything.mean()) ** 2)
    )
    assert report.measure("obs/nrmse", 1).value == pytest.approx(np.sqrt(2.5 / everything.var()))
    assert report.measure("obs/bias", 2).value == pytest.approx(-3)


def test_the_linear_baseline_learns_linear_dynamics_and_never_sees_its_own_episode():
    exact = wg.evaluate(linear_model(std=None), data=linear_episodes(0, noise=0), checks="prediction")
    assert exact.measure("obs/mse", 25, "linear").value < 1e-9
    opposite = [*linear_episodes(0, 1, noise=0), *linear_episodes(1, 1, noise=0, b=-B)]
    crossed = wg.evaluate(linear_model(std=None), data=opposite, checks="prediction")
    assert crossed.measure("obs/mse", 1, "linear").value > 0.1


def test_teacher_forcing_is_the_one_step_error_at_the_same_moments():
    data = linear_episodes(0, 3, 20)
    report = wg.evaluate(linear_model(std=None), data=data, horizon=4, stride=6, checks="horizon")
    errors = np.array([((e.obs[:-1] @ A.T + e.action @ B.T - e.obs[1:]) ** 2).mean(1) for e in data])
    assert report.curve("obs/mse", "teacher_forced").value == pytest.approx(
        [errors[:, k::6].mean() for k in range(4)]
    )


def test_the_trusted_horizon_is_where_the_curve_crosses_the_tolerance():
    data = linear_episodes(0)
    report = wg.evaluate(linear_model(std=None), data=data, tolerance=0.4, checks="horizon")
    trusted = report.measure("horizon/trusted")
    assert (
        report.measure("obs/nrmse", trusted.value).value
        < 0.4
        <= report.measure("obs/nrmse", trusted.value + 1).value
    )
    assert trusted.low <= trusted.value <= trusted.high
    short = wg.evaluate(linear_model(std=None), data=data, horizon=2, checks="horizon").curve(
        "horizon/trusted"
    )
    assert (short.value, short.note) == ((2,), "the last step tried")


def test_shrinking_the_latent_lowers_its_raw_error_only():
    data = linear_episodes(0)
    plain = wg.evaluate(Encoder(), data=data)
    small = wg.evaluate(Encoder(lambda obs: obs / 1000, lambda z, a: z @ A.T + a @ B.T / 1000), data=data)
    constant = wg.evaluate(Encoder(lambda obs: 0 * obs + 1, lambda z, a: z), data=data)
    assert plain.measure("latent/mse", 1).value == pytest.approx(NOISE**2, rel=0.1)
    assert small.measure("latent/mse", 5).value == pytest.approx(plain.measure("latent/mse", 5).value / 1e6)
    assert small.measure("latent/nrmse", 5) == pytest.approx(plain.measure("latent/nrmse", 5))
    assert not small.findings
    assert constant.measure("latent/nrmse", 5).value == np.inf
    assert constant.measure("horizon/trusted").value == constant.measure("latent/active_units").value == 0


def test_probes_rank_and_active_units_see_what_the_latent_holds():
    data = linear_episodes(0)
    half = wg.evaluate(
        Encoder(lambda obs: obs[:, [1, 1, 1]] * [1, 2, 0], lambda z, a: z), data=data, checks="latent"
    )
    assert half.measure("latent/effective_rank").value == pytest.approx(1)
    assert half.measure("latent/active_units").value == 2
    assert half.measure("latent/probe_state", dimension=1).value == pytest.approx(1)
    assert half.measure("latent/probe_reward").value < 0.2

    whole = wg.evaluate(Encoder(), data=data, checks="latent")
    states = np.concatenate([episode.obs[1:] for episode in data])
    singular = np.linalg.svd(states - states.mean(0), compute_uv=False)
    assert whole.measure("latent/effective_rank").value == pytest.approx(np.exp(stats.entropy(singular)))
    assert whole.measure("latent/probe_reward").value == pytest.approx(1)


def test_the_kl_of_grouped_categoricals_by_dimension():
    class Grouped:
        def observe(self, state, action, obs, rng):
            return obs, wg.Prediction(
                latent=wg.Categorical(probs=np.tile([[0.9, 0.1], [0.5, 0.5]], (len(obs), 1, 1)))
            )

        def imagine(self, state, action, rng):
            return state, wg.Prediction(latent=wg.Categorical(logits=np.zeros((len(state), 2, 2))))

    report = wg.evaluate(Grouped(), data=linear_episodes(0, 6), checks="latent")
    expected = stats.entropy([0.9, 0.1], [0.5, 0.5])
    assert [report.measure("latent/kl", dimension=d).value for d in (None, 0, 1)] == pytest.approx(
        [expected, expected, 0]
    )
