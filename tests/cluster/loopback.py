"""A real Slurm of one node that listens on loopback only, with no accounting.

    python tests/cluster/loopback.py COMMAND ...

runs a command with SLURM_CONF pointing at it. Debian's slurm-wlm and munge are all that it needs.
"""

import getpass
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch")
_SEARCH = os.pathsep.join([*os.get_exec_path(), "/usr/sbin"])


def absent():
    return [name for name in PROGRAMS if not shutil.which(name, path=_SEARCH)]


def wait_until(condition, what, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"Waited {seconds} s for {what}.")
        time.sleep(0.2)


def _configuration(folder, cores, array_size):
    with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as other:
        controller_port, node_port = one.getsockname()[1], other.getsockname()[1]
    host, user = socket.gethostname().split(".")[0], getpass.getuser()
    settings = {
        "ClusterName": "loopback",
        "SlurmctldHost": f"{host}(127.0.0.1)",
        "SlurmctldPort": controller_port,
        "SlurmdPort": node_port,
        "CommunicationParameters": "NoCtldInAddrAny,NoInAddrAny",
        "AuthInfo": f"socket={folder}/munge.socket",
        "SlurmUser": user,
        "SlurmdUser": user,
        "StateSaveLocation": folder / "controller",
        "SlurmdSpoolDir": folder / "node",
        "SlurmctldPidFile": folder / "slurmctld.pid",
        "SlurmdPidFile": folder / "slurmd.pid",
        "MailProg": "/bin/true",
        # Nothing that needs control groups, and the node is taken as described.
        "ProctrackType": "proctrack/linuxproc",
        "SlurmdParameters": "config_overrides",
        "SelectType": "select/cons_tres",
        "SelectTypeParameters": "CR_CPU",
        "SchedulerParameters": "batch_sched_delay=0,sched_interval=1",
        "MaxArraySize": array_size,
        "NodeName": f"{host} NodeAddr=127.0.0.1 CPUs={cores} RealMemory=64000",
        "PartitionName": "main Nodes=ALL Default=YES",
    }
    return "".join(f"{name}={value}\n" for name, value in settings.items())


@contextmanager
def running_slurm(cores=2, array_size=1001):
    """Start the daemons and yield the path of their configuration; stop them and their jobs afterwards."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm")))
        configuration = folder / "slurm.conf"
        configuration.write_text(_configuration(folder, cores, array_size))
        variables = os.environ | {"SLURM_CONF": str(configuration)}
        log = stack.enter_context((folder / "daemons.log").open("w"))

        def start(name, *options):
            words = [shutil.which(name, path=_SEARCH), *options]
            daemon = subprocess.Popen(words, env=variables, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
            stack.callback(daemon.wait)
            stack.callback(daemon.terminate)

        def ask(*words):
            return subprocess.run(words, env=variables, capture_output=True, text=True).stdout.strip()

        (folder / "munge.key").touch(mode=0o600)
        (folder / "munge.key").write_bytes(secrets.token_bytes(128))
        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        folder.chmod(0o755)  # munged wants its socket within everyone's reach
        try:
            start("munged", "--foreground", f"--socket={folder}/munge.socket", *files)
            wait_until((folder / "munge.socket").exists, "munged", 30)
            for daemon in ("controller", "node"):
                (folder / daemon).mkdir()
            start("slurmctld", "-D")
            start("slurmd", "-D")
            wait_until(lambda: ask("sinfo", "--noheader", "--format=%T") == "idle", "the node", 60)
        except TimeoutError as error:
            error.add_note((folder / "daemons.log").read_text())
            raise
        stack.callback(wait_until, lambda: not ask("squeue", "--noheader"), "jobs to end", 60)
        stack.callback(ask, "scancel", "--partition=main")
        yield configuration


if __name__ == "__main__":
    with running_slurm() as path:
        status = subprocess.run(sys.argv[1:], env=os.environ | {"SLURM_CONF": str(path)}).returncode
    sys.exit(status)
