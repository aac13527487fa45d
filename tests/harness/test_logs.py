"""What qualify gives up on reaches pytest's log."""

import logging

import pytest
from project import REPOSITORY

from qualify.cache.memo import Memo
from qualify.portable.logs import giving_up
from qualify.reference.quiet import quiet


def test_damaged_cache_entry_is_made_again_and_logged(tmp_path, caplog):
    memo = Memo(tmp_path, fresh=False)
    memo.value("key", int, lambda: 1)
    (file,) = tmp_path.glob("*.npz")
    file.write_bytes(b"damaged")
    with caplog.at_level(logging.INFO):
        assert memo.value("key", int, lambda: 2) == 2
    assert "gave up" in caplog.text


@pytest.mark.parametrize(("level", "is_shown"), [(logging.INFO, True), (logging.WARNING, False)])
def test_log_follows_the_level_while_libraries_are_silenced(caplog, level, is_shown):
    with caplog.at_level(level), quiet(), giving_up("dividing by 100%", ZeroDivisionError):
        _ = 1 / 0
    assert ("gave up dividing by 100%: ZeroDivisionError" in caplog.text) == is_shown


def test_other_errors_are_raised():
    with pytest.raises(KeyError), giving_up("a look-up", OSError):
        _ = {}["absent"]


def test_only_the_agent_on_the_device_suppresses_errors_in_silence():
    files = REPOSITORY.glob("qualify/**/*.py")
    assert [file.name for file in files if "with contextlib.suppress" in file.read_text()] == [
        "agent.py"
    ]
