import mmap
from contextlib import ExitStack
from pathlib import Path

import pytest

from shared.runtime.files import CannotWrite, filling, is_empty, publishing, recover, take_if_unused, writing
from shared.runtime.logs import printable


def folder_with(path, text):
    path.mkdir()
    (path / "file").write_text(text)


def test_a_failed_write_leaves_the_old_folder(tmp_path):
    folder_with(tmp_path / "step_1", "old")
    with pytest.raises(OSError), publishing(tmp_path / "step_1") as partial:
        folder_with(partial, "new")
        raise OSError
    assert [path.read_text() for path in tmp_path.glob("*/file")] == ["old"]


@pytest.mark.parametrize(("new_name", "survivor"), [("step_1.partial", "old"), ("step_1", "new")])
def test_a_kill_between_the_two_renames_of_a_replacement_leaves_one_whole_folder(tmp_path, new_name, survivor):
    folder_with(tmp_path / "step_1.replaced", "old")
    folder_with(tmp_path / new_name, "new")
    recover(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["step_1"]
    assert (tmp_path / "step_1" / "file").read_text() == survivor


@pytest.mark.parametrize("reader", [None, "open", "mapped", "linked", "gone"])
def test_a_spare_file_is_taken_only_if_nothing_else_can_read_it(tmp_path, reader):
    spare, new = tmp_path / "spare", tmp_path / "new"
    spare.write_text("old")
    with ExitStack() as stack:
        file = stack.enter_context(spare.open("rb"))
        if reader == "mapped":
            stack.enter_context(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
        if reader != "open":
            file.close()
        if reader == "linked":
            (tmp_path / "link").hardlink_to(spare)
        if reader == "gone":
            spare.unlink()
        take_if_unused(spare, new)
    assert not spare.exists() and new.exists() == (reader is None)


def test_control_characters_are_spelled_out():
    assert printable("a\x1b[2J\rb\né") == "a\\x1b[2J\\x0db\né"


def test_a_folder_that_exists_is_filled_in_place_or_left_empty(tmp_path):
    (tmp_path / "lost+found").mkdir()
    inode = tmp_path.stat().st_ino
    with pytest.raises(ZeroDivisionError), filling(tmp_path) as partial:
        folder_with(partial, "half")
        raise ZeroDivisionError
    assert is_empty(tmp_path) and len(list(tmp_path.iterdir())) == 1
    with filling(tmp_path) as partial:
        folder_with(partial, "whole")
    assert (tmp_path / "file").read_text() == "whole" and tmp_path.stat().st_ino == inode and not is_empty(tmp_path)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="there is no /dev/full")
def test_a_refused_write_is_named_however_it_is_wrapped_and_a_bug_stays_itself(tmp_path):
    with pytest.raises(CannotWrite, match=f"^cannot write {tmp_path}: No space left on device$"), writing(tmp_path):
        try:
            Path("/dev/full").write_bytes(b"x")
        finally:
            raise RuntimeError("unexpected pos 704 vs 598")
    with pytest.raises(KeyError), writing(tmp_path):
        raise KeyError("a bug")
