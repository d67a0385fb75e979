import errno
import re
import shutil
import socket

import pytest

from hdline.sweeps import store
from hdline.sweeps.store import only_writer

fcntl = pytest.importorskip("fcntl")


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
def test_without_flock_only_a_live_sweep_holds_the_folder(tmp_path, monkeypatch, code):
    def flock(*_):
        raise OSError(code, "no locks here")

    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(store, "_LEASE_SECONDS", 1.0)
    live, killed = tmp_path / "live", tmp_path / "killed"
    with only_writer(live, 0):
        shutil.copytree(live, killed)  # What a killed sweep leaves behind.
        with pytest.raises(ValueError, match=re.escape(".lock-0.lease")), only_writer(live, 0):
            pass
    lease = killed / ".lock-0.lease"
    lease.write_text(left := lease.read_text().replace(socket.gethostname(), "another-host"))
    with only_writer(killed, 0):
        assert lease.read_text() != left
