"""These functions upload files, with conditional writes where the store has them."""

import errno
import logging
import threading
from collections.abc import Callable
from typing import Any

import tenacity
from fsspec import AbstractFileSystem
from fsspec.callbacks import Callback

log = logging.getLogger(__name__)

DRAFT_SUFFIX = ".partial"

# By protocol: `put_file`'s argument, and the field of `info` that gives its value.
_CONDITIONS = {"s3": ("IfMatch", "ETag"), "gs": ("if_generation_match", "generation")}
_WITHOUT_CONDITIONS: set[AbstractFileSystem] = set()  # some stores with S3's interface refuse them
_MAKING_FOLDERS = threading.Lock()  # over SFTP, two threads that both make one fail


def upload(
    fs: AbstractFileSystem,
    source: str,
    path: str,
    progress: Callback,
    check: Callable[[], None] | None,
) -> None:
    """Upload a file so that it appears whole. It is not written if `check` raises.

    The upload is refused if the file has changed since before the check. A process that was paused
    just after its check thus cannot overwrite what another has written meanwhile.
    """
    if not fs.async_impl:  # SFTP and the like have folders, and show a file as it grows
        if check:
            check()
        with _MAKING_FOLDERS:
            fs.makedirs(path.rpartition("/")[0], exist_ok=True)
        fs.put_file(source, path + DRAFT_SUFFIX, callback=progress)
        fs.mv(path + DRAFT_SUFFIX, path)
        return
    refused = tenacity.retry_if_exception(_is_refused_condition)
    for attempt in tenacity.Retrying(
        retry=refused, stop=tenacity.stop_after_attempt(4), reraise=True
    ):
        with attempt:
            condition = _if_unchanged(fs, path) if check else {}
            if check:
                check()
            try:
                fs.put_file(source, path, callback=progress, **condition)
            except OSError as error:
                if condition and error.errno == errno.ENOSYS:
                    _WITHOUT_CONDITIONS.add(fs)
                raise


def _if_unchanged(fs: AbstractFileSystem, path: str) -> dict[str, Any]:
    known = [each for protocol, each in _CONDITIONS.items() if protocol in fs.protocol]
    if not known or fs in _WITHOUT_CONDITIONS:
        return {}
    ((argument, field),) = known
    try:
        return {argument: fs.info(path)[field]}
    except FileNotFoundError:
        return {"mode": "create"}


def _is_refused_condition(error: BaseException) -> bool:
    response = getattr(error.__cause__, "response", None)  # botocore's
    status = isinstance(response, dict) and response["ResponseMetadata"]["HTTPStatusCode"]
    is_changed = isinstance(error, FileExistsError | FileNotFoundError) or status in (409, 412)
    return is_changed or status == 501 or type(error).__name__ == "GenerationMismatchError"


def abort_uploads(fs: Any, path: str) -> None:
    """Drop the unfinished uploads under a folder, which S3 would keep and bill for ever."""
    if "s3" not in fs.protocol:
        return
    bucket, prefix, _ = fs.split_path(path)
    try:
        listing = fs.call_s3("list_multipart_uploads", Bucket=bucket, Prefix=f"{prefix}/")
        for each in listing.get("Uploads", []):
            fs.abort_mpu(bucket, each["Key"], each["UploadId"])
    except OSError as error:  # it takes permissions that training does not
        log.warning("could not remove unfinished uploads from s3://%s: %s", path, error)
