"""Moments at which both the model and the simulator can be given other actions than the recorded ones."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from worldgauge.checks.study import Study
from worldgauge.data.episodes import Episode, Episodes, fields_of
from worldgauge.envs.branching import Brancher, Branches, NotReproducible, Snapshot
from worldgauge.envs.collecting import collect
from worldgauge.envs.spaces import map_obs
from worldgauge.models.protocol import State
from worldgauge.rollout.blocks import Block
from worldgauge.rollout.frame_skip import skip_frames

EPISODES = 30
VECTOR_STEPS = 80_000
FRAME_STEPS = 10_000
"""The simulator steps for all branches. An environment that draws frames is taken to be slower."""
_FRAME_ELEMENTS = 1024
_TRIED_REPLAYS = 3


@dataclass(frozen=True)
class BranchPoints:
    """A batch of starts."""

    episode: np.ndarray
    """Positions in `Branching.episodes`. The episode is the unit of evidence."""
    time: np.ndarray
    """The last observation that the model saw, in its own steps."""
    snapshots: list[Snapshot]
    state: State
    """The model's, with each start's particles in adjacent rows. Copy it with `runner.select` for each use."""


@contextmanager
def branching(
    study: Study,
    *,
    seed: int,
    branches: int,
    horizon: int,
    most_starts: int = 120,
    steps: int | None = None,
) -> Iterator["Branching"]:
    """Pick starts in the study's episodes or, where those do not replay, in new ones.

    It needs `study.world.env` and `study.runner`. It raises NotReproducible, here or at any later branch, where
    the environment cannot be branched; `error.reason` is a sentence for the report.

    Args:
        seed: a constant of the caller's, so that two checks do not share their draws.
        branches, horizon: the runs that the caller will make from each start, and their length in the model's steps.
        most_starts: over all episodes. There are fewer where `steps` does not pay for them.
        steps: the simulator steps that those runs may take in all.
    """
    with Brancher(study.world.env) as brancher:
        yield Branching(study, brancher, seed, branches, horizon, most_starts, steps or step_budget(study))


def step_budget(study: Study) -> int:
    elements = sum(part[0].size for part in fields_of(study.episodes[0].obs).values())
    return FRAME_STEPS if elements >= _FRAME_ELEMENTS else VECTOR_STEPS


class Branching:
    """What `branching` gives. All of it is in the model's steps: where the model skips frames, so does it."""

    def __init__(
        self,
        study: Study,
        brancher: Brancher,
        seed: int,
        branches: int,
        horizon: int,
        most_starts: int,
        steps: int,
    ) -> None:
        self.study, self.brancher = study, brancher
        self._entropy = (study.options.seed, seed)
        self._rng = np.random.default_rng(self._entropy)
        skip, first = study.frame_skip, study.schedule.context - 1
        # Where a branch replays its episode, early starts in many episodes say more than late ones in few.
        affordable = steps / (branches * min(EPISODES, most_starts)) / skip - horizon
        self._last = None if brancher.method == "copy" else first + max(horizon, int(2 * affordable))
        self._starts, self._steps = most_starts, steps / branches
        self._horizon = horizon
        self.fresh = False
        """Whether new episodes were played, because the recorded ones do not replay."""
        assert study.world.recorded is not None
        found = self._replayed(study.world.recorded)
        if found is None:
            self.fresh = True
            found = self._replayed(self._play(study.world.recorded))
        if found is None:
            raise NotReproducible(
                f"No episode of {brancher.name} replays from its seed for the {first + 1} observations "
                "that the model needs."
            )
        episodes, self._snapshots = found
        self.episodes = skip_frames(episodes, skip)
        """Those that hold a start."""
        self.starts = sum(map(len, self._snapshots))

    def points(self, copies: int = 1, particles: int | None = None) -> Iterator[BranchPoints]:
        """Filter the episodes and yield every start, in batches that fit the model `copies` times over.

        The model's generators are seeded again for each call of it here, so seed your own calls after each batch.
        """
        study, runner = self.study, self.study.runner
        assert runner is not None
        particles = particles or study.schedule.particles
        room = max(1, study.schedule.batch // (particles * copies))
        waiting: list[BranchPoints] = []
        for moment in self._moments(particles, room):
            if waiting and (
                sum(len(part.time) for part in waiting) + len(moment.time) > room
                or runner.signature(moment.state) != runner.signature(waiting[0].state)
            ):
                yield self._joined(waiting)
                waiting = []
            waiting.append(moment)
        yield self._joined(waiting)

    def random_actions(self, rng: np.random.Generator, *shape: int) -> np.ndarray:
        """[*shape, ...]: draws from the action space, shaped and typed as the model takes them."""
        specimen = self.study.episodes[0].action
        drawn = self.brancher.actions.sample(rng, int(np.prod(shape)) * self.study.frame_skip)
        return drawn.reshape(*shape, *specimen.shape[1:]).astype(specimen.dtype)

    def run(
        self, snapshot: Snapshot, actions: np.ndarray, noise: int | Sequence[int] | np.ndarray | None
    ) -> Branches:
        """`Brancher.run` in the model's steps, for actions of [branches, steps, ...].

        Give a seed as `noise` for an unbiased sample: where episodes end, a start's place depends on its future.
        """
        skip, (count, steps) = self.study.frame_skip, actions.shape[:2]
        flat = actions.reshape(count, steps * skip, *self.brancher.actions.shape)
        ran = self.brancher.run(snapshot, flat, noise=noise)
        ends = np.s_[:, skip - 1 :: skip]
        # An episode that ends inside a step of the model's has no observation for that step.
        return Branches(
            map_obs(lambda part: part[ends], ran.obs),
            ran.reward.reshape(count, steps, skip).sum(-1),
            ran.terminated[ends],
            ran.truncated[ends],
            ran.lengths // skip,
        )

    def settings(self) -> dict[str, int | str]:
        """For `Outcome.settings`."""
        return {
            "episodes": len(self.episodes),
            "starts": self.starts,
            "played": "new episodes" if self.fresh else "the evaluated episodes",
            "restored_by": self.brancher.method,
        }

    def _replayed(self, recorded: Episodes) -> tuple[Episodes, list[dict[int, Snapshot]]] | None:
        """Episodes in random order until the budget is spent, each with its snapshots by the model's step."""
        skip, first = self.study.frame_skip, self.study.schedule.context - 1
        lengths = recorded.lengths // skip
        usable = [int(i) for i in self._rng.permutation(len(recorded)) if lengths[i] > first]
        if not usable:
            return None
        ends = lengths if self._last is None else np.minimum(lengths, self._last + 1)
        cost = self.brancher.cost((first + ends[usable].mean()) / 2 * skip, self._horizon * skip)
        starts = int(np.clip(self._steps / cost, min(10, self._starts), self._starts))
        wanted = min(EPISODES, starts, len(usable))
        kept: dict[int, dict[int, Snapshot]] = {}
        for tried, index in enumerate(usable[: 2 * wanted]):
            if len(kept) == wanted or (tried == _TRIED_REPLAYS and not kept):
                break
            choices = np.arange(first, ends[index])
            times = np.sort(self._rng.permutation(choices)[: starts // wanted]).tolist()
            try:
                taken = self.brancher.snapshots(
                    recorded[index], [time * skip for time in times], until=(times[-1] + self._horizon) * skip
                )
            except NotReproducible:
                continue
            kept[index] = dict(zip(times, taken, strict=True))
        # Where many fail, those that replay are no fair sample: they may be the ones that ended early.
        if len(kept) < wanted and (len(kept) < 0.9 * wanted or not kept):
            return None
        order = sorted(kept, key=lambda index: -max(kept[index]))
        return recorded[order], [kept[index] for index in order]

    def _play(self, recorded: Episodes) -> Episodes:
        study = self.study
        longest = int(recorded.lengths.max())
        if self._last is not None:
            longest = min(longest, (self._last + self._horizon) * study.frame_skip)
        played = collect(
            study.world.env,
            EPISODES,
            policy=study.world.policy,
            seed=int(self._rng.integers(2**31)),
            max_steps=min(longest, self.brancher.max_steps),
        )
        if mismatch := layout_mismatch(played[0], recorded[0]):
            raise NotReproducible(f"{self.brancher.name} is not the world of the episodes: {mismatch}.")
        return Episodes(
            (like(episode, recorded[0]) for episode in played),
            played.open_loop,
            names=recorded.names,
            angles=recorded.angles,
        )

    def _moments(self, particles: int, room: int) -> Iterator[BranchPoints]:
        runner = self.study.runner
        assert runner is not None
        size = min(room, max(1, len(self.study.blocks[0])))
        for begin in range(0, len(self.episodes), size):
            indices = np.arange(begin, min(begin + size, len(self.episodes)))
            block = Block(self.episodes, indices)
            last = np.array([max(self._snapshots[index]) for index in indices])
            state, running = None, len(indices)
            for time in range(last[0] + 1):
                if (going_on := int((last >= time).sum())) < running:
                    state, running = runner.select(state, np.arange(going_on * particles)), going_on
                rows = np.repeat(block.first[:running] + time, particles)
                runner.place = f"at observation {time} of the episodes that are branched"
                state, _ = runner.observe(
                    state,
                    block.action[rows - 1] if time else None,
                    block.obs(rows),
                    runner.seeded(*self._entropy, begin, time),
                )
                here = np.flatnonzero([time in self._snapshots[index] for index in indices])
                if len(here):
                    yield BranchPoints(
                        indices[here],
                        np.full(len(here), time),
                        [self._snapshots[index][time] for index in indices[here]],
                        runner.select(state, (here[:, None] * particles + np.arange(particles)).ravel()),
                    )

    def _joined(self, parts: list[BranchPoints]) -> BranchPoints:
        assert self.study.runner is not None
        return BranchPoints(
            np.concatenate([part.episode for part in parts]),
            np.concatenate([part.time for part in parts]),
            [snapshot for part in parts for snapshot in part.snapshots],
            self.study.runner.join([part.state for part in parts]),
        )


def layout_mismatch(other: Episode, specimen: Episode) -> str | None:
    """Why a model that takes `specimen`'s observations and actions could not take `other`'s."""
    ours, theirs = dict(specimen.arrays()), dict(other.arrays())
    for name, array in ours.items():
        if not name.startswith(("obs", "action")):
            continue
        if name not in theirs:
            return f"it has no {name}"
        found = theirs[name]
        scales_differ = array.ndim > 2 and (array.dtype == np.uint8) != (found.dtype == np.uint8)
        if found.shape[1:] != array.shape[1:] or scales_differ:
            return (
                f"each step of its {name} is {found.dtype} of shape {found.shape[1:]}, "
                f"not {array.dtype} of shape {array.shape[1:]}"
            )
    return None


def like(episode: Episode, specimen: Episode) -> Episode:
    """With the keys and the float precision of `specimen`, which the model is known to take."""

    def cast(array: np.ndarray, model: np.ndarray) -> np.ndarray:
        return array.astype(model.dtype, copy=False) if model.dtype.kind == "f" else array

    parts = fields_of(episode.obs)
    obs = {key: cast(parts[key], part) for key, part in fields_of(specimen.obs).items()}
    action = cast(episode.action, specimen.action)
    return Episode(obs.get("", obs), action, episode.reward, episode.terminated, seed=episode.seed)
