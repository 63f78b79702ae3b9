"""`slotstack check` finds what can be known about a job before money is spent on it."""

import shutil
import tempfile
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import get_token

from ...data.order.corpus import Corpus
from ...data.order.held_out import corpus_statistics, hold_out
from ...data.tokenizer import load_tokenizer
from ...model.catalog import build_on_meta
from ...trainer.config.job import Job
from ...trainer.errors import EXPLAINED, JobError, printable, storage_errors
from ...trainer.monitoring.wandb_mirror import chosen_mode
from ...trainer.run.folder import RunFolder
from ...trainer.run.start import Start, budget_shortfall, find_start
from ..on_ranks import on_ranks
from .dry_run import ALL_REDUCE_SECONDS, dry_run

_CHECKPOINT_BYTES_A_PARAMETER = 12  # the weight and two moments, in float32
_P2P_ADVICE = (
    "On RTX 4090s, and behind some PCIe switches, peer-to-peer transfers hang or corrupt data: "
    "try again with NCCL_P2P_DISABLE=1"
)


@dataclass
class Checklist:
    job: Job
    show: Callable[[str], object]  # is given each line as soon as it is known
    facts: dict[str, Any] = field(default_factory=dict)
    checks: dict[str, dict[str, Any]] = field(default_factory=dict)
    _disks: list[Path] = field(default_factory=lambda: [Path(tempfile.gettempdir())])

    @property
    def ok(self) -> bool:
        return all(check["ok"] for check in self.checks.values())

    def _try(self, name: str, check: Callable[[], str]) -> bool:
        try:
            ok, detail = True, check()
        except EXPLAINED as error:
            ok, detail = False, printable(str(error))
        self.checks[name] = {"ok": ok, "detail": detail}
        self.show(f"{'ok' if ok else 'FAILED':<8}{name:<12}{detail}")
        return ok

    def settings(self) -> None:
        job = self.job
        tokenizer = load_tokenizer(job.data)
        self._text_vocab_size = tokenizer.text_vocab_size
        model = build_on_meta(job.model, tokenizer.vocab_size)
        self.facts |= {
            "parameters": model.parameter_count(),
            "vocab_size": model.vocab_size,
            "flops_per_token": model.flops_per_token(job.data.context),
            "tokens": job.train.steps * job.train.batch_tokens,
            "settings": job.resolved().model_dump(),
        }
        text = "{parameters:,} parameters, {tokens:,} tokens, {flops_per_token:.3g} FLOPs a token"
        self._try("settings", lambda: text.format(**self.facts))

    def surroundings(self) -> None:
        self._try("storage", self._storage)
        if self._try("source", self._source):
            self._try("budget", self._budget)
        self._try("wandb", self._wandb)

    def devices(self, ranks: int, steps: int, price: float | None) -> None:
        request = {
            "job": self.job.model_dump(),
            "vocab_size": self.facts["vocab_size"],
            "text_vocab_size": self._text_vocab_size,
            "steps": steps,
        }
        # The trial has two checkpoints for a moment.
        room = 2.1 * _CHECKPOINT_BYTES_A_PARAMETER * self.facts["parameters"]
        disk = next((each for each in self._disks if shutil.disk_usage(each).free > room), None)
        with tempfile.TemporaryDirectory(prefix=".check-", dir=disk) as scratch:
            request["scratch"] = disk and scratch
            _, report = on_ranks(dry_run, request, ranks, self.job.run.hang_minutes)
        self._try("all-reduce", lambda: judge_all_reduce(report, ranks))
        judges: dict[str, Callable[[dict[str, Any]], str]]
        judges = {"compiler": _judge_compiler, "memory": _judge_memory}
        judges["trial"] = _judge_trial if disk else partial(self._refuse_trial, room)
        if steps:
            judges["speed"] = partial(self._speed, ranks=ranks, price=price)
        if "all_reduce" in report:  # each of the others runs only if the one before it did
            all(self._try(name, partial(judge, report)) for name, judge in judges.items())

    def _refuse_trial(self, room: float, _: dict[str, Any]) -> str:
        places = " or ".join(map(str, self._disks))
        raise JobError(f"it needs {room / 1e9:.1f} GB free in {places}; set TMPDIR to another disk")

    def _storage(self) -> str:
        job = self.job
        milestones = job.train.steps // (job.checkpoint.milestone_steps or job.train.steps + 1)
        copies = job.checkpoint.keep + milestones + 2  # and the pre-decay one, and one in flight
        size = _CHECKPOINT_BYTES_A_PARAMETER * self.facts["parameters"]
        self.facts["storage_bytes"] = copies * size
        with storage_errors(job.run.dir):
            folder = RunFolder(job.run.dir)
            folder.try_writing(f".check-{uuid.uuid4().hex}")
            # A remote save passes through this machine's temporary folder.
            needed = (
                max(1, copies - len(folder.checkpoints.steps())) * size if folder.local else size
            )
            free = folder.free_bytes()
        text = f"up to {copies} checkpoints of {size / 1e9:.2f} GB; {free / 1e9:.1f} GB free"
        text += "" if folder.local else " here, where each is staged"
        if free < needed:
            raise JobError(f"{text}. Make room, or lower checkpoint.keep")
        self._disks.append(folder.nearest_on_disk())
        return f"{job.run.dir} is writable; {text}"

    def _source(self) -> str:
        with storage_errors(self.job.run.dir):
            self._start: Start = find_start(self.job, RunFolder(self.job.run.dir))
        step, text = self._start.step, self._start.source.summary()
        self.facts["resumes_from_step"] = step
        if self._start.source.record.commit and not get_token():
            text += "; set HF_TOKEN, as the Hub allows far fewer requests without one"
        return f"{text}; unchanged since step {step}, where the run resumes" if step else text

    def _budget(self) -> str:
        start = self._start
        corpus = Corpus(start.source, start.job.data, start.tokenizer)
        found = corpus_statistics(corpus, hold_out(corpus, start.validation_set))
        self.facts["training_tokens"] = found.training_tokens
        if shortfall := budget_shortfall(start.job, found, steps_done=0):
            raise JobError(shortfall)
        about = "" if found.is_exact else "about "
        used = self.facts["tokens"] / found.training_tokens
        return f"{about}{found.training_tokens:,} tokens to train on; the job takes {used:.0%}"

    def _wandb(self) -> str:
        mode = chosen_mode(self.job)
        if mode == "online":
            import wandb

            try:
                wandb.login(prompt=False, verify=True)
            except wandb.Error as error:
                raise JobError(f"the login was not accepted: {error}") from error
            return "logged in"
        if self.job.wandb.mode == "online":
            raise JobError("wandb.mode is online and there is no login; run `wandb login`")
        return str(mode)

    def _speed(self, report: dict[str, Any], ranks: int, price: float | None) -> str:
        done = self.facts.get("resumes_from_step", 0) * self.job.train.batch_tokens
        hours = (self.facts["tokens"] - done) / report["tokens_per_s"] / 3600
        self.facts |= {"tokens_per_s": report["tokens_per_s"], "hours": hours}
        text = f"{report['tokens_per_s']:,.0f} tokens/s, so {hours:,.2f} hours of steps"
        if price is None:
            return text
        self.facts["cost"] = hours * ranks * price
        return f"{text}, costing {self.facts['cost']:,.2f} at {price:g} a GPU-hour"


def judge_all_reduce(report: dict[str, Any], ranks: int) -> str:
    if "device" not in report:
        raise JobError(f"{ranks} ranks could not be started; their error is above")
    if "all_reduce" not in report:
        raise JobError(f"it failed, or did not end within {ALL_REDUCE_SECONDS} s. {_P2P_ADVICE}")
    if not report["all_reduce"]["is_right"]:
        raise JobError(f"it gave wrong sums. {_P2P_ADVICE}")
    speed = f", at {report['all_reduce']['bytes_per_s'] / 1e9:.1f} GB/s" if ranks > 1 else ""
    return f"right on {ranks} x {report['device']}{speed}"


def _judge_compiler(report: dict[str, Any]) -> str:
    if "compiles" not in report:
        raise JobError("torch.compile does not work; its error is above")
    return "torch.compile works" if report["compiles"] else "not needed, as train.compile is off"


def _judge_trial(report: dict[str, Any]) -> str:
    if "peak_bytes" not in report:
        raise JobError("a short run of the job did not finish; its error is above")
    peak = report["peak_bytes"] / 1e9
    return f"a short run trained, saved, resumed and was measured, in at most {peak:.1f} GB a rank"


def _judge_memory(report: dict[str, Any]) -> str:
    if "needed_bytes" not in report:
        raise JobError("one sequence did not run; its error is above")
    text = (
        f"at most about {report['needed_bytes'] / 1e9:.1f} of {report['usable_bytes'] / 1e9:.1f} "
        f"GB a rank, with {report['micro_batch']} sequences a pass"
    )
    if report["needed_bytes"] > report["usable_bytes"] and "peak_bytes" not in report:
        raise JobError(f"{text}. Lower train.micro_batch, or settle it with --steps 1")
    return text
