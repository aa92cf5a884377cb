"""The errors that name a mistake in what the user gave us. The command line prints them without a traceback."""


class WorldgaugeError(ValueError):
    """A bad argument, file or model. The message gives the place, the cause and the remedy."""


class DataError(WorldgaugeError):
    """Episodes or a stored file that cannot be used."""


class ModelError(WorldgaugeError):
    """A model that raised, or that broke the protocol."""
