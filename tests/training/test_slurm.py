"""The docs' job script, with stand-ins for SLURM's commands."""

import os
import re
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

from small_runs import metrics, saved_steps, write_classes

GUIDE = (Path(__file__).parents[2] / "docs/training.md").read_text("utf-8")
SMALL = "--size 8 --width 8 --multipliers 1 2 --head-channels 8 --attention-levels none"
STAND_INS = {
    # It starts the tasks, and exits with the highest of their statuses.
    "srun": """
        for task in 0 1; do SLURM_PROCID=$task SLURM_LOCALID=$task "$@" & pids="$pids $!"; done
        echo $pids > tasks
        for pid in $pids; do wait $pid; status=$?; worst=$((status > worst ? status : worst)); done
        exit $worst""",
    "scontrol": 'if [ "$1" = show ]; then echo 127.0.0.1; else echo "$@" >> requests; fi',
    "dvdp": f"""exec {sys.executable} -m dvdp "$@" {SMALL} --batch-size 2 --device cpu \
        --log-every 1 --preview-every 0 --no-tensorboard --steps $STEPS""",
}


def free_job_id():
    """One whose port is free."""
    for number in range(os.getpid() % 5000, 10000):
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", 20000 + number))
            except OSError:
                continue
            return number
    raise OSError("no free port")


def test_the_job_requeues_itself_until_training_ends(tmp_path):
    write_classes(tmp_path / "photos")
    for name, body in STAND_INS.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{body}\n")
        (tmp_path / name).chmod(0o755)
    script, run = re.search(r"```bash\n(.*?)```", GUIDE, re.DOTALL)[1], tmp_path / "runs/big"

    def submit(steps):
        job = {"SLURM_JOB_ID": free_job_id(), "SLURM_NTASKS": 2, "SLURM_NTASKS_PER_NODE": 2}
        job |= {"PATH": f"{tmp_path}:{os.environ['PATH']}", "STEPS": steps, "OMP_NUM_THREADS": 1}
        environment = os.environ | {name: str(value) for name, value in job.items()}
        return subprocess.Popen(["bash", "-c", script], cwd=tmp_path, env=environment)

    with submit(10**6) as job:
        while job.poll() is None and not (run / "metrics.jsonl").exists():
            time.sleep(0.05)
        for task in (tmp_path / "tasks").read_text().split():
            os.kill(int(task), signal.SIGUSR1)
    assert job.returncode == 128 + signal.SIGUSR1
    requests = (tmp_path / "requests").read_text()
    assert requests.startswith("requeue ")

    (stopped,) = saved_steps(run)
    assert submit(stopped + 2).wait() == 0
    assert [row["step"] for row in metrics(run)] == list(range(1, stopped + 3))
    assert (tmp_path / "requests").read_text() == requests
