class DataError(Exception):
    """The data, or the way it was named, is wrong. Trying again will not help."""


class OutOfData(DataError):
    """Every epoch that the job allows has been trained on."""


class CacheError(DataError):
    """This machine's cache cannot be written to, through no fault of the data."""


class Outage(Exception):
    """A server stayed out of reach for longer than we wait. Trying again later may help."""
