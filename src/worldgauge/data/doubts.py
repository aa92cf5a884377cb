"""Signs that a file's episodes are not what they seem. Sound data can show them too, so none is an error."""

from collections.abc import Sequence

import numpy as np

from worldgauge.data.episodes import Episode, describe, fields_of


def doubts(episodes: Sequence[Episode]) -> list[str]:
    found = []
    if (padded := [i for i, episode in enumerate(episodes) if _ends_in_zeros(episode)]) and _is_continuous(
        episodes[0]
    ):
        found.append(
            f"{describe(padded[0], episodes[padded[0]])} ends with an observation and an action of all zeros, "
            f"as {len(padded)} of {len(episodes)} do. If that is padding or a buffer's unused end, cut it off "
            "or add an array called 'lengths'."
        )
    if len(episodes) >= 20 and np.mean([len(episode) == 1 for episode in episodes]) > 0.5:
        found.append(
            "Most episodes have one step, as where a buffer was shuffled. Each counts as independent evidence: "
            "if several come from one run, add their 'episode' and 'step'."
        )
    return found


def _ends_in_zeros(episode: Episode) -> bool:
    return not any(part[-1:].any() for part in (*fields_of(episode.obs).values(), episode.action))


def _is_continuous(episode: Episode) -> bool:
    """In a world of whole numbers, all zeros is a state like any other."""
    return any(
        part.dtype.kind == "f" and (part[:2] != part[:2].round()).any()
        for part in fields_of(episode.obs).values()
    )
