"""The keys of [teacher]."""

from typing import Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from shared.config.section import Section, Url


class TeacherConfig(Section):
    """[teacher]: on-policy distillation. A fixed model scores the tokens that the student samples."""

    name: str | None = Field(default=None, min_length=1)
    """A hub id or a folder, with the student's vocabulary. Tandem starts a server for it, unless `urls` is set."""
    urls: list[Url] = []
    """Servers that run the teacher already: plain `vllm serve`, or the `inference` command."""
    weight: PositiveFloat = 1
    """A token's advantage gains this times the teacher's log-probability minus the student's."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """As model.dtype, for the server that Tandem starts."""
    gpus: PositiveInt = 1
    """GPUs for that server, from the end of the visible ones. A machine's only GPU is shared."""
    vllm_args: list[str] = []
    """More arguments for its `vllm serve`."""

    @model_validator(mode="after")
    def _check_keys_apply(self) -> Self:
        if not (self.name or self.urls):
            raise ValueError("needs the `name` of a model, or the `urls` of servers that run it")
        if self.urls and (key := self.first_changed("dtype", "gpus", "vllm_args")):
            raise ValueError(f"{key} has no effect with urls, where Tandem starts no server for the teacher")
        return self
