"""Nodes whose host names resolve to loopback, as Debian and Ubuntu set them up."""

import socket

import pytest

from tests.multinode.test_faults import Run


@pytest.mark.slow
def test_a_job_goes_on_where_the_side_channel_cannot_connect(two_nodes, tmp_path):
    if not socket.gethostbyname(socket.gethostname()).startswith("127."):
        pytest.skip("this machine's host name, which the emulated nodes share, does not resolve to loopback")
    run = Run(two_nodes, tmp_path, {}, [f"{job}:loopback" for job in ("pipeline", "early_gather")])
    run.follow()
    for case in run.cases:
        for rank in (0, 1):
            log = run.log(case, rank)
            assert run.statuses[case, rank] == 0, log
            assert "cannot connect to each other directly" in log and "GLOO_SOCKET_IFNAME" in log
            assert float(log.partition("trained after ")[2].split()[0]) < 30
