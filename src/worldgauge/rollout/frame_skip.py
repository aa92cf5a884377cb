"""Episodes as a model sees them that takes several of the environment's steps at once."""

from dataclasses import replace

from worldgauge.data.episodes import Episode, Episodes
from worldgauge.errors import DataError
from worldgauge.rollout import states


def skip_frames(episodes: Episodes, skip: int) -> Episodes:
    """Every `skip`th observation. An action becomes the `skip` actions between two, and their rewards add up."""
    if skip == 1:
        return episodes
    long_enough = [_skipped(episode, skip) for episode in episodes if len(episode) >= skip]
    if not long_enough:
        raise DataError(
            f"The model has frame_skip={skip}, and no episode has that many steps. Give longer ones."
        )
    return episodes.with_episodes(long_enough)


def _skipped(episode: Episode, skip: int) -> Episode:
    steps = len(episode) // skip
    used = steps * skip
    obs, state = states.map_rows(lambda array: array[: used + 1 : skip], (episode.obs, episode.state))
    return replace(
        episode,
        obs=obs,
        state=state,
        action=episode.action[:used].reshape(steps, skip, *episode.action.shape[1:]),
        reward=None if episode.reward is None else episode.reward[:used].reshape(steps, skip).sum(1),
        # An ending in the steps left over is not seen, but it still selected which episodes go on.
        terminated=None if episode.terminated and used < len(episode) else episode.terminated,
        policy=None,
    )
