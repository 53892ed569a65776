"""`--callback WandB`."""

import os
import platform
from collections.abc import Sequence
from itertools import groupby
from typing import Any, Literal

import numpy as np

from runner.console import warn
from runner.errors import import_extra
from runner.trackers.base import Seconds, Tracker
from runner.trackers.outbox import Point

#: How often W&B writes its file. By default a kill would lose the last 15 seconds.
_FLUSH_SECONDS = 0.1


class WandB(Tracker):
    """Sends the config, curves, images, histograms and final scores to Weights & Biases.

    Args:
        project: The project. By default WANDB_PROJECT, or runner.
        entity: The team or user. By default the one that you are logged in with.
        run_name: The run's name. By default its folder.
        group: The run's group. By default a sweep's trials share one.
        tags: Tags for the run.
        mode: offline only writes files, for `wandb sync`. By default WANDB_MODE, or online.
        timeout: How many seconds to wait for the server at the end of the run.
    """

    title, key = "W&B", "wandb"
    arrays_at_once = 64

    def __init__(
        self,
        project: str | None = None,
        entity: str | None = None,
        run_name: str | None = None,
        group: str | None = None,
        tags: tuple[str, ...] = (),
        mode: Literal["online", "offline"] | None = None,
        timeout: Seconds = 60,
    ) -> None:
        super().__init__(timeout)
        self._wandb = import_extra("wandb", "wandb")
        project = project or os.environ.get("WANDB_PROJECT") or "runner"
        self._arguments = {"project": project, "entity": entity, "tags": tags or None}
        self._run_name, self._group = run_name, group
        self._mode: str | None = mode
        self._tracked: Any = None

    def prepare(self) -> None:
        self._wandb.setup()  # It starts W&B's own process, and needs no network.
        platform.platform()  # W&B asks for this, which runs `uname` the first time.

    def connect(self) -> str:
        if self._tracked is None:  # Once it has started, W&B's own process does the retrying.
            self._tracked = self._start()
        if self._tracked.offline:
            return f"offline; `wandb sync {self._tracked.settings.sync_dir}` uploads it"
        return str(self._tracked.url)

    def _start(self) -> Any:
        mode = self._mode or self._wandb.setup().settings.mode
        # Without a key, `init` would ask for one in the middle of the progress bars.
        if mode == "online" and not self._wandb.login(prompt=False, verify=False):
            self._messages.append((warn, "you are not logged in to W&B, so it runs offline"))
            mode = "offline"
        settings = self._wandb.Settings(silent=True, console="off", disable_git=True)
        if hasattr(settings, "x_transaction_log_flush_interval"):  # W&B marks it as experimental.
            settings.x_transaction_log_flush_interval = _FLUSH_SECONDS
        tracked = self._wandb.init(
            **self._arguments,
            id=self.outbox.run_id,
            resume="allow" if mode == "online" else None,
            reinit="create_new",
            name=self._run_name or str(self.folder),
            group=self._group or self.run.sweep,
            config=None if self.adds_to_training else dict(self.run.config),
            allow_val_change=True,
            dir=self.folder,
            mode=mode,
            settings=settings,
        )
        # W&B's own step only counts calls, and cannot go back to a validation after a resume.
        tracked.define_metric("step", hidden=True)
        tracked.define_metric("*", step_metric="step")
        return tracked

    def send_points(self, points: Sequence[Point]) -> None:
        for step, of_step in groupby(points, lambda point: point.step):
            self._tracked.log({point.name: point.value for point in of_step} | {"step": step})

    def send_image(self, name: str, step: int, image: np.ndarray) -> None:
        self._tracked.log({name: self._wandb.Image(image), "step": step})

    def send_histogram(self, name: str, step: int, counts: np.ndarray, edges: np.ndarray) -> None:
        self._tracked.log({name: self._wandb.Histogram(np_histogram=(counts, edges)), "step": step})

    def wait_until_stored(self) -> None:
        self._tracked.summary.get("step")  # Once W&B's process has answered, it has everything.
        self._closing.wait(3 * _FLUSH_SECONDS)  # At the end, `finish` flushes.

    def finish(self, scores: Sequence[Point], status: str) -> None:
        self._tracked.summary.update({point.name: point.value for point in scores})
        self._tracked.finish(exit_code=int(status == "failed"))
