import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from runner import UserError
from runner.sweeps.heartbeat import Heartbeat
from runner.sweeps.store import TrialStore


def store_on(place="study.log", host=None):
    heartbeat = Heartbeat(Path("sweep"))
    heartbeat.owner["host"] = host or heartbeat.owner["host"]
    return TrialStore(place, "sweep", False, heartbeat), heartbeat


@pytest.mark.parametrize("place", ["study.log", "sqlite:///study.db"])
def test_only_one_concurrent_claim_wins(place):
    stores = [store_on(place)[0] for _ in range(3)]

    def claim_all(store):
        return [trial for x in range(6) if (trial := store.claim({"x": x}))]

    with ThreadPoolExecutor(3) as pool:
        won = [trial for trials in pool.map(claim_all, stores) for trial in trials]
    assert sorted((t.number, t.values["x"]) for t in won) == [(x + 1, x) for x in range(6)]
    stores[0].finish(won[0].entry, "stopped")
    again = [store.claim(won[0].values, won[0]) for store in stores]
    assert [t and (t.number, t.token) for t in again] == [(won[0].number, won[0].token), None, None]


def test_a_local_trial_is_abandoned_as_soon_as_its_process_dies():
    (first, heartbeat), (second, _) = store_on(), store_on()
    with pytest.raises(ZeroDivisionError), heartbeat.running():
        left, finished = first.claim({"x": 1}), first.claim({"x": 2})
        assert not second.is_abandoned(left)
        first.finish(finished.entry, "done", 1.0)
        raise ZeroDivisionError
    assert second.is_abandoned(left) and not second.is_abandoned(finished)


def test_a_remote_trial_is_taken_over_after_the_heartbeat_timeout(monkeypatch):
    (there, _), (here, _) = store_on(host="elsewhere"), store_on()
    trial, start = there.claim({"x": 1}), time.time()
    there.report(trial.entry, 3, 0.5)
    monkeypatch.setattr(time, "time", lambda: start + 500)
    assert there.send_heartbeat(trial.entry)
    monkeypatch.setattr(time, "time", lambda: start + 1000)
    assert not here.is_abandoned(here.trials()[0])
    monkeypatch.setattr(time, "time", lambda: start + 1200)
    (seen,) = here.trials()
    assert here.is_abandoned(seen) and here.claim(seen.values, seen).reports == {3: 0.5}
    assert not there.send_heartbeat(trial.entry)


@pytest.mark.parametrize(
    ("place", "cause"),
    [
        ("notes.txt", "not an Optuna journal"),
        ("a.db", "sqlite:///a.db"),
        ("nothing://me:secret@h/d", "nothing"),
    ],
)
def test_an_invalid_storage_is_refused_and_not_modified(monkeypatch, place, cause):
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    Path("notes.txt").write_text("mine")
    Path("a.db").write_text("SQLite format 3")
    with pytest.raises(UserError, match=cause) as refusal:
        store_on(place)
    assert "secret" not in str(refusal.value) and Path("notes.txt").read_text() == "mine"


HALF = b'{"op_code":8,"worker_id":"6f'


def claimed():
    return [trial.values["x"] for trial in store_on()[0].trials()]


@pytest.mark.parametrize("reopens", [True, False])
def test_half_a_line_from_a_full_disk_does_not_spoil_the_next(reopens):
    store, _ = store_on()
    store.claim({"x": 1})
    with Path("study.log").open("ab") as file:
        file.write(HALF)
    (store_on()[0] if reopens else store).claim({"x": 2})
    assert claimed() == [1, 2]


def test_a_journal_with_a_record_glued_to_half_a_line_opens():
    store, _ = store_on()
    store.claim({"x": 1}), store.claim({"x": 2})
    first, second, *rest = Path("study.log").read_bytes().splitlines(keepends=True)
    Path("study.log").write_bytes(b"".join([first, HALF, second, *rest]))
    assert claimed() == [1, 2]


def test_a_journal_truncated_anywhere_still_works():
    store_on()[0].claim({"x": 1})
    whole = Path("study.log").read_bytes()
    for length in range(1, len(whole), 23):
        Path("study.log").write_bytes(whole[:length])
        store_on()[0].claim({"x": 2})
        assert claimed()[-1] == 2
