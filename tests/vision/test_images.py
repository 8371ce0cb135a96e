"""From a row's images, however they were saved, to the bytes and the token ids that the model gets."""

import asyncio
import base64
import functools
import io
import json

import datasets
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image
from transformers import Idefics3Processor

from orchestrator.algorithms.loading import open_algorithm
from orchestrator.data.binary import pack_image
from orchestrator.data.problems import read_problems
from orchestrator.data.prompts import Prompts
from orchestrator.data.tokenizer import Tokenizer
from orchestrator.workers.pool import WorkerPools
from shared.config import EnvConfig, ModelConfig
from shared.errors import InputError
from shared.modeling.vision import files
from shared.modeling.vision.layout import load_image_processor
from shared.runtime.teardown import Teardown
from tests.support.project import Project
from tests.support.vision import picture

IMAGE = picture(0)
URL = files.as_data_url(IMAGE)


def user(*parts):
    return [
        {
            "role": "user",
            "content": [{"type": "text", "text": each} if isinstance(each, str) else each for each in parts],
        }
    ]


def conversation_of(data, **keys):
    env = EnvConfig(data=str(data), **keys)
    row, prompts = read_problems(env)[0], Prompts(env)
    return prompts.conversation(row, prompts.of(row))


SPELLINGS = {
    "a path": {"prompt": "abc", "image": "in/a b.png"},
    "a list as text": {"prompt": "abc", "image": "['in/a b.png']"},
    "a data URL": {"prompt": "abc", "image": URL},
    "verl's mark": {"prompt": [{"role": "user", "content": "<image>abc"}], "image": [{"image": "in/a b.png"}]},
    "TRL's empty part": {"prompt": user({"type": "image", "text": None}, "abc"), "image": ["in/a b.png"]},
    "OpenAI's part": {"messages": user({"type": "image_url", "image_url": {"url": URL}}, "abc")},
    "a part of the Responses API": {"prompt": user({"type": "input_image", "image_url": URL}, "abc")},
    "transformers' part": {"prompt": user({"type": "image", "path": "in/a b.png"}, "abc")},
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_gives_the_same_conversation(tmp_path, spelling):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a b.png").write_bytes(IMAGE)
    (tmp_path / "data.jsonl").write_text(json.dumps(row := SPELLINGS[spelling]))
    found = conversation_of(tmp_path / "data.jsonl", image_column="image" if "image" in row else None)
    assert (found.messages, found.images) == ([{"role": "user", "content": "<image>abc"}], (IMAGE,))


@pytest.mark.parametrize(
    "value", [IMAGE, Image.open(io.BytesIO(IMAGE)), [Image.open(io.BytesIO(IMAGE))]], ids=["bytes", "one", "list"]
)
@pytest.mark.parametrize("save", ["to_parquet", "save_to_disk"])
def test_bytes_and_the_image_type_of_datasets(tmp_path, value, save):
    path = tmp_path / ("data.parquet" if save == "to_parquet" else "data")
    getattr(datasets.Dataset.from_list([{"prompt": "abc", "picture": value}]), save)(path)
    [image] = conversation_of(path, image_column="picture").images
    assert np.array_equal(files.decode(image), files.decode(IMAGE))


def saved(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def turned():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return saved(Image.new("RGB", (2, 4), (128,) * 3), "JPEG", exif=exif)


@pytest.mark.parametrize(
    ("file", "level"),
    [
        (saved(Image.new("L", (4, 2), 128)), 128),
        (saved(Image.new("I;16", (4, 2), 128 << 8)), 128),
        (saved(Image.new("RGBA", (4, 2), (0, 0, 0, 0))), 255),
        (saved(Image.new("P", (4, 2), 0), "GIF", transparency=0), 255),
        (saved(Image.new("CMYK", (4, 2), (127, 127, 127, 0)), "JPEG"), 128),
        (saved(Image.new("RGB", (4, 2), (128,) * 3), "WEBP", lossless=True), 128),
        (turned(), 128),
    ],
    ids=["grey", "16 bits", "transparent", "palette", "CMYK", "WebP", "turned by its EXIF"],
)
def test_any_file_becomes_an_upright_rgb_image(file, level):
    image = files.decode(result := files.normalized(file))
    assert (image.mode, image.size) == ("RGB", (4, 2)) and np.abs(np.asarray(image, int) - level).max() <= 1
    assert files.normalized(result) == result


@pytest.mark.slow
@pytest.mark.parametrize(("mode", "sizes"), [("RGB", [(4000, 3000)]), ("RGBA", [(2000, 1500)] * 3)])
def test_small_files_are_taken_though_as_pngs_they_would_be_too_large(tmp_path, mode, sizes):
    photo = Image.open(io.BytesIO(picture(0, (400, 300)))).resize(sizes[0]).convert(mode)
    photo.putpixel((0, 0), (0,) * len(mode))
    (tmp_path / "photo.webp").write_bytes(file := saved(photo, "WEBP", method=0))
    pixels = files.decode(file).convert("RGB")
    assert len(file) * len(sizes) < files.MAX_BYTES < len(saved(pixels, compress_level=1)) * len(sizes)
    (tmp_path / "data.jsonl").write_text(json.dumps({"prompt": "abc", "image": ["photo.webp"] * len(sizes)}))
    images = conversation_of(tmp_path / "data.jsonl", image_column="image").images
    assert [files.size_of(each) for each in images] == sizes and sum(map(len, images)) <= files.MAX_BYTES
    assert images == (file,) if mode == "RGB" else files.media_type_of(images[0]) == "image/jpeg"


@pytest.mark.parametrize(
    ("row", "said"),
    [
        ({"image": "gone.png"}, "has an image 'gone.png' that cannot be used: there is no file"),
        ({"image": "cut.png"}, "it is broken"),
        ({"image": "train.jsonl"}, "none of the formats"),
        ({"image": "wide.png"}, "more than the limit of 50,000,000 pixels"),
        ({"image": "heavy.png"}, "larger than the limit of 16 MB"),
        ({"image": "depth.tif"}, "32-bit numbers"),
        ({"image": "thin.png"}, "aspect ratio"),
        ({"image": "https://example.invalid/a.png"}, "fetches no URLs"),
        ({"image": f"data:image/png;base64,{base64.b64encode(b'no').decode()}"}, "none of the formats"),
        ({"image": 7}, "is no path"),
        ({"image": None}, "has no image in the column"),
        ({"image": ["0.png"] * 65}, "the limit is 64"),
        ({"image": ["0.png"] * 9}, "leaves no room"),
        ({"image": "0.png", "prompt": "<image><image>"}, "places for 2 images, but image_column gives 1"),
        ({"image": "0.png", "prompt": "<|image_pad|>"}, "its text has 2 of the model's tokens"),
    ],
)
def test_a_bad_image_names_its_row_before_training(tmp_path, vlm_of, row, said):
    project = Project(tmp_path, vlm_of("qwen2_vl"))
    makers = {
        "0.png": lambda: IMAGE,
        "cut.png": lambda: IMAGE[:200],
        "wide.png": lambda: saved(Image.new("1", (8000, 7000))),
        "heavy.png": lambda: IMAGE + bytes(16 << 20),
        "depth.tif": lambda: saved(Image.new("F", (4, 4), 0.5), "TIFF"),
        "thin.png": lambda: picture(0, (900, 2)),
    }
    for name in [name for name in makers if name in ("0.png", row["image"])]:
        (tmp_path / name).write_bytes(makers[name]())
    project.write_data("train.jsonl", [{"prompt": "abc", "image": "0.png"}, {"prompt": "abc"} | row])
    with pytest.raises(InputError, match="row 2") as error:
        check(project)
    assert said in str(error.value)


@pytest.mark.parametrize(
    ("row", "sign"),
    [
        ({"prompt": "<image>a"}, "<image> in its prompt"),
        ({"image": "0"}, "a column 'image'"),
        ({"file_name": "0.PNG"}, "a column 'file_name'"),
        ({"figures": [pack_image(b"")]}, "a column 'figures'"),
    ],
)
@pytest.mark.parametrize("flags", ["", "--supervised --group-size 1"])
def test_images_that_the_model_would_not_see_are_refused(tmp_path, vlm_of, row, sign, flags):
    project, plain = Project(tmp_path, vlm_of("qwen2_vl")), {"prompt": "abc", "answer": "a"}
    project.write_data("train.jsonl", [plain | {"image": None, "images": [], "has_image": True}, plain | row])
    with pytest.raises(InputError, match=f"row 2 has {sign}, but the model would see no image"):
        check(project, flags)
    check(project, f"{flags} --env.0.image-column=")


def check(project, flags="--env.0.image-column image"):
    config = project.config(flags)

    async def main():
        async with Teardown() as teardown:
            await open_algorithm(config, config.env, WorkerPools(project.folder / "log", teardown))

    asyncio.run(main())


def test_a_model_that_cannot_see_and_a_misspelt_setting_are_refused(project, vlm_of):
    project.write_data("train.jsonl", [{"prompt": "abc", "image": URL}])
    with pytest.raises(InputError, match=r"row 1 has an image, but .* is of the type llama"):
        check(project)
    with pytest.raises(InputError, match=r"image_args\.max_pixel: "):
        load_image_processor(ModelConfig(name=str(vlm_of("qwen2_vl")), image_args={"max_pixel": 1}))


@pytest.fixture(scope="module")
def tokenizer_of(vlm_of):
    return functools.cache(lambda kind: Tokenizer(ModelConfig(name=str(vlm_of(kind)))))


@settings(max_examples=60)
@given(
    kind=st.sampled_from(["idefics3", "qwen2_vl"]),
    sizes=st.lists(st.tuples(*[st.integers(1, 90)] * 2), min_size=1, max_size=3),
)
def test_the_tokens_are_those_of_the_real_processor_and_collapse_again(tokenizer_of, kind, sizes):
    tokenizer, images = tokenizer_of(kind), tuple(picture(0, size) for size in sizes)
    token, processor = "<image>" if kind == "idefics3" else "<|image_pad|>", load_image_processor(tokenizer.model)
    text, decoded = f"a{token}" * len(images), [files.decode(each) for each in images]
    [ids] = tokenizer.encode([text])
    expanded = tokenizer.with_images(ids, images)

    if kind == "idefics3":
        whole = Idefics3Processor(processor, tokenizer.own, image_seq_len=4)
        assert [expanded] == whole(images=[decoded], text=text, add_special_tokens=False)["input_ids"]
    else:
        assert len(expanded) == len(images) + sum(processor(images=decoded)["image_grid_thw"].prod(1)) // 4
    assert tokenizer.for_server([*expanded, ids[1]], images).with_placeholders == [*ids, ids[1]]
