class DataError(Exception):
    """The data, or the way it was named, is wrong. Trying again will not help."""


class OutOfData(DataError):
    """Every epoch that the job allows has been trained on."""


class Outage(Exception):
    """A server stayed out of reach for longer than we wait. Trying again later may help."""
