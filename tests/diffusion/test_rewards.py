"""Rewards that take an image, in their worker processes."""

import asyncio
import io

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from shared.errors import InputError
from shared.modeling.image_scorer import ImageScorer
from tandem.check import ImageCheck
from tests.support.pipelines import clip_text_fields, clip_tokenizer

VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION |= {"image_size": 8, "patch_size": 4, "initializer_range": 0.5}
IMAGES = [Image.fromarray(each) for each in np.random.default_rng(0).integers(256, size=(5, 16, 16, 3), dtype=np.uint8)]


@pytest.fixture(scope="module")
def scorers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scorers")
    torch.manual_seed(0)
    pixels = transformers.CLIPImageProcessorPil(size={"shortest_edge": 8}, crop_size=8)
    config = transformers.CLIPConfig(text_config=clip_text_fields(), vision_config=VISION, projection_dim=8)
    transformers.CLIPModel(config).save_pretrained(folder / "clip")
    transformers.CLIPProcessor(pixels, clip_tokenizer()).save_pretrained(folder / "clip")
    config = transformers.ViTConfig(**VISION, id2label={0: "dog", 1: "tabby, tabby cat"})
    transformers.ViTForImageClassification(config).save_pretrained(folder / "vit")
    pixels.save_pretrained(folder / "vit")
    return folder


def check(project, flags=""):
    lines = []
    result = ImageCheck(project.config(f"--eval.env [] {flags}"), None, 1, lines.append)
    asyncio.run(result.run())
    return "\n".join(lines), result.faults


def test_a_reward_takes_an_image_or_the_groups_with_the_prompt_and_columns(project):
    project.set_reward(
        "def one(image, prompt, answer): return image.width + len(prompt) + answer\n"
        "def group(images, prompts): return [len(images) + each.getpixel((0, 0))[0] for each in images]"
    )
    project.configure(reward=["rewards.py:one", "rewards.py:group", "jpeg_compressibility"])
    Image.new("RGB", (16, 16), (128,) * 3).save(file := io.BytesIO(), "JPEG", quality=95)
    shown, faults = check(project)
    assert not faults and "grey image: one 17\n" in shown and "grey image: group 130\n" in shown
    assert f"grey image: jpeg_compressibility {-file.tell() / 1000:.3g}" in shown


@pytest.mark.parametrize(
    ("kind", "row", "reward", "message"),
    [
        ("ddpm", {"prompt": "a"}, "def many_a(completion): return 1", "makes no text: let it take `image`"),
        ("sd", {"text": "a"}, "def many_a(image): return 1", "row 1 has no column 'prompt'"),
        ("sd", {"prompt": [{"role": "user", "content": "a"}]}, "def many_a(image): return 1", "takes plain text"),
    ],
)
def test_rows_and_rewards_that_do_not_fit(project, kind, row, reward, message):
    project.write_data("train.jsonl", [row])
    project.set_reward(reward)
    with pytest.raises(InputError, match=message):
        check(project)


def test_an_image_text_model_scores_calls_in_batches_as_it_would_alone(scorers):
    scorer, sizes, prompts = ImageScorer(str(scorers / "clip"), batch_size=3), [], ["a", "a", "b cd", "a", "e"]
    scorer._model.vision_model.register_forward_hook(lambda _, inputs, output: sizes.append(len(output.pooler_output)))

    async def main():
        return await asyncio.gather(*map(scorer, ([image] for image in IMAGES), prompts))

    model, processor = (
        kind.from_pretrained(scorers / "clip") for kind in (transformers.CLIPModel, transformers.CLIPProcessor)
    )
    inputs = [
        processor(text=text, images=image, return_tensors="pt") for image, text in zip(IMAGES, prompts, strict=True)
    ]
    expected = [(model(**each).logits_per_image / model.logit_scale.exp()).item() for each in inputs]
    assert asyncio.run(main()) == pytest.approx(expected, abs=1e-5) and sizes == [3, 2]


@pytest.mark.slow
def test_a_classifier_gives_its_labels_probability_from_one_worker(project, scorers):
    project.configure(
        reward={"function": "image_scorer", "args": {"model": str(scorers / "vit"), "label": "tabby cat"}}
    )
    classify = transformers.pipeline("image-classification", str(scorers / "vit"))
    [expected] = [each["score"] for each in classify(Image.new("RGB", (16, 16), (128,) * 3)) if each["label"] != "dog"]
    assert f"grey image: image_scorer {expected:.3g}" in check(project)[0]


@pytest.mark.parametrize(
    ("model", "args", "message"),
    [
        ("vit", {}, "should name one of"),
        ("vit", {"label": "dgo"}, "such as .'dog'"),
        ("clip", {"label": "a"}, "no image classifier"),
    ],
)
def test_a_scorer_that_does_not_fit_its_args(scorers, model, args, message):
    with pytest.raises(InputError, match=message):
        ImageScorer(str(scorers / model), **args)
