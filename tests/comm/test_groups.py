"""The side channel on real ranks: what it promises, over TCP and through the store."""

import os
import socket
import threading
import time
import warnings

import pytest
import torch.distributed as dist

from tests.harness import on_ranks, run_ranks
from zero_ext import ZeroExtWarning, comm
from zero_ext.comm import job


def without_direct_connections():
    """Rank 1 is told to use an interface that it does not have."""
    if dist.get_rank() == 1:
        os.environ["GLOO_SOCKET_IFNAME"] = "absent0"
    with pytest.warns(ZeroExtWarning, match="rank 1 cannot listen.*absent0.*GLOO_SOCKET_IFNAME"):
        comm.world("a test")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"


@pytest.mark.quick
@pytest.mark.parametrize("direct", [True, False], ids=["tcp", "store"])
@on_ranks(5)
def test_collectives_and_messages(direct):
    if not direct:
        without_direct_connections()
    rank, size, group = dist.get_rank(), dist.get_world_size(), comm.world("a test")
    assert comm.world("a test") is group
    assert group.max(rank, -rank, 2**62 * (rank == 3)) == [size - 1, 0, 2**62]
    assert group.max() == []
    assert group.all_gather(b"x" * rank) == [b"x" * other for other in range(size)]
    assert group.distinct(b"odd" if rank % 2 else b"even") == {b"even": [0, 2, 4], b"odd": [1, 3]}
    assert [group.broadcast(bytes([rank]), source) for source in range(size)] == [bytes([n]) for n in range(size)]
    assert group.nodes() == [0] * size

    # Everyone sends far more than a socket holds before anyone receives, with votes in between.
    after, before = (rank + 1) % size, (rank - 1) % size

    def messages_of(sender):
        return [b"", bytes([sender]) * (20_000_000 if direct else 4_200_000 * (sender == 0)), b"last"]

    for message in messages_of(rank):
        group.send(message, after)
        assert group.max(rank) == [size - 1]
    assert [group.recv(before) for _ in range(3)] == messages_of(before)

    first, second = group.start_max(rank), group.start_max(-rank)
    assert (group.max(7), second.result(), first.result()) == ([7], [0], [size - 1])

    for failed in ([2], [1, 4]):
        if rank in failed:
            group.announce(b"failed")
        else:
            assert set(group.distinct(b"sound")[b"failed"]) <= set(failed)
    assert group.all_gather(b"again") == [b"again"] * size

    if rank in (3, 1):
        assert comm.group([3, 1], "a pair").all_gather(bytes([rank])) == [b"\3", b"\1"]
    with pytest.raises(ValueError, match="among them"):
        comm.group([after], "a test")
    with pytest.raises(ValueError, match="rank 9 is not in the group"):
        group.send(b"", 9)
    with pytest.raises(comm.CommError, match="out of step"):
        group.all_gather(b"") if rank == 0 else group.max(1)
    assert group.max(rank) == [size - 1]


@on_ranks(4)
def test_a_first_group_involves_only_its_members_and_a_posted_vote_waits_for_nobody():
    rank = dist.get_rank()
    if rank:
        assert comm.group([1, 2, 3], "a test").max(rank) == [3]
    assert bool(job._jobs) == bool(rank)
    group = comm.world("a test")
    for turn in range(4):  # in turns, so a rank that waited for the others here would wait for ever
        if rank == turn:
            pending = group.start_max(rank)
        dist.barrier()
    for turn in range(4):
        if rank == turn:
            assert pending.result() == [3]
        dist.barrier()


def warnings_of(action):
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        action()
    return seen


@on_ranks(4)
def test_a_long_wait_names_the_missing_rank_and_the_line_and_then_waits_on():
    rank, group = dist.get_rank(), comm.world("a test")
    comm.set_slow_rank_warning(0.6)

    def barrier():
        with comm.slow_wait("a barrier", range(4)):
            dist.barrier()

    # Rank 0 reads only from ranks 3 and 2, so it finds rank 1 by following them.
    for what, action in {"a test": lambda: group.max(1), "a barrier": barrier}.items():
        dist.barrier()
        time.sleep(1.6 * (rank == 1))
        seen = warnings_of(action)
        if rank != 1:
            text = str(seen[-1].message)
            assert f"in {what} at {__file__}:{seen[-1].lineno} for rank 1." in text
            assert seen[-1].lineno - action.__code__.co_firstlineno in (0, 2)
    comm.set_slow_rank_warning(None)
    time.sleep(0.8 * (rank == 1))
    assert not warnings_of(group.max)


@on_ranks(4)
def test_a_time_out_and_a_dead_peer_are_errors_on_every_rank():
    rank, group = dist.get_rank(), comm.world("a test")
    comm.set_job_timeout(0.3)
    if rank == 0:
        with pytest.raises(comm.CommError, match=r"timed out after 0\.3 s waiting for rank 1 in a test"):
            group.recv(1)
    comm.set_job_timeout(60)
    group.max()
    if rank == 1:
        group.send(b"last words" * 2_000_000, 0)
        job._jobs[0]._finalizer()  # what the interpreter runs at exit
        assert not [thread.name for thread in threading.enumerate() if thread.name.startswith("zero_ext")]
        return
    if rank == 0:
        assert group.recv(1) == b"last words" * 2_000_000
    for action in (lambda: group.recv(1), group.max):
        with pytest.raises(comm.CommError, match="rank 1 has exited"):
            action()


@on_ranks(2)
def test_strangers_are_not_heard_and_a_forked_child_keeps_no_socket():
    rank, group = dist.get_rank(), comm.world("a test")
    tcp = job._jobs[0]._tcp
    address = tuple(tcp._cards[rank]["address"])
    group._link("messages", 1 - rank)
    expected_caller = list(tcp._links)[-1]
    silent = [socket.create_connection(address) for _ in range(100)]
    with socket.create_connection(address, timeout=20) as stranger:
        stranger.sendall(expected_caller + bytes(32))
        assert stranger.recv(1) == b""
    dist.barrier()
    group.send(b"hello", 1 - rank)
    assert group.recv(1 - rank) == b"hello"
    silent[0].settimeout(20)
    assert silent[0].recv(1) == b""

    if not (child := os.fork()):
        os._exit(int(tcp._links[expected_caller].sender.connection.fileno() != -1))
    assert os.waitpid(child, 0)[1] == 0
    assert group.max(rank) == [1]


def start_twice():
    first = comm.world("a test").max(dist.get_rank())
    store, rank = dist.distributed_c10d._get_default_store(), dist.get_rank()
    dist.destroy_process_group()
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
    return first + comm.world("a test").max(rank)


def test_it_starts_again_with_a_new_default_group():
    assert run_ranks(2, start_twice) == [[1, 1]] * 2
