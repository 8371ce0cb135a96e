"""The built-in algorithms: the key that chooses each, its table, and what it needs of the other processes."""

from pydantic import PositiveFloat

from shared.config.model import ServedModelConfig

SERVED_MODELS = ("teacher",)  # the tables that name a further model


class TeacherConfig(ServedModelConfig):
    """[teacher]: on-policy distillation. A fixed model scores the tokens that the student samples."""

    weight: PositiveFloat = 1
    """A token's advantage gains this times the teacher's log-probability minus the student's."""
