"""Runs jobs whose ranks exit or die. Each rank is a fork of one process that has imported torch."""

import faulthandler
import gc
import os
import signal
import sys
import tempfile
import time
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.tensor  # assert_close imports it; this does so once for all forks.
import tutti_torch

WATCHDOG = 120
# Longer than the watchdog, so a job fails if it waits for its timeout.
FOREVER = timedelta(hours=1)
KILLED = -signal.SIGKILL


def job(ranks, statuses=None, starts=True, needs=(True, "")):
    """Marks a job. `statuses` has the ranks that do not exit with 0."""

    def mark(body):
        body.job = (ranks, statuses or {}, starts, needs)
        return body

    return mark


@dataclass
class Rank:
    rank: int
    size: int
    folder: Path
    device: torch.device

    def store(self, name="store"):
        return dist.FileStore(str(self.folder / name), -1)

    def start(self, backend="tutti", **options):
        options = {"rank": self.rank, "world_size": self.size, "timeout": FOREVER} | options
        if "store" not in options:
            options["store"] = self.store()
        dist.init_process_group(backend, **options)

    def tell(self, event):
        (self.folder / f"{event}.{self.rank}").touch()

    def wait_for(self, event, *ranks):
        while not all((self.folder / f"{event}.{rank}").exists() for rank in ranks):
            time.sleep(0.005)

    def meet(self, event, ranks=None):
        """A barrier that needs no process group."""
        self.tell(event)
        self.wait_for(event, *(ranks or range(self.size)))

    def wait_for_exit(self, *ranks):
        self.wait_for("exited", *ranks)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def raises(code, words="", ranks=None):
    def check(error):
        assert error.code == code and ranks in (None, error.ranks), (error, vars(error))
        return True

    return pytest.raises(tutti_torch.Error, match=words or None, check=check)


def supervise(pids, folder):
    statuses, deadline = {}, time.monotonic() + WATCHDOG
    while len(statuses) < len(pids):
        for rank in pids.keys() - statuses.keys():
            if time.monotonic() > deadline:
                os.kill(pids[rank], signal.SIGTERM)
                os.kill(pids[rank], signal.SIGCONT)
            pid, status = os.waitpid(pids[rank], os.WNOHANG)
            if pid != 0:
                statuses[rank] = os.waitstatus_to_exitcode(status)
                (folder / f"exited.{rank}").touch()
        time.sleep(0.005)
    return statuses


def run_rank(body, me, starts, ends_python):
    faulthandler.register(signal.SIGTERM, chain=True)  # Shows where a rank hangs.
    if me.device.type == "cuda":
        me.device = torch.device("cuda", me.rank % torch.cuda.device_count())
        torch.cuda.set_device(me.device)
    if starts:
        me.start()
    body(me)
    if ends_python:
        sys.exit()
    if dist.is_initialized():
        dist.destroy_process_group()
    sys.stdout.flush()
    os._exit(0)  # Ending the interpreter takes longer than most jobs.


def run(jobs, ends_python=False):
    """Runs each job. Arguments: the device, and optionally the names of jobs."""
    device, *names = sys.argv[1:]
    failed = []
    gc.freeze()  # Or each rank copies the whole heap when its interpreter ends.
    for name, body in list(jobs.items()):
        if not hasattr(body, "job") or (names and name not in names):
            continue
        size, expected, starts, (is_possible, reason) = body.job
        if not is_possible:
            print(name, "skipped:", reason, flush=True)
            continue
        folder, pids, start = Path(tempfile.mkdtemp(dir=".")).resolve(), {}, time.monotonic()
        for rank in range(size):
            pids[rank] = os.fork()
            if pids[rank] == 0:
                run_rank(body, Rank(rank, size, folder, torch.device(device)), starts, ends_python)
        statuses = supervise(pids, folder)
        if statuses == dict.fromkeys(range(size), 0) | expected:
            print(name, f"passed in {time.monotonic() - start:.1f} s", flush=True)
        else:
            print(name, "failed with", statuses, flush=True)
            failed.append(name)
    sys.exit(f"failed: {failed}" if failed else 0)
