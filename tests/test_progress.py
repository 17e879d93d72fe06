import logging
import sys
import time
from types import SimpleNamespace

import pytest

from t2t_mtl import progress
from t2t_mtl.progress import track_progress

logger = logging.getLogger("t2t_mtl.example")


def test_message_is_printed_literally_to_stderr(capsys):
    logger.info("[bold]100%[/bold] :smile:")
    assert capsys.readouterr() == ("", "[bold]100%[/bold] :smile:\n")


def test_message_is_not_printed_on_other_ranks(capsys, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    logger.warning("message")
    assert capsys.readouterr().err == ""


def test_log_level_silences_lower_levels(capsys, caplog):
    with caplog.at_level(logging.WARNING, logger="t2t_mtl"):
        logger.info("information")
        logger.warning("warning")
    assert capsys.readouterr().err == "warning\n"


def test_application_handler_receives_records(caplog):
    logger.warning("message")
    assert caplog.record_tuples == [("t2t_mtl.example", logging.WARNING, "message")]


def test_message_is_printed_once_if_application_logs_to_stderr(capsys, monkeypatch):
    monkeypatch.setattr(logging.getLogger(), "handlers", [logging.StreamHandler(sys.stderr)])
    logger.info("message")
    assert capsys.readouterr().err == "message\n"


def set_clock_readings(monkeypatch, seconds):
    """Log every update, at the successive times `seconds`. The first is when the bar is opened."""
    monkeypatch.setattr(progress, "LOG_INTERVAL_SECONDS", 0)
    clock = SimpleNamespace(perf_counter=iter(seconds).__next__, monotonic=time.monotonic)
    monkeypatch.setattr(progress, "time", clock)


def test_progress_without_total_is_logged_without_terminal(capsys, monkeypatch):
    set_clock_readings(monkeypatch, [0, 1])
    with track_progress("Reading") as progress_bar:
        progress_bar.advance(500, note="train.csv")
    assert capsys.readouterr().err == "Reading: 500  train.csv\n"


def test_remaining_time_includes_wait_for_concurrent_completions(capsys, monkeypatch):
    set_clock_readings(monkeypatch, [0, 1000, 1799, 1800, 2500])
    with track_progress("Runs", 40, completed=20) as progress_bar:
        for amount in (0, 1, 1, 0):
            progress_bar.advance(amount)
    first_line, _, *last_lines = capsys.readouterr().err.splitlines()
    assert first_line == "Runs: 20/40"
    assert last_lines == ["Runs: 22/40  4:30:00 left"] * 2


@pytest.mark.parametrize(("unit_count", "expected_rate"), [(None, "0.25"), (6000, "1,500")])
def test_progress_shows_throughput(unit_count, expected_rate, capsys, monkeypatch):
    set_clock_readings(monkeypatch, [10.0, 14.0])
    with track_progress("Training", 10, completed=2, unit="examples") as progress_bar:
        progress_bar.advance(note="loss 1.0", unit_count=unit_count)
    assert capsys.readouterr().err == f"Training: 3/10  0:00:28 left  {expected_rate} examples/s  loss 1.0\n"


@pytest.mark.parametrize(("level", "is_displayed"), [(logging.INFO, True), (logging.WARNING, False)])
def test_progress_bar_follows_log_level(level, is_displayed, capsys, caplog, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    with caplog.at_level(level, logger="t2t_mtl"), track_progress("Training", 10):
        logger.warning("message")
    output = capsys.readouterr().err
    assert "message\n" in output
    assert ("Training" in output) == is_displayed
