import contextlib
import errno
import itertools
import os
import shutil
from pathlib import Path
from unittest import mock

import pytest

from snugfit.cli import folders

OLD = {"config": "old config", "shard": "old shard", "tokenizer": "in a cache", "notes": "the user's own"}
NEW = {"config": "new config", "weights": "new weights", "tokenizer": "new tokenizer", "templates/chat": "new chat"}
AFTER = NEW | {"notes": OLD["notes"]}


def earlier(folder):
    folder.mkdir()
    for name, text in OLD.items():
        (folder / name).write_text(text)
    (folder / "config").chmod(0o640)
    (folder / "tokenizer").replace(folder.parent / "blob")
    (folder / "tokenizer").symlink_to("../blob")
    return folder


def switch(folder):
    with folders.staging(folder) as new:
        (new / "templates").mkdir()
        for name, text in NEW.items():
            (new / name).write_text(text)
        folders.switch_to(new, [Path("shard")])


def readable(folder):
    return {name: (folder / name).read_text() for name in OLD | NEW if (folder / name).exists()}


def is_tidy(folder):
    return set(map(str, folders.files_in(folder))) == readable(folder).keys()


@contextlib.contextmanager
def after_each_change(react):
    def watched(function):
        return lambda *args, **kwargs: (function(*args, **kwargs), react())[0]

    with mock.patch.multiple(os, **{name: watched(getattr(os, name)) for name in ("rename", "replace", "unlink")}):
        yield


def test_a_switch_keeps_modes_and_other_files_and_does_not_write_through_a_link(tmp_path):
    switch(folder := earlier(tmp_path / "model"))
    assert readable(folder) == AFTER and is_tidy(folder)
    assert (folder / "config").stat().st_mode & 0o777 == 0o640
    assert (tmp_path / "blob").read_text() == OLD["tokenizer"]


def test_a_kill_at_any_moment_leaves_all_old_or_all_new_and_the_next_run_tidies_up(tmp_path):
    folder, left = earlier(tmp_path / "model"), []
    with after_each_change(lambda: left.append(shutil.copytree(folder, tmp_path / str(len(left)), symlinks=True))):
        switch(folder)
    assert [state for state, _ in itertools.groupby(map(readable, left))] == [OLD, AFTER]
    for each in left:
        before = readable(each)
        folders.recover(each)
        assert readable(each) == before and is_tidy(each)


@pytest.mark.parametrize("failure", [KeyboardInterrupt, OSError])
def test_so_does_an_interruption(tmp_path, failure):
    for moment in itertools.count():
        folder = earlier(tmp_path / str(moment))
        react = mock.Mock(side_effect=itertools.chain([None] * moment, [failure], itertools.repeat(None)))
        with contextlib.suppress(failure), after_each_change(react):
            switch(folder)
        assert readable(folder) in (OLD, AFTER)
        if react.call_count <= moment:
            break


def test_a_file_system_without_links_gets_the_files_one_by_one(tmp_path):
    folder = earlier(tmp_path / "model")
    with mock.patch("os.symlink", side_effect=OSError(errno.EPERM, "no links")):
        switch(folder)
    assert readable(folder) == AFTER and is_tidy(folder)


def test_a_save_that_is_under_way_is_not_tidied_up(tmp_path):
    with folders.staging(tmp_path) as new:
        folders.recover(tmp_path)
        assert new.exists()
