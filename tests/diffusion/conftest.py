import pytest

from tests.support.project import ImageProject


@pytest.fixture
def kind():
    return "ddpm"


@pytest.fixture
def project(tmp_path, pipeline_of, kind):
    from tests.support.pipelines import GUIDANCE

    return ImageProject(tmp_path, pipeline_of(kind), GUIDANCE.get(kind, 1.0))
