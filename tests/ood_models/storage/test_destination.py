"""Two writers, a killed one, and a full disk."""

import errno
import threading

import pytest

from ood_models.errors import UserError
from ood_models.storage.destination import new_folder, staging


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_a_second_writer_is_refused_and_spares_the_firsts_work(tmp_path):
    with new_folder(out := tmp_path / "out") as new:
        (new / "first").touch()
        with pytest.raises(UserError, match="Another run is writing"), new_folder(out):
            pass
    assert (names(tmp_path), names(out)) == (["out"], ["first"])


def test_writers_that_wait_take_turns(tmp_path):
    (count := tmp_path / "count").write_text("0")

    def add():
        for _ in range(25):
            with staging(count, wait=True) as work:
                (work / "next").write_text(str(int(count.read_text()) + 1))
                (work / "next").replace(count)

    threads = [threading.Thread(target=add) for _ in range(4)]
    for step in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            step(thread)
    assert (count.read_text(), names(tmp_path)) == ("100", ["count"])


def test_what_a_killed_writer_left_is_cleared_and_the_old_folder_comes_back(tmp_path):
    for left in (".out.partial/new/half", ".out.partial/old/whole"):
        (tmp_path / left).mkdir(parents=True)
    (tmp_path / ".out.lock").touch()
    with new_folder(out := tmp_path / "out") as new:
        assert (names(out), names(new)) == (["whole"], [])
    assert names(tmp_path) == ["out"]


def test_a_full_disk_is_named_and_the_old_folder_stays(tmp_path):
    (tmp_path / "out/old").mkdir(parents=True)
    with pytest.raises(OSError) as caught, new_folder(out := tmp_path / "out") as new:
        (new / "half").touch()
        raise OSError(errno.ENOSPC, "Error writing bytes to file")
    assert (caught.value.errno, caught.value.filename) == (errno.ENOSPC, str(out))
    assert (names(tmp_path), names(out)) == (["out"], ["old"])
