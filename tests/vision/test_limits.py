"""The limits on an image's bytes and on its pixels."""

import shutil

import pytest
from PIL import Image

from shared.config import ModelConfig
from shared.errors import InputError
from shared.modeling.vision.layout import load_image_processor
from tests.support.pipelines import edit_json


@pytest.mark.parametrize(
    ("image_args", "side"),
    [
        ({}, 64),
        ({"max_pixels": 256}, 16),
        ({"size": {"longest_edge": 256}}, 16),
        ({"size": {"shortest_edge": 64, "longest_edge": 1024}}, 32),
        ({"size": {"shortest_edge": 64, "longest_edge": 1024}, "max_pixels": 256}, 16),  # as in vLLM
    ],
)
def test_image_args_win_over_the_pixel_limits_in_the_models_file(tmp_path, vlm_of, image_args, side):
    shutil.copytree(vlm_of("qwen2_vl"), tmp_path, dirs_exist_ok=True)
    edit_json(tmp_path / "preprocessor_config.json", min_pixels=64, max_pixels=4096)
    processor = load_image_processor(ModelConfig(name=str(tmp_path), image_args=image_args))
    assert processor(images=[Image.new("RGB", (128, 128))])["image_grid_thw"].tolist() == [[1, side // 4, side // 4]]
    with pytest.raises(InputError, match="shortest_edge or longest_edge"):
        load_image_processor(ModelConfig(name=str(tmp_path), image_args={"size": {"height": 8, "width": 8}}))
