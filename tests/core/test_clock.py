"""The time left of a whole job, on a clock that the tests set."""

import time

import pytest

from jaxoff.cli import console
from jaxoff.core.clock import JobClock, Leg
from jaxoff.core.events import Note, Progress

LEGS = [Leg("write", 100), Leg("weigh", 100), Leg("fit", 800)]


def heard(timeline):
    """What a listener gets for these pairs of a time and an event, and the clock."""
    events = []
    times = iter(now for now, event in timeline if isinstance(event, Progress))
    clock = JobClock(events.append, now=lambda: next(times))
    clock.expect(LEGS)
    for _, event in timeline:
        clock(event)
    return events, clock


def test_it_starts_from_the_plan_and_learns_that_the_machine_is_slower():
    events, clock = heard(
        [
            (0, Progress("write", 0, 1)),
            (200, Progress("write", 1, 1)),
            (200, Progress("weigh", 0, 1)),
            (400, Progress("weigh", 1, 1)),
        ]
    )
    assert [event.job_share for event in events] == [0, 0.1, 0.1, 0.2]
    assert events[0].seconds_left == 1000
    assert events[-1].seconds_left == pytest.approx(1600, rel=0.2)
    assert clock.seconds == {"write": 200, "weigh": 200}


def test_a_task_is_timed_without_its_first_step():
    timeline = [(now, Progress("fit", done, 10)) for done, now in enumerate([0, 500, 510, 520])]
    assert heard(timeline)[0][-1].seconds_left == pytest.approx(70)


def test_what_an_earlier_run_has_done_does_not_count_as_quick():
    events, _ = heard([(0, Progress("fit", 5, 10)), (80, Progress("fit", 6, 10))])
    assert [event.seconds_left for event in events] == pytest.approx([400, 320])


def test_other_events_pass_as_they_are():
    events, _ = heard([(0, Note("hello")), (0, Progress("unplanned", 1, 2))])
    assert (events[0], events[1].job_share) == (Note("hello"), None)


def test_a_log_is_never_silent_for_long(monkeypatch, capsys):
    monkeypatch.setattr(console, "_MOST_SILENT_SECONDS", 0.02)
    log = ""
    deadline = time.monotonic() + 30
    with console.show_events() as listener:
        listener(Progress("fit", 0, 2, job_share=0.25, seconds_left=7200))
        while log.count("\n") < 3 and time.monotonic() < deadline:
            time.sleep(0.02)
            log += capsys.readouterr().err
    assert log.splitlines()[:3] == ["fit: 0/2, 25% of the job, 2.0 h left"] * 3
