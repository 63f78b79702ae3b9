"""Only the launch that owns a run writes in it, on any storage."""

import asyncio
import errno
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import asyncssh
import fsspec
import pytest
from gcsfs.retry import HttpError
from helpers import assert_same_run, at_steps, invoke, train, wait_until

from slotstack.checkpoints.folder import Folder
from slotstack.data.errors import Outage
from slotstack.trainer.errors import JobError, TakenOver, storage_errors
from slotstack.trainer.run import lock, status
from slotstack.trainer.run.folder import RunFolder
from slotstack.trainer.run.lock import RunLock
from slotstack.trainer.run.status import Status, current_status, read_status, write_status

RUNNING = Status("running", 0, 20)


@pytest.fixture(autouse=True)
def quick_heart(monkeypatch):
    monkeypatch.setattr(lock, "BEAT_SECONDS", 0.1)
    monkeypatch.setattr(lock, "SILENCE_SECONDS", 2)
    monkeypatch.setattr("slotstack.checkpoints.uploads._WITHOUT_CONDITIONS", set())


@pytest.fixture(params=["disk", "s3", "s3 without conditions"])
def url(request, tmp_path, s3):
    s3.has_conditions = request.param == "s3"
    return str(tmp_path) if request.param == "disk" else s3.new_bucket() + "/run"


def files(url):
    fs, path = fsspec.url_to_fs(url, use_listings_cache=False)
    return {name: fs.cat_file(name) for name in fs.find(path)}


def test_a_launch_that_has_lost_its_run_changes_nothing(url, corpus, monkeypatch):
    monkeypatch.setattr(lock, "BEAT_SECONDS", 1000)  # so that it is for each write to notice
    taken = {}

    def take_over():
        write_status(Folder(url), replace(RUNNING, owner="another"))
        taken.update(files(url))

    with at_steps({9: take_over}), pytest.raises(TakenOver, match="took over"):
        train(url, corpus, "diagnostics.every_steps=10")
    assert files(url) == taken


@pytest.mark.parametrize("is_new", [False, True])
def test_a_pause_between_the_check_and_the_upload_overwrites_nothing(s3, is_new):
    other, checks = Folder(s3.new_bucket()), []
    if not is_new:
        other.write("file", b"before")

    def check():
        checks.append(None)
        if len(checks) > 1:
            raise TakenOver
        other.write("file", b"the new owner's")

    with pytest.raises(TakenOver):
        Folder(other.url, check).write("file", b"stale")
    assert other.read("file") == b"the new owner's"


def test_of_launches_that_claim_at_once_one_goes_on(url):
    locks, results = [RunLock(url) for _ in range(3)], []

    def claim(each):
        try:
            with each.held(RUNNING):
                results.append("held")
                wait_until(lambda: len(results) == 3)
        except JobError:
            results.append("refused")

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(claim, locks))
    assert sorted(results) == ["held", "refused", "refused"]


@pytest.mark.slow
def test_the_heart_beats_while_uploads_fill_a_slow_link(s3):
    folder, beats = Folder(s3.new_bucket()), set()
    observer = Folder(folder.url, own_connections=True)
    with RunLock(folder.url).held(RUNNING), ThreadPoolExecutor(12) as pool:
        s3.uplink_bytes_per_s = 2**21
        uploads = [pool.submit(folder.write, str(number), bytes(2**20)) for number in range(12)]
        while not any(each.done() for each in uploads):  # they hold all ten shared connections
            beats.add(read_status(observer).updated)
    assert len(beats) > 5


def test_a_launch_drops_its_runs_unfinished_uploads_and_no_others(s3, corpus):
    bucket, fs = s3.new_bucket(), fsspec.filesystem("s3")
    for run in ("run", "run2"):
        key = f"{run}/checkpoints/step_00000005/model.safetensors"
        fs.call_s3("create_multipart_upload", Bucket=bucket[5:], Key=key)
    train(f"{bucket}/run", corpus, "run.stop_at_step=1")
    assert [each["Key"] for each in fs.list_multipart_uploads(bucket[5:])] == [key]


@pytest.mark.parametrize("locks", ["none", "each host's own"])
def test_on_a_shared_disk_with_poor_locks_the_heartbeat_decides(tmp_path, monkeypatch, locks):
    def flock(*_):
        if locks == "none":
            raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr("fcntl.flock", flock)
    monkeypatch.setattr(status, "this_host", lambda: "a login node")
    folder = Folder(str(tmp_path))
    with RunLock(folder.url).held(RUNNING):
        assert current_status(folder).state == "running"
        invoke("stop", tmp_path)
        with pytest.raises(JobError, match="another launch"):
            RunLock(folder.url)
    assert read_status(folder).state == "running"  # as a kill leaves it
    with RunLock(folder.url).held(RUNNING):
        assert not folder.read("stop")
    folder.write(
        "status.json", json.dumps(json.loads(folder.read("status.json")) | {"updated": 0}).encode()
    )
    assert current_status(folder).state == "failed"


@pytest.fixture
def sftp(tmp_path, monkeypatch):
    """The URL of a folder on an SFTP server on loopback, which lets anyone in."""

    class Open(asyncssh.SSHServer):
        def password_auth_supported(self):
            return True

        def validate_password(self, *_):
            return True

    async def listen():
        keys = [asyncssh.generate_private_key("ssh-ed25519")]
        return await asyncssh.listen(
            "127.0.0.1", 0, server_factory=Open, server_host_keys=keys, sftp_factory=True
        )

    loop = asyncio.new_event_loop()
    server = loop.run_until_complete(listen())
    threading.Thread(target=loop.run_forever, daemon=True).start()
    options = {"password": "any", "look_for_keys": False, "allow_agent": False}
    monkeypatch.setitem(fsspec.config.conf, "sftp", options | {"host_key_policy": "auto_add"})
    yield f"sftp://user@127.0.0.1:{server.get_port()}{tmp_path}/remote"
    loop.call_soon_threadsafe(loop.stop)


@pytest.mark.slow
def test_a_run_over_sftp_resumes(sftp, corpus, tmp_path):
    for limit in ("run.stop_at_step=7", "run.stop_at_step=null"):
        train(sftp, corpus, limit)
    train(tmp_path / "whole", corpus)
    assert_same_run(sftp, tmp_path / "whole")
    assert RunFolder(str(tmp_path / "remote")).checkpoints.steps() == [15, 16, 20]


@pytest.mark.parametrize(("code", "kind"), [(503, Outage), (429, Outage), (401, JobError)])
def test_errors_of_gcs_are_told_apart(code, kind):
    with pytest.raises(kind), storage_errors("gs://bucket/run"):
        raise HttpError({"code": code, "message": "no"})
