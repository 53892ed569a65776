import time

import pytest

from runner import read_ahead, threaded_map


def counting(made, fails_at=None):
    for number in range(12):
        if number == fails_at:
            raise OSError("unreadable")
        made.append(number)
        yield number


@pytest.mark.parametrize("threads", [0, 1, 3])
def test_results_keep_their_order_and_read_ahead_is_bounded(threads):
    def slow_if_even(number):
        time.sleep(0.01 * (1 - number % 2))
        return -number

    made, ahead = [], []
    for count, result in enumerate(threaded_map(slow_if_even, read_ahead(counting(made)), threads)):
        assert result == -count
        ahead.append(len(made) - count)
    assert len(ahead) == 12 and max(ahead) <= threads + 2


def test_falsy_items_are_read():
    assert list(read_ahead([0, None, [], 1])) == [0, None, [], 1]


def test_items_read_before_an_error_are_still_written():
    def write(number):
        time.sleep(0.01)
        written.append(number)

    written = []
    with pytest.raises(OSError, match="unreadable"):
        list(threaded_map(write, read_ahead(counting([], fails_at=4)), 1))
    assert written == [0, 1, 2, 3]


def test_a_write_error_stops_the_reading():
    made = []
    with pytest.raises(ZeroDivisionError):
        list(threaded_map(lambda number: 1 / (number - 2), counting(made), 1))
    assert made == [0, 1, 2, 3]
