class CheckpointError(Exception):
    """Stored state cannot be used as it is."""


class Damaged(CheckpointError):
    """A checkpoint's bytes are not those that were written."""
