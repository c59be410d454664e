import time

from worldengine.runtime import progress
from worldengine.runtime.progress import reporting, tracked


def test_a_callback_is_told_the_start_and_never_more_than_the_total():
    told = []
    with reporting(lambda *state: told.append(state), "Loading", 10) as advance:
        advance(6)
        advance(6)
    assert told == [("Loading", done, 10) for done in (0, 6, 10)]


def test_a_log_gets_plain_lines_even_while_one_step_lasts(capsys, monkeypatch):
    monkeypatch.setattr(progress, "LINE_EVERY_S", 0.01)
    log, deadline = "", time.monotonic() + 20
    with reporting(None, "Training [mini]", 4) as advance:
        advance(1, "loss 0.5")
        while log.count("loss") < 2 and time.monotonic() < deadline:
            time.sleep(0.01)
            log += capsys.readouterr().err
    lines = [line for line in log.splitlines() if "loss" in line]
    assert len(lines) >= 2
    assert all(line.startswith("Training [mini]: 25% after 0:00:") for line in lines)
    assert "\x1b" not in log


def test_short_work_leaves_a_log_empty(capsys):
    assert list(tracked("abc", "Walking")) == ["a", "b", "c"]
    assert capsys.readouterr() == ("", "")


def test_a_terminal_gets_a_bar(capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    with reporting(None, "Walking [/]", 2) as advance:
        advance(2, "loss 0.5")
    drawn = capsys.readouterr().err
    assert all(part in drawn for part in ("Walking [/]", "━", "100%", "loss 0.5"))
