"""What the buffer needs to go back to its last checkpoint, without losing the work that is still good."""

from dataclasses import replace

from orchestrator.buffer.groups import Group


class UndoLog:
    """The groups that steps have ended since the last checkpoint.

    Rollouts are kept only if all their tokens came from weights that a checkpoint holds, so only a few batches' are.
    """

    def __init__(self, saved_step: int, ckpt_interval: int) -> None:
        self.saved_step = saved_step  # that of the newest committed checkpoint, or the one that the run started from
        self._interval = ckpt_interval
        self._steps: dict[int, list[Group]] = {}

    def record(self, step: int, groups: list[Group]) -> None:
        checkpointed = max(self.saved_step, (step - 1) // self._interval * self._interval)  # it may be on its way
        self._steps[step] = [
            replace(group, rollouts=group.rollouts if group.newest_version <= checkpointed else ()) for group in groups
        ]

    def mark_saved(self, step: int) -> None:
        self.saved_step = step
        self._steps = {later: groups for later, groups in self._steps.items() if later > step}

    def take_all(self) -> list[Group]:
        steps, self._steps = self._steps, {}
        return [group for groups in steps.values() for group in groups]
