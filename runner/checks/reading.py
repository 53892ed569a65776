from typing import Any

from runner.errors import UserError

_MOST_CHECKED = 20_000


def read_all(dataset: Any) -> str:
    """For `Task.dataset_trials`: all damaged items at once, where a run stops at the first."""
    count, faults = min(len(dataset), _MOST_CHECKED), []
    for index in range(count):
        try:
            dataset[index]
        except UserError as error:
            faults.append(str(error))
    if faults:
        raise UserError(f"{len(faults):,} of {count:,} cannot be read. {'. '.join(faults[:20])}")
    return f"{'all' if count == len(dataset) else 'the first'} {count:,} can be read"
