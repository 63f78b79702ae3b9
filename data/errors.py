class DataError(Exception):
    """The data, or the way it was named, is wrong. Trying again will not help."""


class OutOfData(DataError):
    """Every pass that the job allows has been made."""


class Outage(Exception):
    """A server stayed out of reach for longer than we wait. Trying again later may help."""
