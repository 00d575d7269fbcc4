import os
import subprocess
import sys
import textwrap
import threading
import time

import pytest

from tftrace._log.disk import reader, stream, writer
from tftrace._log.disk.stream import Stream
from tftrace._log.events import Call, Dropped, Progress, Section, Unchecked
from tftrace._log.evidence import ReplayStarted

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs signals, fork or resource limits")
PRELUDE = """
import os, sys
from pathlib import Path
from tftrace._log.events import Call
from tftrace._log.disk.stream import Stream
stream = Stream(Path(sys.argv[1]), omit=(), disk_bytes=2**30, queue_bytes=2**27, on_loss=print, catch_up=bool)
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.tftrace"


def open_stream(path, disk_bytes=2**30, queue_bytes=2**27, on_loss=None):
    return Stream(
        path, omit=(), disk_bytes=disk_bytes, queue_bytes=2**27, on_loss=on_loss or [].append, catch_up=[].append
    )


def command(program, path):
    return [sys.executable, "-W", "ignore", "-c", PRELUDE + textwrap.dedent(program), str(path)]


def calls(count):
    return [Call("step", order=n, step=n) for n in range(count)]


def test_close_flushes_and_stops_the_thread_and_later_events_are_appended(path):
    before = threading.active_count()
    log = open_stream(path)
    for call in calls(3):
        log.put(call)
    log.close()
    log.close()
    assert threading.active_count() == before
    assert reader.read(path) == calls(3)
    log.put(ReplayStarted())
    assert reader.read(path) == [*calls(3), ReplayStarted()]


def test_a_restarted_job_keeps_the_earlier_logs(path):
    path.write_text("earlier")
    streams = [open_stream(path), open_stream(path)]
    for each in streams:
        each.close()
    assert [each.path.name for each in streams] == ["run.1.tftrace", "run.2.tftrace"]
    assert path.read_text() == "earlier"


def test_a_bad_path_fails_at_once(tmp_path):
    with pytest.raises(IsADirectoryError, match="it is a directory"):
        open_stream(tmp_path)
    with pytest.raises(FileNotFoundError, match=r"there is no directory .*absent"):
        open_stream(tmp_path / "absent" / "run.tftrace")


def test_steps_are_thinned_to_the_disk_budget_and_every_loss_is_counted(path):
    log = open_stream(path, disk_bytes=50_000)
    for event in [*calls(5000), Section("late", True), Progress({}, finished=True)]:
        log.put(event)
    log.close()
    events = reader.read(path)
    steps = [event.step for event in events if isinstance(event, Call)]
    assert path.stat().st_size <= 50_000
    assert steps[:200] == list(range(200))
    assert steps[-1] > 4000
    assert len(steps) + sum(event.count for event in events if isinstance(event, Dropped)) == 5000
    assert Section("late", True) in events


def test_a_stalled_disk_neither_blocks_training_nor_grows_the_queue(path, monkeypatch):
    monkeypatch.setattr(stream, "MAX_QUEUED_EVENTS", 10)
    log = open_stream(path)
    with log._lock:
        for event in [*calls(100), Section("kept", True)]:
            log.put(event)
    log.close()
    *kept, dropped = reader.read(path)
    assert kept == [*calls(10), Section("kept", True)]
    assert (dropped.what, dropped.count) == ("Call events", 90)


def test_an_event_that_cannot_be_encoded_loses_only_itself(path):
    log = open_stream(path)
    log.put(Call(object()))
    log.put(Call("sound"))
    log.close()
    events = reader.read(path)
    assert [event.function for event in events if isinstance(event, Call)] == ["sound"]
    assert [event.count for event in events if isinstance(event, Dropped)] == [1]


def test_nothing_is_appended_to_a_file_that_replaced_the_log(path):
    losses = []
    log = open_stream(path, on_loss=losses.append)
    log.close()
    writer.save(calls(1), path, overwrite=True, omit=())
    log.put(ReplayStarted())
    assert reader.read(path) == calls(1)
    assert "another file has taken its place" in losses[0]


@posix_only
def test_a_killed_process_leaves_a_log_that_says_it_is_unfinished(path):
    program = "for n in range(3): stream.put(Call('step', order=n, step=n))\ninput()"
    with subprocess.Popen(command(program, path), stdin=subprocess.PIPE) as process:
        for _ in range(1200):
            if path.exists() and path.read_bytes().count(b"\n") == 4:
                break
            time.sleep(0.05)
        process.kill()
    *events, gap = reader.read(path)
    assert events == calls(3)
    assert "never finished" in gap.reason


@posix_only
def test_a_full_disk_is_reported_once_and_the_written_part_opens(path):
    program = """
        import resource
        resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))
        for n in range(1000):
            stream.put(Call("step", order=n, step=n))
        stream.close()
        stream.put(Call("late"))
        print("training went on")
    """
    loss, *rest = subprocess.check_output(command(program, path), text=True).splitlines()
    assert "File too large" in loss
    assert rest == ["training went on"]
    *events, gap = reader.read(path)
    assert len(events) > 30
    assert events == calls(len(events))
    assert isinstance(gap, Unchecked)


@posix_only
def test_a_forked_child_writes_nothing(path):
    program = """
        stream.put(Call("before"))
        if os.fork() == 0:
            stream.put(Call("child"))
            stream.close()
            sys.exit()
        os.wait()
        stream.put(Call("after"))
    """
    subprocess.run(command(program, path), check=True)
    assert reader.read(path) == [Call("before"), Call("after")]
