"""A real SLURM on this machine, from Debian's `slurmctld slurmd slurm-client munge`.

Its daemons bind every address, so they run in a network namespace that has only loopback.
"""

import os
import shutil
import socket
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
from runner_cases import wait_until

_CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={directory}/munge.socket
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
KillWait=1
ReturnToService=2
MailProg=/bin/true
StateSaveLocation={directory}/state
SlurmdSpoolDir={directory}/spool
SlurmctldPidFile={directory}/slurmctld.pid
SlurmdPidFile={directory}/slurmd.pid
JobCompType=jobcomp/filetxt
JobCompLoc={directory}/ended.txt
NodeName={host} NodeAddr=127.0.0.1 CPUs=2 State=UNKNOWN
PartitionName=main Nodes=ALL Default=YES State=UP
"""


@contextmanager
def start_slurm_cluster(directory: Path):
    """Yields the command prefix that runs a program in the cluster's network namespace."""
    tools = ("slurmctld", "slurmd", "sbatch", "munged", "unshare", "nsenter", "ip")
    if os.geteuid() or not all(map(shutil.which, tools)):
        pytest.skip(f"needs root and {', '.join(tools)}")
    if subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode:
        pytest.skip("needs permission to create a network namespace")
    for name in ("state", "spool"):
        (directory / name).mkdir(parents=True)
    host = socket.gethostname().partition(".")[0]
    (directory / "slurm.conf").write_text(_CONFIGURATION.format(host=host, directory=directory))
    (directory / "munge.key").write_bytes(os.urandom(128))
    (directory / "munge.key").chmod(0o600)

    with ExitStack() as stack:
        log = stack.enter_context((directory / "daemons.log").open("wb"))

        def start_process(*command):
            process = stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log))
            stack.callback(process.terminate)
            return process

        namespace_process = start_process("unshare", "--net", "sleep", "infinity")
        namespace = Path(f"/proc/{namespace_process.pid}/ns/net")
        wait_until(lambda: namespace.readlink() != Path("/proc/self/ns/net").readlink(), 30)
        command_prefix = ["nsenter", f"--net={namespace}", "env", f"SLURM_CONF={directory / 'slurm.conf'}"]

        def run_command(*command):
            return subprocess.run([*command_prefix, *command], capture_output=True, text=True).stdout

        run_command("ip", "link", "set", "lo", "up")
        # With no address but 127.0.0.1, getaddrinfo assumes no IPv4, and SLURM cannot resolve its host.
        run_command("ip", "address", "add", "127.0.0.2/8", "dev", "lo")
        assert [
            line.split()[0] for line in run_command("ip", "-brief", "link", "show", "up").splitlines()
        ] == ["lo"]
        file_options = (f"--{kind}-file={directory}/munge.{kind}" for kind in ("key", "pid", "seed"))
        start_process(
            *command_prefix,
            "munged",
            "--foreground",
            "--force",
            f"--socket={directory}/munge.socket",
            *file_options,
        )
        wait_until((directory / "munge.socket").exists, 30)
        start_process(*command_prefix, "slurmctld", "-D")
        start_process(*command_prefix, "slurmd", "-D")

        def drain_queue():
            run_command("scancel", "--partition=main")
            wait_until(lambda: not run_command("squeue", "--noheader"), 120)

        stack.callback(drain_queue)
        wait_until(lambda: "idle" in run_command("sinfo", "--noheader"), 120)
        yield command_prefix
