"""`--callback MLflow`."""

import logging
import os
import re
import time
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import urlsplit

import numpy as np

from runner.components.text import to_text
from runner.console import warn
from runner.errors import UserError, import_extra
from runner.trackers.base import Seconds, Tracker
from runner.trackers.outbox import Point

_STATUS = {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}
_MAX_NAME_LENGTH, _MAX_VALUE_LENGTH = 200, 6000
#: The client's own retries would hide an outage for minutes, and it would print to the screen.
_ENVIRONMENT = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}


class MLflow(Tracker):
    """Sends the config, curves, images and final scores to MLflow.

    Args:
        tracking_uri: The server or database. By default MLFLOW_TRACKING_URI, or MLflow's own.
        experiment: The experiment, which is created if needed. By default MLFLOW_EXPERIMENT_NAME,
            or runner.
        run_name: The run's name. By default its folder.
        tags: Tags for the run, as in `team=vision`.
        timeout: How many seconds to wait for the server at the end of the run.
    """

    title, key = "MLflow", "mlflow"

    def __init__(
        self,
        tracking_uri: str | None = None,
        experiment: str | None = None,
        run_name: str | None = None,
        tags: dict[str, str] | None = None,
        timeout: Seconds = 60,
    ) -> None:
        super().__init__(timeout)
        if tracking_uri and re.match(r"[\w+]+://[^/]*:[^/]*@", tracking_uri):
            raise UserError(
                "checkpoints would store its password; set MLFLOW_TRACKING_URI instead",
                parameter="tracking_uri",
            )
        self._mlflow = import_extra("mlflow", "mlflow")
        self._uri = tracking_uri or self._mlflow.get_tracking_uri()
        self._experiment = experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME") or "runner"
        self._run_name, self._tags = run_name, tags or {}
        self._added_variables: list[str] = []
        self._names: dict[str, str] = {}

    def prepare(self) -> None:
        logging.getLogger("mlflow.store.db.utils").setLevel(logging.WARNING)
        self._added_variables = [name for name in _ENVIRONMENT if name not in os.environ]
        os.environ.update({name: _ENVIRONMENT[name] for name in self._added_variables})

    def close(self) -> None:
        super().close()
        for name in self._added_variables:
            os.environ.pop(name, None)

    def connect(self) -> str:
        client = self._client = self._mlflow.MlflowClient(self._uri)
        known = client.get_experiment_by_name(self._experiment)
        experiment = known.experiment_id if known else self._create_experiment()
        tags = dict(self._tags)
        if self.run.sweep:
            parent = self._find_or_create(experiment, self.run.sweep, self.run.sweep, {})
            client.set_terminated(parent.info.run_id)  # No trial knows that it is the last.
            tags["mlflow.parentRunId"] = parent.info.run_id
        name = self._run_name or str(self.folder)
        found = self._find_or_create(experiment, self.outbox.run_id, name, tags)
        self._run_id = found.info.run_id
        client.update_run(self._run_id, "RUNNING")
        if not found.data.params:  # It is new to this server, whatever another one has received.
            self.outbox.last_steps = {}
        # A killed run may have sent more than it noted.
        self._server_steps = {each.key: each.step for each in found.data.to_proto().metrics}
        if not self.adds_to_training:
            self._send_config(found.data.params)
        server = urlsplit(self._uri)
        address = self._uri.replace(server.netloc, server.netloc.rpartition("@")[2], 1)
        if server.scheme not in ("http", "https"):
            return f"run {self._run_id} in {address}"
        return f"{address.rstrip('/')}/#/experiments/{experiment}/runs/{self._run_id}"

    def _create_experiment(self) -> str:
        try:
            return str(self._client.create_experiment(self._experiment))
        except self._mlflow.MlflowException:
            if not (created := self._client.get_experiment_by_name(self._experiment)):
                raise
            return str(created.experiment_id)  # Another trial was faster.

    def _find_or_create(self, experiment: str, key: str, name: str, tags: dict[str, str]) -> Any:
        """Return the run with our `key` as a tag. If two trials create it at once, one is kept."""
        key = _valid_name(key)

        def find() -> Any:
            runs = self._client.search_runs([experiment], f"tags.runner_id = '{key}'")
            return min(runs, key=lambda run: (run.info.start_time, run.info.run_id), default=None)

        if found := find():
            return found
        own = self._client.create_run(experiment, tags=tags | {"runner_id": key}, run_name=name)
        if (found := find() or own).info.run_id != own.info.run_id:
            self._client.delete_run(own.info.run_id)
        return found

    def _send_config(self, known: Mapping[str, str]) -> None:
        """Send the settings. MLflow cannot change one, so a resume's new values become tags."""
        entities, params, tags = self._mlflow.entities, [], []
        for flag, value in self.run.config.items():
            text = (value if isinstance(value, str) else to_text(value))[:_MAX_VALUE_LENGTH]
            if (name := _valid_name(flag)) not in known:
                params.append(entities.Param(name, text))
            elif known[name] != text:
                tags.append(entities.RunTag(f"resumed_with.{name}", text))
        self._client.log_batch(self._run_id, params=params, tags=tags)

    def send_points(self, points: Sequence[Point]) -> None:
        steps = self._server_steps
        self._log_metrics([p for p in points if p.step > steps.get(_valid_name(p.name), -1)])

    def _log_metrics(self, points: Sequence[Point]) -> None:
        for name in dict.fromkeys(point.name for point in points):
            if (other := self._names.setdefault(_valid_name(name), name)) != name:
                self._messages.append((warn, f"MLflow shows {other} and {name} as one curve"))
        metric, now = self._mlflow.entities.Metric, int(1000 * time.time())
        metrics = [metric(_valid_name(p.name), float(p.value), now, p.step) for p in points]
        self._client.log_batch(self._run_id, metrics, synchronous=True)

    def send_image(self, name: str, step: int, image: np.ndarray) -> None:
        key = _valid_name(name).encode("ascii", "backslashreplace").decode().replace("\\", "_")
        self._client.log_image(self._run_id, image, key=key[:120], step=step, synchronous=True)

    def finish(self, scores: Sequence[Point], status: str) -> None:
        own = [point for point in scores if point.name.startswith(("best/", "last/"))]
        self.send_points(own)  # The server may have these already, but not a new evaluation's.
        self._log_metrics([point for point in scores if point not in own])
        self._client.set_terminated(self._run_id, _STATUS[status])


def _valid_name(name: str) -> str:
    """Replace what MLflow refuses: odd characters, and parts that would mean a relative path."""
    parts = re.sub(r"[^\w./ -]", "_", name[:_MAX_NAME_LENGTH]).split("/")
    return "/".join(re.sub(r"^\.+|^$", "_", part) for part in parts)
