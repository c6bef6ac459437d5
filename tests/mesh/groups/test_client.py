"""One suite for a manager in this process and for one behind gRPC."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from mesh import GroupClient, GroupError, GroupManager, InputError


@pytest.fixture(params=["in process", "grpc"])
def connect(request):
    clients = []
    with GroupManager() as manager:
        target = manager.serve(token="secret") if request.param == "grpc" else manager

        def connect(timeout=20):
            clients.append(GroupClient(target, token="secret", timeout=timeout))
            return clients[-1]

        yield connect
        for client in clients:
            client.close()


def together(function, *calls):
    """Makes the calls at once. Gives each one's result, or its GroupError as text."""

    def attempt(arguments):
        try:
            return function(*arguments)
        except GroupError as error:
            return str(error)

    with ThreadPoolExecutor(len(calls)) as pool:
        return list(pool.map(attempt, calls))


def test_registration_keeps_the_given_ranks(connect):
    results = together(connect().register, ("k", 3, False, 2, 10), ("k", 3, True, 1, 30), ("k", 3, False, 0, 20))
    assert [result[1:] for result in results] == [(2, 1), (1, 1), (0, 1)]
    assert len({result.group_hash for result in results}) == 1


def test_one_rank_left_open_orders_all_by_device_hash(connect):
    register = connect().register
    results = together(register, ("k", 3, True, 0, 2**64 - 1), ("k", 3, False, -1, 5), ("k", 3, False, 1, 7))
    assert [result[1:] for result in results] == [(2, 2), (0, 2), (1, 2)]
    alike = together(register, ("k", 2, False, -1, 5), ("k", 2, False, -1, 5))
    assert sorted(result[1:] for result in alike) == [(0, -1), (1, -1)]


def test_the_group_hash_follows_the_devices_and_their_order(connect):
    def group_hash(key, *devices):
        calls = [(key, 2, False, rank, device) for rank, device in enumerate(devices)]
        return together(connect().register, *calls)[0].group_hash

    assert group_hash("a", 1, 2) == group_hash("b", 1, 2)
    assert len({group_hash("a", 1, 2), group_hash("a", 2, 1), group_hash("a", 1, 3)}) == 3


def test_everyone_gets_the_roots_address_and_bytes(connect):
    client = connect()
    calls = [("k", 3, rank, 1, f"node{rank}", 4000 + rank) for rank in range(3)]
    assert together(client.broadcast_address, *calls) == [("node1", 4001)] * 3
    assert together(client.broadcast, ("k", 2, 0, 0, bytes(range(128))), ("k", 2, 1, 0)) == [bytes(range(128))] * 2


def test_a_shape_is_waited_for(connect):
    threading.Timer(0.05, connect().set_output_shape, ["k", [2, 0, 3]]).start()
    assert together(connect().get_output_shape, ["k"], ["k"]) == [(2, 0, 3)] * 2
    connect().set_output_shape("k", ())
    assert connect().get_output_shape("k") == ()


def test_no_rank_passes_a_barrier_early_and_keys_are_reused(connect):
    client, arrivals = connect(), []

    def rounds(rank):
        for turn in range(3):
            arrivals.append(turn)
            assert client.barrier(40, rank) == arrivals.count(turn) == 40

    assert together(rounds, *zip(range(40))) == [None] * 40


def test_waits_end_and_name_who_is_missing(connect):
    client = connect(timeout=0.3)
    assert together(client.barrier, (4, 0), (4, 2)) == ["At the barrier, ranks 1, 3 did not arrive within 0.3 s."] * 2
    with pytest.raises(GroupError, match="2 of 3 callers did not arrive"):
        client.register("k", 3, False, -1, 0)
    with pytest.raises(GroupError, match="No rank set the shape 'k'"):
        client.get_output_shape("k")
    assert client.barrier(1, 0) == 1


@pytest.mark.parametrize(
    ("method", "calls", "message"),
    [
        ("barrier", [(2, 0), (3, 1)], "gives the size"),
        ("barrier", [(3, 1), (3, 1)], "two callers claim rank 1"),
        ("register", [("k", 2, True, 0, 1), ("k", 2, True, 1, 2)], "both claim to be the root"),
        ("broadcast", [("k", 2, 0, 0), ("k", 2, 1, 1)], "disagree about the root"),
    ],
)
def test_disagreement_is_an_error_for_everyone(connect, method, calls, message):
    assert [message in result for result in together(getattr(connect(), method), *calls)] == [True, True]


@pytest.mark.parametrize(
    ("method", "arguments"),
    [
        ("barrier", (0, 0)),
        ("barrier", (2, 2)),
        ("barrier", (2, -1)),
        ("register", ("k", 2, False, -2, 0)),
        ("register", ("k", 1, False, 0, "gpu")),
        ("broadcast", ("k", 2, 0, 2)),
        ("broadcast", ("k", 1, 0, 0, "text")),
        ("set_output_shape", ("k", [-1])),
    ],
)
def test_bad_arguments_are_refused(method, arguments):
    with pytest.raises(InputError):
        getattr(GroupClient(GroupManager()), method)(*arguments)


@pytest.mark.parametrize("token", [None, "wrong"])
def test_only_callers_with_the_token_are_admitted(token):
    with GroupManager() as manager, GroupClient(manager.serve(token="secret"), token=token, timeout=5) as client:
        with pytest.raises(GroupError, match="token"):
            client.set_output_shape("k", [1])
        with pytest.raises(GroupError, match="token"):
            client.barrier(1, 0)
        with pytest.raises(GroupError, match="token"):
            next(client.watch([]))


def test_a_manager_listens_on_loopback_unless_it_has_a_token():
    with GroupManager() as manager, GroupManager() as second:
        assert GroupClient(manager).address == "local"
        with pytest.raises(InputError, match="Give a token"):
            manager.serve("0.0.0.0")
        host, port = manager.serve().split(":")
        assert host == "127.0.0.1"
        with pytest.raises(GroupError, match="the port is taken"):
            second.serve(port=int(port))


def test_a_manager_that_has_gone_is_an_error():
    with GroupManager() as manager, GroupClient(manager.serve(), timeout=5) as client:
        client.barrier(1, 0)
        manager.close()
        with pytest.raises(GroupError, match="rank 0 runs, has gone"):
            client.barrier(1, 0)


@pytest.mark.parametrize("address", ["node0", "node0:", ":80", "node0:70000", 5])
def test_a_malformed_address_is_refused(address):
    with pytest.raises(InputError, match="a host and a port"):
        GroupClient(address)


def test_grpc_is_imported_only_for_the_network():
    script = "import sys, mesh; mesh.GroupClient(mesh.GroupManager()).barrier(1, 0); sys.exit('grpc' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
