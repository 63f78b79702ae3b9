"""docker/train.sbatch on a real Slurm of two nodes, through its time limit and requeues to the end.

It needs Debian's slurmctld, slurmd, slurm-client and munge. As root, in namespaces of its own:

    unshare --net --mount --uts --pid --fork --mount-proc python tests/deployment/slurm.py
"""

import os
import socket
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from helpers import assert_same_run, sentences, small, torchrun, wait_until, write_jsonl
from two_hosts import NET, build_network

ROOT = Path(__file__).parents[2]
SETTINGS = (
    "train.steps=2500",
    "data.passes=100",
    "validation.every_steps=500",
    "checkpoint.every_steps=500",
)
CONFIGURATION = """
ClusterName=test
SlurmctldHost=login
SlurmUser=root
AuthInfo=socket={home}/munge,cred_expire=10
StateSaveLocation={home}
SlurmctldPidFile={home}/controller.pid
SlurmdPidFile={home}/%n.pid
SlurmdSpoolDir={home}/spool-%n
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
DefMemPerCPU=100
GresTypes=gpu
NodeName=host[1-2] CPUs=1 RealMemory=8000 Gres=gpu:8
PartitionName=all Nodes=ALL Default=YES State=UP
"""


def call(*command, **options):
    return subprocess.check_output(list(map(str, command)), text=True, **options).strip()


def start_slurm(home):
    assert os.getpid() == 1, "use unshare, so that the daemons end with this script"
    build_network()
    socket.sethostname("login")
    names = f"127.0.0.1 localhost\n{NET}.100 login\n{NET}.1 host1\n{NET}.2 host2\n"
    (home / "hosts").write_text(names)
    call("mount", "--bind", home / "hosts", "/etc/hosts")
    (home / "slurm.conf").write_text(CONFIGURATION.format(home=home))
    for number in range(8):  # devices that Slurm can hand out as GPUs
        os.mknod(home / f"gpu{number}", stat.S_IFCHR, os.makedev(1, 3))
    (home / "gres.conf").write_text(f"Name=gpu File={home}/gpu[0-7]\n")
    (home / "key").write_bytes(os.urandom(64))
    os.environ["SLURM_CONF"] = str(home / "slurm.conf")
    files = {
        "socket": "munge",
        "key-file": "key",
        "pid-file": "m.pid",
        "log-file": "m.log",
        "seed-file": "seed",
    }
    call("munged", "--force", *(f"--{option}={home}/{name}" for option, name in files.items()))
    subprocess.run(["slurmctld", "-L", home / "controller.log"], check=True)
    for host in ("host1", "host2"):
        inside = "nsenter", f"--net=/run/netns/{host}", "unshare", "--uts", "sh", "-c"
        subprocess.run([*inside, f"hostname {host} && slurmd -L {home}/{host}.log"], check=True)
    wait_until(lambda: call("sinfo", "-h", "-o", "%D %t") == "2 idle", seconds=60)


def job_state(job):
    fields = dict(
        each.partition("=")[::2] for each in call("scontrol", "-o", "show", "job", job).split()
    )
    return fields["JobState"], int(fields["Restarts"]), fields["ExitCode"]


def submit(home, name, *arguments):
    environment = os.environ | {
        "RUN": f"{home}/{name}",
        "JOB": "jobs/tiny.yaml",
        "RANKS": "1",
        "OMP_NUM_THREADS": "1",
    }
    options = "--parsable", "--time=11", f"--output={home}/{name}.log"  # the signal comes within 1
    return call("sbatch", *options, "docker/train.sbatch", *arguments, cwd=ROOT, env=environment)


def has_ended(job):
    return job_state(job)[0] in ("COMPLETED", "FAILED", "TIMEOUT")


def main(home):
    start_slurm(home)
    source = write_jsonl(home / "corpus.jsonl", sentences(1500))
    job = submit(home, "run", *small("-", source, *SETTINGS))
    wait_until(lambda: f"{job}.0" in call("squeue", "-h", "--steps", "-j", job))
    call("scancel", "--batch", "--signal=USR1", job)  # while the launch is still starting
    wait_until(lambda: has_ended(job) or job_state(job)[1] >= 3, seconds=900)
    call("scontrol", "update", f"JobId={job}", "TimeLimit=60")
    wait_until(lambda: has_ended(job), seconds=1800)
    state, restarts, _ = job_state(job)
    log = (home / "run.log").read_text()
    assert state == "COMPLETED" and restarts >= 3 and log.count("(request)") == restarts, log
    torchrun(small(home / "unbroken", source, *SETTINGS), 2)
    assert_same_run(home / "run", home / "unbroken")
    print(f"after {restarts} requeues, the run ended bit for bit as an unbroken one")

    job = submit(home, "mistake", *small("-", home / "missing.jsonl"))
    wait_until(lambda: has_ended(job), seconds=600)
    assert job_state(job)[::2] == ("FAILED", "2:0"), (home / "mistake.log").read_text()
    print("a launch's exit code is the job's")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
