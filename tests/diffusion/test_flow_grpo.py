"""Rewards and prompt files in flow_grpo's form."""

import numpy as np
import pytest
import torch
from PIL import Image

from orchestrator.monitor.image_log import read_index
from orchestrator.workers.flow_grpo import ImageReward
from shared.errors import InputError
from tests.diffusion.test_rewards import check

PIXELS = np.random.default_rng(0).integers(256, size=(2, 4, 6, 3), dtype=np.uint8)
IMAGES = [Image.fromarray(each) for each in PIXELS]
RED = list(PIXELS[..., 0].mean((1, 2)) / 255)


def call(function, images=IMAGES, **args):
    return ImageReward(function, args).function(images=images, prompts=["a"] * len(images), metadata=[{}] * len(images))


def returning(result):
    return lambda: lambda images, prompts, metadata: result


def test_a_factory_gets_a_device_and_its_function_the_pixels_from_0_to_1():
    seen = []

    def make(device, gain):
        def score(images, prompts, metadata):
            seen.append(images)
            return torch.full((len(images),), gain), {}

        assert device == torch.device("cpu")
        return score

    assert call(make, gain=2.0) == [{"score": 2}] * 2
    call(make, [IMAGES, IMAGES[::-1], IMAGES], gain=2.0)
    pictures, videos = seen
    assert (pictures.dtype, pictures.shape, videos.shape) == (torch.float32, (2, 3, 4, 6), (3, 2, 3, 4, 6))
    assert np.array_equal((pictures * 255).round().permute(0, 2, 3, 1), PIXELS)
    assert torch.equal(videos[1], pictures.flip(0))
    with pytest.raises(InputError, match=r"set args\.gain"):
        call(make)


def test_a_reward_that_takes_its_image_among_any_arguments_is_no_factory():
    def reward(device="cpu", **given):
        return given["image"].width

    assert ImageReward(reward, {}).function is reward
    assert call(lambda device, **more: returning(([more["gain"]] * 2, {}))(), gain=3) == [{"score": 3}] * 2


def test_a_function_named_directly_gets_the_type_that_it_is_written_for():
    def for_pil(images, prompts, metadata):  # it would take a tensor too, and misread it
        return [np.asarray(each)[..., 0].mean() / 255 for each in images], {}

    def for_tensor(images, prompts, metadata):
        return images[:, 0].mean((1, 2)), {}

    def forgiving(images: torch.Tensor, prompts, metadata):
        return [each[0].mean() if torch.is_tensor(each) else 0 for each in images], {}

    def for_array(images: np.ndarray, prompts, metadata):
        return images[..., 0].mean((1, 2)) / 255, {}

    def make():
        def score(images: list[Image.Image], prompts, metadata):
            return for_pil(images, prompts, metadata)

        return score

    for function in (for_pil, for_tensor, forgiving, for_array, make):
        assert [float(each["score"]) for each in call(function)] == pytest.approx(RED)
        assert bool(ImageReward(function, {}).warning) == (function in (for_pil, for_tensor))


def test_a_function_that_has_taken_pil_images_never_gets_a_tensor():
    def score(images, prompts, metadata):
        return [np.asarray(each).mean() / (len(prompts) - torch.is_tensor(images) - 1 or None) for each in images], {}

    function = ImageReward(score, {}).function
    function(images=IMAGES, prompts=["a", "a"], metadata=[])
    with pytest.raises(TypeError):
        function(images=IMAGES, prompts=["a"], metadata=[])


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        (
            (np.array([1, 2]), {"size": torch.tensor([3, 4]), "seconds": 5, "pictures": IMAGES}),
            [{"score": 1, "size": 3}, {"score": 2, "size": 4}],
        ),
        (
            ({"ocr": [-10, 1], "counting_accuracy": [-10, 1], "avg": [-20, 2]}, {}),
            [{"score": -20, "ocr": -10}, {"score": 2, "ocr": 1, "counting_accuracy": 1}],
        ),
        (
            ([0.5, 1], [0, 1], [0, 0], {"colors": [-10, 1]}, {"colors": [-10, 0]}),
            [
                {"score": 0.5, "accuracy": 0, "strict_accuracy": 0},
                {"score": 1, "accuracy": 1, "strict_accuracy": 0, "colors_accuracy": 1, "colors_strict_accuracy": 0},
            ],
        ),
        ((torch.tensor(3.0), {}), [{"score": 3}]),  # squeezed
        ((1, 2), (1, 2)),
        (({"score": 1}, {"score": 2}), ({"score": 1}, {"score": 2})),
    ],
)
def test_what_a_result_says_of_each_image(result, expected):
    assert call(returning(result), IMAGES[: len(expected)]) == expected


def test_a_function_named_directly_keeps_a_column_called_metadata(project):
    project.write_data("train.jsonl", [{"prompt": "a", "metadata": {"count": 3}}])
    project.set_reward(
        "def many_a(images, metadata): return [m['count'] + each.width for each, m in zip(images, metadata)]"
    )
    assert "grey image: many_a 19\n" in check(project)[0]


PACKAGE = {
    "colours.py": "def red(pixels): return pixels[:, 0].mean((1, 2))",
    "rewards.py": """
def mix(device, score_dict):
    from flow_grpo.colours import red
    print("made on", device)

    def score(images, prompts, metadata, ref_images=None, only_strict=True):
        assert ref_images is None
        parts = {"red": red(images), "count": [each.get("count", 0) for each in metadata]}
        total = [sum(weight * parts[name][i] for name, weight in score_dict.items()) for i in range(len(images))]
        return parts | {"strict": [only_strict] * len(images), "avg": total}, {}

    return score
""",
}


@pytest.mark.slow
def test_a_run_on_a_checkouts_rewards_and_prompts(project, train, monkeypatch):
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):  # the trainer's thread would, between two environments
        monkeypatch.setenv(name, "lo")
    (package := project.folder / "checkout" / "flow_grpo").mkdir(parents=True)
    for name, source in PACKAGE.items():
        (package / name).write_text(source)
    project.write_data("test.jsonl", [{"prompt": "b", "count": 3}])
    (project.folder / "train.txt").write_text('a sign, "open"\na cat\n')
    weights = {"score_dict": {"red": 2, "count": 1}}
    project.configure(reward={"function": "checkout/flow_grpo/rewards.py:mix", "args": weights})
    train(f"--max-steps 1 --env.0.data {project.folder / 'train.txt'}")
    for folder, count, prompts in (
        (project.run.train_images / "step_1", 0, {'a sign, "open"', "a cat"}),
        (project.run.eval_images / "step_1", 3, {"b"}),
    ):
        pictures = read_index(folder)
        red = [np.asarray(Image.open(folder / each.file))[..., 0].mean() / 255 for each in pictures]
        assert [each.reward for each in pictures] == pytest.approx([2 * each + count for each in red])
        assert {each.prompt for each in pictures} == prompts
    assert project.steps()[0]["env/letters/metric/mix/strict"] == 1
    assert project.evals()[0]["eval/letters/metric/mix/strict"] == 0
    assert project.run.log("rewards").read_text().count("made on cpu") == 1
