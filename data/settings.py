"""These settings are the `data` section of a job."""

from dataclasses import dataclass, replace
from typing import Annotated, Literal

from pydantic import Field, PositiveFloat, PositiveInt

CHARS = "chars"
VERSION = 2
FIRST_VERSION = {"version": 1, "stream": "never"}  # for stored settings that predate both keys

Name = Annotated[str, Field(min_length=1)]


@dataclass(frozen=True)
class DataSettings:
    source: Name
    column: Name = "text"
    text_documents: Literal["passages", "lines"] = "passages"  # what a plain text file is cut into
    separator: Name | None = None  # a line that ends a document there. None: the usual ones
    stream: Literal["auto", "always", "never"] = "auto"  # read files from front to back
    tokenizer: Name = "openai-community/gpt2"
    end_of_text: Name | None = None  # None: the tokenizer's usual one
    context: PositiveInt = 1024
    probe_rate: Annotated[float, Field(ge=0, le=0.1)] = 0.002
    validation_tokens: PositiveInt = 10_485_760
    validation_source: Name | None = None  # None: held out from `source`
    passes: PositiveInt = 1  # the most times that a document may be trained on
    mix_steps: PositiveInt = 1  # so many steps' sequences are shuffled together
    outage_minutes: PositiveFloat = 30
    # Of the rules that make batches of a source. A run keeps the version that it began with.
    version: Annotated[int, Field(ge=1, le=VERSION)] = VERSION

    def __post_init__(self) -> None:
        if self.tokenizer == CHARS and self.probe_rate:
            raise ValueError(f"probe_rate must be 0 with `{CHARS}`, which has no ids for probes")
        if self.validation_tokens < self.context:
            raise ValueError(
                f"validation_tokens {self.validation_tokens} is less than one context "
                f"of {self.context}"
            )

    def for_source(self, source: str) -> "DataSettings":
        """Return the settings for reading another source in the same way."""
        return replace(self, source=source, stream="auto")
