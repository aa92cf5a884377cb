"""Small worlds whose right answers are known, and models of them with faults to plant."""

import numpy as np

import worldgauge as wg

A = np.array([[0.9, 0.2], [-0.2, 0.9]])
B = np.array([[0.0], [0.5]])
NOISE = 0.2


def linear_episodes(
    seed, count=30, steps=40, noise=NOISE, obs_noise=0.0, a=A, b=B, policy=None, ends=None, **tags
):
    """x' = A x + B u + noise, seen through `obs_noise`. Actions are random unless `policy(x, rng)` is given."""
    rng = np.random.default_rng(seed)
    x = [rng.normal(size=(count, len(a)))]
    actions = rng.normal(size=(steps, count, b.shape[1]))
    for t in range(steps):
        actions[t] = policy(x[-1], rng) if policy else actions[t]
        x.append(x[-1] @ a.T + actions[t] @ b.T + noise * rng.normal(size=x[-1].shape))
    x = np.array(x)
    obs = x + obs_noise * rng.normal(size=x.shape)
    episodes = []
    for e in range(count):
        ended = np.flatnonzero(ends(x[1:, e])) if ends else []
        n = ended[0] + 1 if len(ended) else steps
        reward = x[1 : n + 1, e, 0]
        episodes.append(
            wg.Episode(obs[: n + 1, e], actions[:n, e], reward, len(ended) > 0, state=x[: n + 1, e], **tags)
        )
    return wg.Episodes(episodes, open_loop=policy is None)


def linear_model(a=A, b=B, std=NOISE, offset=0.0, sample=True):
    """Exact by default. With `std=None` it gives point forecasts."""

    def step(obs, action):
        mean = obs @ a.T + action @ b.T + offset
        return mean if std is None else wg.Normal(mean, std=std)

    return wg.from_step(step, sample=sample)


class Kalman:
    """The exact filter of `linear_episodes`: its latent is the belief over x, with a full covariance."""

    def __init__(self, obs_noise, noise=NOISE, a=A, b=B, decode_draws=True):
        self.a, self.b, self.decode_draws = a, b, decode_draws
        self.q, self.r = noise**2 * np.eye(len(a)), obs_noise**2 * np.eye(len(a))

    def predict(self, state, action):
        mean, cov = state
        return mean @ self.a.T + action @ self.b.T, self.a @ cov @ self.a.T + self.q

    def observe(self, state, action, obs, rng):
        if state is None:
            mean, cov = np.zeros_like(obs), np.tile(np.eye(obs.shape[1]), (len(obs), 1, 1))
        else:
            mean, cov = self.predict(state, action)
        gain = cov @ np.linalg.inv(cov + self.r)
        mean, cov = mean + np.einsum("bij,bj->bi", gain, obs - mean), cov - gain @ cov
        latent = wg.MultivariateNormal(mean, cov=(cov + cov.swapaxes(1, 2)) / 2)
        decoded = wg.Normal(latent.sample(rng) if self.decode_draws else mean, var=np.diag(self.r))
        return (mean, cov), wg.Prediction(obs=decoded, latent=latent)

    def imagine(self, state, action, rng):
        mean, cov = self.predict(state, action)
        cov = (cov + cov.swapaxes(1, 2)) / 2
        obs, latent = wg.MultivariateNormal(mean, cov=cov + self.r), wg.MultivariateNormal(mean, cov=cov)
        return (mean, cov), wg.Prediction(obs=obs, latent=latent)


class Encoder:
    """A model with no decoder: it embeds an observation, and predicts the next embedding."""

    def __init__(self, embed=lambda obs: obs, predict=lambda z, action: z @ A.T + action @ B.T):
        self.embed, self.predict = embed, predict

    def observe(self, state, action, obs, rng):
        z = self.embed(obs)
        return z, wg.Prediction(latent=z)

    def imagine(self, state, action, rng):
        z = self.predict(state, action)
        return z, wg.Prediction(latent=z)


def codes(report):
    return {finding.code for finding in report.findings}


def verdict(report, code):
    return next(verdict for verdict in report.verdicts if verdict.code == code)
