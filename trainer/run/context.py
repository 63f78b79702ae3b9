"""When to stop and when to save, agreed by all ranks."""

import signal
import time
from enum import IntEnum

from ..config.job import RunSettings
from ..distributed.ranks import Ranks
from .recorder import Lead


class Stop(IntEnum):
    NO = 0
    STEP_LIMIT = 1
    TIME_LIMIT = 2
    REQUEST = 3
    SIGNAL = 4
    TROUBLE = 5


class Control:
    """Whoever waits for anything does so by asking `agree` over and over."""

    def __init__(
        self, settings: RunSettings, launched: float, ranks: Ranks, lead: Lead | None
    ) -> None:
        self.stop = Stop.NO
        self.save_is_due = False
        self._ranks, self._lead = ranks, lead
        self._deadline = launched + 60 * (settings.time_limit_minutes or float("inf"))
        self._signalled = False
        # A closed terminal sends SIGHUP, unless nohup has seen to it.
        hang_up = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]
        self._usual_handlers = {
            number: signal.signal(number, self._on_signal)
            for number in (signal.SIGTERM, signal.SIGINT, *hang_up)
        }

    def _on_signal(self, *_: object) -> None:
        self._signalled = True

    def agree(self, lead_is_ready: bool = False) -> bool:
        """Bring `stop` and `save_is_due` up to date, and tell all ranks the lead's answer."""
        lead = self._lead
        reasons = {
            Stop.TIME_LIMIT: time.monotonic() > self._deadline,
            Stop.REQUEST: lead and lead.lock.stop_requested,
            Stop.SIGNAL: self._signalled,
            Stop.TROUBLE: lead and lead.trouble,
        }
        stop, save_is_due, is_ready = self._ranks.all_reduce_max(
            max((reason for reason, holds in reasons.items() if holds), default=self.stop),
            bool(lead and lead.saver.is_due_by_clock()),
            lead_is_ready,
        )
        self.stop, self.save_is_due = Stop(stop), bool(save_is_due)
        return bool(is_ready)

    def should_stop(self) -> bool:
        self.agree()
        return bool(self.stop)

    def close(self) -> None:
        for number, handler in self._usual_handlers.items():
            signal.signal(number, handler)
