import socket

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hdline.cli.cluster import bind_address, gpu_share


@pytest.mark.parametrize(
    ("host", "address", "bound"),
    [
        ("node0", "127.0.1.1", "[::]"),
        ("node0", "192.0.2.7", "node0"),
        ("localhost", "127.0.0.1", "localhost"),
        ("127.0.0.1", "127.0.0.1", "127.0.0.1"),
        ("[::1]", "::1", "[::1]"),
    ],
)
def test_the_coordinator_listens_where_the_others_can_reach_it(monkeypatch, host, address, bound):
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_: [(0, 0, 0, "", (address, 7654))])
    assert bind_address(f"{host}:7654") == f"{bound}:7654"


def test_a_coordinator_needs_a_port():
    with pytest.raises(ValueError, match="HOST:PORT"):
        bind_address("node0")


@given(st.lists(st.sampled_from("abc"), min_size=1, max_size=9), st.integers(1, 8))
def test_a_hosts_processes_split_its_gpus(hosts, gpus):
    for host in set(hosts):
        shares = [gpu_share(hosts, k, gpus) for k, own in enumerate(hosts) if own == host]
        taken = [gpu for share in shares for gpu in share]
        assert all(shares)
        assert set(taken) == set(range(gpus))
        assert len(taken) == max(gpus, len(shares))
