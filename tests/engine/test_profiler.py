"""`--profile`: timing and tracing a few training steps."""

import json
import re
from pathlib import Path

import pytest

from support import QUICK, contents, start


def test_profile_times_each_phase_and_changes_no_existing_file(cli):
    cli(QUICK)
    before = contents("work")
    out = cli(QUICK, "--profile").out
    times = dict(re.findall(r"(loading|forward|backward|update|total) +([\d.]+) ms", out))
    *parts, total = map(float, times.values())
    assert len(parts) == 4 and min(parts) > 0 and sum(parts) == pytest.approx(total, abs=0.3)
    trace = json.loads(Path("work/profile/trace.json").read_text())
    assert {"loading", "forward", "backward"} <= {
        event.get("name") for event in trace["traceEvents"]
    }
    assert before.items() <= contents("work").items()


def test_the_tracer_prints_nothing_of_its_own(monkeypatch):
    monkeypatch.delenv("KINETO_LOG_LEVEL", raising=False)
    process = start(f"{QUICK} --profile")
    assert process.communicate()[1] == "" and process.returncode == 0
