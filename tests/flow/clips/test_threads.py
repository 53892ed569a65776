import time

import pytest

from runner_flow.clips.threads import mapped, read_ahead


def counting(made, fails_at=None):
    for number in range(12):
        if number == fails_at:
            raise OSError("unreadable")
        made.append(number)
        yield number


@pytest.mark.parametrize("threads", [0, 1, 3])
def test_the_order_holds_and_little_is_made_ahead(threads):
    def slow_if_even(number):
        time.sleep(0.01 * (1 - number % 2))
        return -number

    made, ahead = [], []
    for count, outcome in enumerate(mapped(slow_if_even, read_ahead(counting(made)), threads)):
        assert outcome == -count
        ahead.append(len(made) - count)
    assert len(ahead) == 12 and max(ahead) <= threads + 2


def test_items_that_count_as_false_are_read():
    assert list(read_ahead([0, None, [], 1])) == [0, None, [], 1]


def test_what_was_read_before_a_fault_is_written():
    def write(number):
        time.sleep(0.01)
        written.append(number)

    written = []
    with pytest.raises(OSError, match="unreadable"):
        list(mapped(write, read_ahead(counting([], fails_at=4)), 1))
    assert written == [0, 1, 2, 3]


def test_a_fault_in_writing_stops_the_reading():
    made = []
    with pytest.raises(ZeroDivisionError):
        list(mapped(lambda number: 1 / (number - 2), counting(made), 1))
    assert made == [0, 1, 2, 3]
