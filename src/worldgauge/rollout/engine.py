"""One filtering pass over a block of episodes, and from it every rollout that starts in them."""

from collections import deque
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

import numpy as np

from worldgauge.models import heads
from worldgauge.models.protocol import Prediction, State
from worldgauge.rollout.blocks import Block
from worldgauge.rollout.runner import Runner


@dataclass(frozen=True)
class Schedule:
    """Where rollouts start and how they are batched. All in the model's steps."""

    horizon: int
    context: int = 1
    stride: int = 1
    particles: int = 1
    batch: int = 4096
    """The most rows in one call of the model, particles included."""

    def is_start(self, time: np.ndarray) -> np.ndarray:
        return (time >= self.context - 1) & ((time - self.context + 1) % self.stride == 0)

    def covers(self, time: np.ndarray) -> np.ndarray:
        """[..., horizon]: whether the transition that leaves `time` is step k of some rollout."""
        return self.is_start(time[..., None] - np.arange(self.horizon))

    def starts(self, lengths: np.ndarray) -> np.ndarray:
        """How many rollouts start in episodes of these lengths."""
        return np.maximum(0, -(-(lengths - self.context + 1) // self.stride))


@dataclass(frozen=True)
class Rollouts:
    """A batch of rollouts, ordered by episode. In a prediction each has its particles in adjacent rows."""

    block: Block
    episode: np.ndarray
    """Counted within the block."""
    time: np.ndarray
    """The last observation that the model saw."""
    length: np.ndarray
    """The steps that each one runs."""
    steps: Iterator[Prediction]
    """Step by step, for the rollouts that are still running. Use it up before asking for the next batch."""
    initial: Prediction = field(default_factory=Prediction)
    """What `observe` said at the start."""
    posterior: Prediction = field(default_factory=Prediction)
    """What it said one step later."""
    latents: np.ndarray | None = None
    """The mean of the posterior latent, by row of the block; filled as far as these rollouts reach."""
    forced: bool = False
    """True for teacher forcing: single steps from every observation that some rollout passes over."""


@dataclass
class _Moment:
    """The episodes that go on past one time step, with their states at it."""

    time: int
    episodes: int
    state: State
    signature: Hashable
    initial: Prediction
    posterior: Prediction = field(default_factory=Prediction)


def roll_out(
    runner: Runner, schedule: Schedule, block: Block, entropy: tuple[int, ...], teacher_forced: bool = False
) -> Iterator[Rollouts]:
    """Filter the block, whose episodes stand longest first, and yield its rollouts as batches fill up.

    Each batch has a seed of its own, so teacher forcing does not change the draws of the other rollouts.
    """
    return _Pass(runner, schedule, block, entropy).run(teacher_forced)


class _Pass:
    def __init__(self, runner: Runner, schedule: Schedule, block: Block, entropy: tuple[int, ...]) -> None:
        self.runner, self.schedule, self.block, self.entropy = runner, schedule, block, entropy
        self.latents: np.ndarray | None = None

    def run(self, teacher_forced: bool) -> Iterator[Rollouts]:
        runner, block, schedule = self.runner, self.block, self.schedule
        starts: deque[_Moment] = deque()
        forced: deque[_Moment] = deque()
        state = None
        for time in range(block.lengths[0] + 1):
            state, posterior = self._observe(state, time)
            if starts and starts[-1].time == time - 1:
                starts[-1].posterior = posterior
            going_on = int((block.lengths > time).sum())
            if not going_on:
                break
            rows = np.arange(going_on * schedule.particles)
            covered = schedule.covers(np.array(time))
            if covered[0]:
                # Of the start itself, checks need only what is small.
                initial = Prediction(value=posterior.value, policy=posterior.policy)
                starts.append(self._moment(time, going_on, state, heads.take(initial, rows)))
            if teacher_forced and covered.any():
                forced.append(self._moment(time, going_on, state, Prediction()))
            state = runner.select(state, rows)
            # A rollout waits until the filter has passed its end, whose latents it is compared with.
            yield from self._drain(starts, time - (1 if self.latents is None else schedule.horizon), False)
            yield from self._drain(forced, time - 1, True)
        yield from self._drain(starts, None, False)
        yield from self._drain(forced, None, True)

    def _observe(self, state: State, time: int) -> tuple[State, Prediction]:
        block, particles = self.block, self.schedule.particles
        rows = block.first[block.lengths >= time] + time
        repeated = np.repeat(rows, particles)
        self.runner.place = f"at observation {time} of {self._named(np.arange(len(rows)))}"
        action = block.action[repeated - 1] if time else None
        state, posterior = self.runner.observe(
            state, action, block.obs(repeated), self.runner.seeded(*self.entropy, time)
        )
        if posterior.latent is not None:
            mean = heads.mean_of(posterior.latent).reshape(len(rows), particles, -1)
            if self.latents is None:
                self.latents = np.full(
                    (len(block.action), mean.shape[-1]), np.nan, np.result_type(mean, np.float32)
                )
            self.latents[rows] = mean.mean(1)
        return state, posterior

    def _moment(self, time: int, episodes: int, state: State, initial: Prediction) -> _Moment:
        kept = self.runner.select(state, np.arange(episodes * self.schedule.particles))
        return _Moment(time, episodes, kept, self.runner.signature(kept), initial)

    def _drain(self, waiting: deque[_Moment], ready: int | None, forced: bool) -> Iterator[Rollouts]:
        """Roll out each full batch of the moments up to time `ready`. With None, all that are left."""
        room = max(1, self.schedule.batch // self.schedule.particles)
        while waiting:
            first = waiting[0]
            if (
                ready is not None
                and first.episodes * len(waiting) < room
                and first.signature == waiting[-1].signature
            ):
                return
            count, episodes = 0, 0
            for moment in waiting:
                if count and (episodes + moment.episodes > room or moment.signature != first.signature):
                    break
                if ready is not None and moment.time > ready:
                    return
                count, episodes = count + 1, episodes + moment.episodes
            else:
                if ready is not None:
                    return
            yield self._roll([waiting.popleft() for _ in range(count)], forced)

    def _roll(self, moments: list[_Moment], forced: bool) -> Rollouts:
        runner, block, particles = self.runner, self.block, self.schedule.particles
        episode = np.concatenate([np.arange(moment.episodes) for moment in moments])
        time = np.repeat([moment.time for moment in moments], [moment.episodes for moment in moments])
        order = np.argsort(episode, kind="stable")
        episode, time = episode[order], time[order]
        rows = (order[:, None] * particles + np.arange(particles)).ravel()
        horizon = 1 if forced else self.schedule.horizon
        length = np.minimum(horizon, block.lengths[episode] - time)
        taken = (block.first[episode] + time)[:, None] + np.minimum(np.arange(horizon), length[:, None] - 1)
        actions = block.action[np.repeat(taken, particles, axis=0)]
        state = runner.select(runner.join([moment.state for moment in moments]), rows)
        runner.place = (
            f"in the rollouts from observations {time.min()} to {time.max()} of {self._named(episode)}"
        )
        rng = runner.seeded(*self.entropy, moments[0].time, 1 + forced)
        if forced:
            steps = iter([runner.imagine(state, actions[:, 0], rng)[1]])
            return Rollouts(block, episode, time, length, steps, latents=self.latents, forced=True)
        return Rollouts(
            block,
            episode,
            time,
            length,
            runner.unroll(state, actions, rng, np.repeat(length, particles)),
            heads.take(heads.join([moment.initial for moment in moments]), rows),
            heads.take(heads.join([moment.posterior for moment in moments]), rows),
            self.latents,
        )

    def _named(self, episode: np.ndarray) -> str:
        count = int(episode.max()) + 1
        first = f"episode {self.block.indices[0]}"
        return first if count == 1 else f"a batch of {count} episodes that starts with {first}"
