"""Every exception that the package raises on purpose."""


class PreemptError(Exception):
    """Base class of this package's errors."""


class ConfigurationError(PreemptError, ValueError):
    """An argument, a URL or the Trainer's set-up cannot work. Retrying the job will not help."""


class UnsupportedError(ConfigurationError):
    """The training would run, and cannot be protected as it is set up."""


class StoreError(PreemptError):
    """The store could not be read or written. This says nothing about the checkpoints in it."""


class RequestError(StoreError):
    """The store's client fails in itself, so waiting for the store would not help."""


class CheckpointNotFoundError(PreemptError, FileNotFoundError):
    """The store answered, and holds no committed checkpoint at that URL."""


class DamagedCheckpointError(PreemptError):
    """Stored bytes are not the ones that were committed."""


class IncompatibleCheckpointError(PreemptError):
    """A whole checkpoint that must not be loaded here: a newer format, another training's, one that runs code, or one
    that this machine lacks the memory or the packages for.
    """


class SupersededError(PreemptError):
    """A newer attempt of the same job has taken over."""


class RankLostError(PreemptError):
    """A rank that this one was waiting for has died or left."""


class StateChangedError(PreemptError):
    """The script changed a tensor before the background had copied it, so that save is dropped."""
