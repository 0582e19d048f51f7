"""Everything that glinfer raises."""


class GlinferError(Exception):
    """The base of all that glinfer raises."""


class ModelError(GlinferError):
    """The model is missing, damaged or invalid."""


class UnsupportedError(GlinferError):
    """The model is valid, but asks for something that cannot be done exactly here."""


class InputError(GlinferError):
    """A feed or an option is not what the model or the session takes."""


class BackendError(GlinferError):
    """A device could not be opened, ran out of memory, or failed."""


class DeviceLostError(BackendError):
    """The device is gone. Its sessions are dead, and a new session opens it again."""


class PluginError(GlinferError):
    """A plugin broke the contract of a hook."""
