"""The examples in C and Python, at a small size."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1]
# Open MPI 4 and 5 each read some of these, which keep MPI itself on shared memory and loopback.
MPI = {
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "PRTE_MCA_oob_tcp_if_include": "lo",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
}


def output(*command):
    return subprocess.check_output(command, text=True, timeout=120, env={**os.environ, **MPI})


@pytest.mark.parametrize(("options", "local"), [("", 0), ("?local=shm", 4)])
def test_the_halo_exchange_reaches_the_known_answer(target, options, local):
    mpirun = ["mpirun", "--oversubscribe", "--bind-to", "none", "-n", "4"]
    report = output(*mpirun, target / "languages/examples/halo", f"tcp://127.0.0.1:0{options}", "20")
    assert "4 of 4 ranks have the known answer" in report
    assert f"{local} connections use shared memory, and {4 - local} the network" in report


def test_every_frame_reaches_a_worker():
    flags = ["--producers=2", "--workers=2", "--frames=20", "--side=256"]
    report = output(sys.executable, EXAMPLES / "python/frames.py", "tcp://127.0.0.1:0", *flags)
    assert report.startswith("40 frames verified")
