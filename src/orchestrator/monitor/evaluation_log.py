"""An evaluation's file in `evaluations/`, with a row for each rollout, and its pictures."""

import json
from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from orchestrator.data.columns import MISSING
from orchestrator.envs.environment import Environment
from orchestrator.monitor.image_log import ImageLog, group_name
from orchestrator.monitor.rollout_log import EVALUATION_FIELDS, write_rows
from orchestrator.rewards.arguments import answer_of
from orchestrator.rollouts.records import ROLLOUT_FIELDS, SUMMARY_FIELDS, to_record
from orchestrator.rollouts.rollout import CALLS, Rollout
from orchestrator.scheduling.evaluation import Results
from shared.config import Config
from shared.runtime.layout import RunFolder
from shared.runtime.logs import encodable

_FIELDS: dict[str, pa.DataType] = EVALUATION_FIELDS | SUMMARY_FIELDS | {"attachments": ROLLOUT_FIELDS["attachments"]}


class EvaluationLog:
    """Keeps text, rewards and an agent's calls. Token ids are left out, since nothing is trained on them."""

    def __init__(self, config: Config, run: RunFolder, envs: Mapping[str, Environment]) -> None:
        self._run, self._envs = run, envs
        self._images = ImageLog.half_of(config, run.eval_images)

    def write(self, step: int, results: Results) -> None:
        groups = [(env, problem_id, group) for env, own in results.items() for problem_id, group in enumerate(own)]
        self._images.write(step, ((group_name(env, number), env, number, group) for env, number, group in groups))
        rows = []
        for group_id, (env, problem_id, group) in enumerate(groups):
            common = {"step": step, "env": env, "problem_id": problem_id, "group_id": group_id}
            common["answer"] = self._answer(env, problem_id)
            rows += [common | _row(rollout) for rollout in group]
        write_rows(self._run.evaluation_at(step), rows, _FIELDS)

    def _answer(self, name: str, problem_id: int) -> str | None:
        env = self._envs[name]
        answer = answer_of(env.problems[problem_id], env.config)
        if answer is MISSING or answer is None:
            return None
        text = answer if isinstance(answer, str) else json.dumps(answer, ensure_ascii=False, default=str)
        return encodable(text)


def _row(rollout: Rollout) -> dict[str, Any]:
    record = to_record(rollout)
    record["attachments"] = [each for each in record["attachments"] if each["name"] == CALLS]
    return record | {"outcome": "failed" if rollout.failure else "scored", "reason": rollout.failure}
