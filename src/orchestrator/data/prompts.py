"""From a row of the data to the messages that open an episode."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

import jinja2.meta
import jinja2.sandbox

from orchestrator.data.columns import BadRow, Row, key_of
from shared.config import EnvConfig
from shared.errors import InputError

Messages = list[dict[str, Any]]
Prompt = str | Messages


def _printable(value: Any) -> Any:
    if value is None or value != value or (isinstance(value, list) and is_prompt(value)):
        raise BadRow(f"has {json.dumps(value)[:80]} in a column that prompt_template writes as text")
    return value


_JINJA = jinja2.sandbox.SandboxedEnvironment(
    undefined=jinja2.StrictUndefined, keep_trailing_newline=True, finalize=_printable
)


class Prompts:
    """Makes a row's prompt, as one [[env]] table says."""

    def __init__(self, env: EnvConfig) -> None:
        self._env, self._template = env, None
        self.columns = [env.prompt_column]  # those that a prompt is made from
        if env.prompt_template is not None:
            try:
                self._template = _JINJA.from_string(env.prompt_template)
            except jinja2.TemplateSyntaxError as error:
                raise InputError(f"env {env.name}: prompt_template is no Jinja template: {error}") from None
            if not (names := jinja2.meta.find_undeclared_variables(_JINJA.parse(env.prompt_template))):
                raise InputError(f"env {env.name}: prompt_template uses no column. Write one as {{{{ question }}}}.")
            self.columns = sorted(names - {"row"})

    def is_in(self, row: Row) -> bool:
        return bool(self._template) or key_of(row, self._env.prompt_column) is not None

    def of(self, row: Row) -> Prompt:
        values = {}
        for name in self.columns:
            if (key := key_of(row, name)) is None:
                keys = "prompt_template" if self._template else "prompt_column"
                raise BadRow(
                    f"has no column {name!r}. Its columns are {list(row)}; "
                    f"choose among them with {keys} and answer_column"
                )
            values[name] = row[key]
        if self._template:
            text = self._template.render(values, row=row)
            if not text.strip() or (values and not any(str(value).strip() for value in values.values())):
                raise BadRow(f"has nothing in the columns that prompt_template uses. Its columns are {list(row)}")
            return text
        prompt = _unquoted(values[self._env.prompt_column])
        if not is_prompt(prompt):
            raise BadRow(
                f"has {json.dumps(prompt)[:80]} in the column {self._env.prompt_column!r}, where a prompt is text or "
                f"a list of messages with `role` and text as `content`. Its columns are {list(row)}"
            )
        if isinstance(prompt, list) and prompt[-1]["role"] == "assistant":
            raise BadRow("has a prompt that ends with the assistant's message, which would give the reply away")
        return prompt  # type: ignore[no-any-return]

    def opening(self, prompt: Prompt) -> Messages:
        """A prompt's own system message comes before `system_prompt`."""
        messages = as_messages(prompt)
        if self._env.system_prompt is None or messages[0]["role"] == "system":
            return messages
        return [{"role": "system", "content": self._env.system_prompt}, *messages]


def is_prompt(value: object) -> bool:
    if isinstance(value, list):
        return bool(value) and all(
            isinstance(each, dict)
            and "role" in each
            and (isinstance(each.get("content"), str) or each.get("tool_calls"))
            for each in value
        )
    return isinstance(value, str) and bool(value.strip())


def as_messages(prompt: Prompt) -> Messages:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)


def _unquoted(value: Any) -> Any:
    """A table's cell holds messages as text: as JSON, or as pandas writes them."""
    if not (isinstance(value, str) and re.match(r"""\[\s*\{\s*["'](role|content)["']""", value)):
        return value
    for parse in (json.loads, lambda text: ast.literal_eval(text.replace("}\n {", "}, {"))):  # numpy omits the commas
        with suppress(ValueError, SyntaxError, TypeError, RecursionError):
            return parse(value)
    raise BadRow(f"has a prompt that looks like chat messages, but is not valid JSON: {value[:80]!r}")
