"""Two torchrun nodes that share only an S3 server. One is unplugged, and the other finishes.

It builds its own network, so run it as root in a namespace of its own:

    unshare --net --mount python tests/two_hosts.py
"""

import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest
from helpers import (
    column,
    kill_all,
    metrics,
    sentences,
    small,
    started,
    train,
    wait_until,
    write_jsonl,
)
from s3_server import S3Server

from slotstack.trainer.run.folder import RunFolder

NET = "10.77.0"
ELASTIC = (
    "--nnodes=1:2",
    "--max-restarts=3",
    "--rdzv-backend=c10d",
    f"--rdzv-endpoint={NET}.1:29400",
    "--rdzv-id=two-hosts",
)


def shell(*commands):
    for command in commands:
        subprocess.run(command.split(), check=True)


def build_network():
    assert subprocess.check_output(["ip", "-o", "link"]).count(b"UP") == 0, "use unshare --net"
    Path("/run/netns").mkdir(exist_ok=True)
    shell("mount -t tmpfs none /run/netns", "ip link set lo up", "ip link add switch type bridge")
    shell(f"ip addr add {NET}.100/24 dev switch", "ip link set switch up")
    for host in (1, 2):
        shell(
            f"ip netns add host{host}",
            f"ip link add port{host} type veth peer name eth0 netns host{host}",
            f"ip link set port{host} master switch up",
            f"ip -n host{host} addr add {NET}.{host}/24 dev eth0",
            f"ip -n host{host} link set eth0 up",
            f"ip -n host{host} link set lo up",
        )


def main(folder):
    build_network()
    source = write_jsonl(folder / "corpus.jsonl", sentences(1500))
    settings = ["train.steps=300", "validation.every_steps=100", "checkpoint.every_steps=20"]
    with S3Server(f"{NET}.100") as s3, ExitStack() as stack:
        bucket = s3.new_bucket()
        RunFolder(bucket).write("corpus.jsonl", source.read_bytes())
        run = RunFolder(f"{bucket}/run")
        arguments = small(run.url, f"{bucket}/corpus.jsonl", *settings, "run.hang_minutes=0.25")
        nodes = []
        for host in (1, 2):
            (home := folder / f"host{host}").mkdir()
            conf = f"--rdzv-conf=is_host={host == 1},last_call_timeout=10"
            node = started(
                arguments,
                options=(*ELASTIC, conf, f"--local-addr={NET}.{host}"),
                prefix=("ip", "netns", "exec", f"host{host}"),
                cwd=home,
                SLOTSTACK_CACHE=str(home),
                TMPDIR=str(home),
            )
            nodes.append(stack.enter_context(node))
        wait_until(run.checkpoints.steps, nodes[0])
        assert run.notes()["ranks"] == 2
        shell("ip link set port2 down")  # no goodbye reaches the other node
        kill_all(nodes[1])
        output = nodes[0].communicate(timeout=400)[0]
        assert nodes[0].returncode == 0, output
        assert run.notes()["ranks"] == 1 and "resuming from step" in output
        rows, expected = metrics(run.url), train(folder / "unbroken", source, *settings)
    assert column(rows, "batch_hash") == column(expected, "batch_hash")
    assert column(rows, "loss")[:40] == pytest.approx(column(expected, "loss")[:40], abs=1e-3)
    print(f"one node finished all {len(rows)} steps with the unbroken run's batches")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
