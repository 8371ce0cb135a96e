"""Each family against diffusers' own pipeline: what evaluation draws, what is exported, and the on-policy gap."""

import base64
import io
import json
import shutil
import subprocess
import sys
from dataclasses import dataclass, field

import diffusers
import numpy as np
import pytest
import torch
from PIL import ExifTags, Image, ImageSequence

from inference.diffusion.backend import DiffusionBackend
from orchestrator.__main__ import check_trainable
from orchestrator.rollouts.generation import EditPrompt, Sampling
from shared.errors import InputError
from shared.modeling.diffusion.families import families
from tandem.audit import audit
from tests.diffusion.test_numerics import generate, samples_of
from tests.support.marks import exhaustive
from tests.support.pipelines import edit_json
from tests.support.project import ImageProject
from tests.support.threads import orchestrate_here, single_world, trainer_thread, urls_flag
from trainer.learner import Learner

PROMPTS = ["a cab", "12 bad 345 dab cab 6789 abba 0 cad"]
NEGATIVE = "dad 77 baa"
SOURCES = [
    Image.fromarray(each) for each in np.random.default_rng(0).integers(256, size=(2, 16, 32, 3), dtype=np.uint8)
]
LORA = "--model.lora.rank 2 --model.lora.alpha 12 --trainer.optim.lr 5e-2"


@dataclass
class Case:
    """[diffusion], and the arguments that mean the same to diffusers."""

    kind: str
    settings: dict = field(default_factory=dict)
    arguments: dict = field(default_factory=dict)

    def __post_init__(self):
        self.settings = {"height": 16, "width": 32, "eval_steps": 5} | self.settings
        size = {key: self.settings[key] for key in ("height", "width")}
        self.arguments = {"num_inference_steps": 5} | ({} if self.kind.startswith("dd") else size) | self.arguments


GUIDED, SCALE = {"guidance": 3}, {"guidance_scale": 3}
AWAY = {"negative_prompt": NEGATIVE}
SECOND_PASS = {"true_cfg_scale": 3} | AWAY
AS_IT_IS = {"max_area": 16 * 32, "_auto_resize": False}
CASES = {
    "ddpm": Case("ddpm", {"width": 16}),
    "ddim-v": Case("ddim-v", {"width": 16}),
    "sd": Case("sd", GUIDED | AWAY, SCALE | AWAY),
    "sdxl": Case("sdxl", GUIDED | AWAY, SCALE | AWAY),
    "sdxl-zeros": Case("sdxl", GUIDED, SCALE),
    "sdxl-statistics": Case("sdxl-statistics", GUIDED, SCALE),
    "sd3": Case("sd3", GUIDED | AWAY, SCALE | AWAY),
    "flux": Case("flux", GUIDED | AWAY, SECOND_PASS),
    "flux-distilled": Case("flux-distilled", GUIDED, SCALE),
    "kontext": Case("kontext", GUIDED | AWAY, SECOND_PASS | AS_IT_IS),
    "kontext-distilled": Case("kontext-distilled", GUIDED, SCALE | AS_IT_IS),
    "flux2": Case("flux2", GUIDED, SCALE),
    "klein": Case("klein", GUIDED, SCALE),
    "klein-distilled": Case("klein-distilled", {}, {"guidance_scale": 1}),
    "qwen": Case("qwen", GUIDED | AWAY, SECOND_PASS),
    "qwen-unguided": Case("qwen", {}, {"true_cfg_scale": 1}),
    "wan": Case("wan", GUIDED | AWAY | {"frames": 5}, SCALE | AWAY | {"num_frames": 5}),
    "wan-5b": Case("wan-5b", GUIDED | {"frames": 9, "height": 32, "width": 64}, SCALE | {"num_frames": 9}),
}
USUAL = ("sdxl-zeros", "kontext", "klein", "qwen", "wan")


def cases(usual):
    return [pytest.param(name, marks=[] if name in usual else exhaustive) for name in CASES]


@pytest.fixture
def case(name):
    return CASES[name]


@pytest.fixture
def project(tmp_path, pipeline_of, case):
    return ImageProject(tmp_path, pipeline_of(case.kind), **case.settings)


def png(image):
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def prompts_for(case):
    edits = [EditPrompt(prompt, png(source)) for prompt, source in zip(PROMPTS, SOURCES, strict=True)]
    return edits if case.kind.startswith("kontext") else PROMPTS


def pixels(files):
    return np.array([Image.open(io.BytesIO(file)) for file in files], int)


def draw(pipeline, prompt, seed, arguments):
    """The frames that the pipeline itself gives, with nothing of Tandem's."""
    pipeline.set_progress_bar_config(disable=True)
    if isinstance(prompt, EditPrompt):
        arguments = arguments | {"prompt": prompt.text, "image": Image.open(io.BytesIO(prompt.source_image))}
    elif hasattr(pipeline, "text_encoder"):
        arguments = arguments | {"prompt": prompt}
    result = pipeline(**arguments, generator=torch.Generator().manual_seed(seed))
    return np.array(result.frames[0] if hasattr(result, "frames") else result.images, int)


def assert_same(ours, theirs):
    assert ours.shape == theirs.shape and abs(ours - theirs).max() <= 1 and abs(ours - theirs).mean() < 0.02


def test_every_family_has_a_case():
    assert len({case.kind.partition("-")[0] for case in CASES.values()}) == len(families())


@pytest.mark.slow
@pytest.mark.parametrize("name", cases(USUAL))
def test_evaluation_draws_what_diffusers_draws_and_the_gap_is_rounding(project, server, case):
    config, prompts = project.config("--diffusion.stochastic-steps 3 --diffusion.micro-batch-size 5"), prompts_for(case)
    pipeline = diffusers.DiffusionPipeline.from_pretrained(config.model.name)
    if case.kind in ("ddpm", "ddim-v", "sd"):  # 5 steps divide 1,000, so diffusers' DDIM lands on each timestep
        pipeline.scheduler = diffusers.DDIMScheduler.from_config(pipeline.scheduler.config)
    theirs = [draw(pipeline, prompt, 7, case.arguments | {"output_type": "pil"}) for prompt in prompts]
    for trajectory, expected in zip(generate(server, config, Sampling(1, 0, 1, 7), prompts), theirs, strict=True):
        assert_same(pixels(trajectory.frames), expected)
    assert theirs[0].std() > 5 and (case.kind.startswith("dd") or abs(theirs[0] - theirs[1]).mean() > 0.1)

    samples = samples_of(generate(server, config, Sampling(3, 1, 1, seed=0), prompts))
    policy = Learner(config, single_world()).policy
    assert not any(map(policy.fault_in, samples))
    batches = policy.pack(samples)
    assert case.kind.startswith("dd") or any(len({each.conditioning for each in batch.states}) > 1 for batch in batches)
    for batch in batches:
        expected = torch.tensor([each.logprobs[0] for each in batch.samples])
        torch.testing.assert_close(policy(batch, 1.0).logprobs, expected, atol=1e-5, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("flags", [pytest.param("", id="whole", marks=exhaustive), pytest.param(LORA, id="lora")])
@pytest.mark.parametrize("name", [each for each in cases(["wan"]) if not each.values[0].startswith("dd")])
def test_diffusers_opens_the_result_and_draws_what_was_evaluated(project, train, case, flags):
    train(f"{flags} --buffer.max-staleness 0 --max-steps 2 --trainer.activation-checkpointing")
    assert max(line["logprob_gap/mean"] for line in project.steps()) < 1e-5 and not audit(project.run.root).breaches
    folder, pictures = project.run.weights_at(2), project.run.eval_images / "step_2"
    first, call_args = (
        json.loads((pictures / "index.json").read_text())[0],
        json.loads((folder / "call_args.json").read_text()),
    )
    [file] = pictures.glob("letters_0_0.*")
    evaluated = np.array([np.array(frame.convert("RGB")) for frame in ImageSequence.Iterator(Image.open(file))], int)
    if case.kind.startswith("kontext"):  # as the manual says
        source = Image.open(project.folder / "source_0.png")
        call_args["image"] = source.resize((call_args["width"], call_args["height"]), Image.Resampling.LANCZOS)
    exported = diffusers.DiffusionPipeline.from_pretrained(folder / "merged" if flags else folder)
    assert_same(evaluated, draw(exported, first["prompt"], first["seed"], call_args))
    published = diffusers.DiffusionPipeline.from_pretrained(project.config().model.name)
    published.scheduler = type(exported.scheduler).from_pretrained(folder, subfolder="scheduler")
    assert abs(draw(published, first["prompt"], first["seed"], call_args) - evaluated).mean() > 0.1
    if flags:
        published.load_lora_weights(folder)
        assert_same(evaluated, draw(published, first["prompt"], first["seed"], call_args))


@pytest.mark.parametrize("flags", ["", LORA], ids=["whole", "lora"])
@pytest.mark.parametrize("name", [pytest.param(each, marks=exhaustive) for each in USUAL])
def test_in_bfloat16_both_sides_compute_the_same_from_the_same_batch(project, start_server, flags):
    flags += " --model.dtype bfloat16 --diffusion.batch-size 1 --diffusion.micro-batch-size 1 --buffer.max-staleness 0"
    config = project.config(f"{flags} {urls_flag(start_server(flags=flags))} --max-steps 2 --eval.env []")
    with trainer_thread(config):
        orchestrate_here(config)
    first, second = (line["logprob_gap/mean"] for line in project.steps())
    assert first < 1e-6 and second < (1e-3 if config.model.lora else 1e-6)  # a server's adapter computes in float32


@pytest.mark.parametrize("name", ["sdxl", "wan"])
def test_a_delicate_vae_stays_in_float32(project):
    pipeline = DiffusionBackend(project.config("--model.dtype bfloat16"), None).engine._pipeline
    assert (pipeline.vae.dtype, pipeline.text_encoder.dtype) == (torch.float32, torch.bfloat16)


@pytest.mark.parametrize("name", [pytest.param(each, marks=exhaustive) for each in ("kontext", "qwen", "wan")])
def test_the_command_trains_on_two_ranks(project, command):
    command("rl", "--trainer.ranks 2 --buffer.max-staleness 0 --max-steps 2 --diffusion.micro-batch-size 3").succeeds()
    assert max(line["logprob_gap/mean"] for line in project.steps()) < 1e-5 and not audit(project.run.root).breaches


@pytest.mark.slow
@pytest.mark.parametrize("name", ["kontext"])
def test_a_source_reaches_the_model_upright_opaque_and_at_the_size_of_the_result(project, server, train):
    upright, exif = SOURCES[0].resize((50, 70)), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    upright.transpose(Image.Transpose.ROTATE_90).save(project.folder / "source_0.png", exif=exif)
    Image.new("RGBA", (7, 5)).save(project.folder / "source_1.png")
    upright.convert("L").save(project.folder / "source_2.png")
    Image.new("CMYK", (300, 200), (255, 0, 255, 0)).save(project.folder / "source_3.png", "TIFF")
    train("--max-steps 1 --groups-per-step 1")
    plain = [upright, Image.new("RGB", (1, 1), "white"), upright.convert("L"), Image.new("RGB", (1, 1), (0, 255, 0))]
    sent = {body["prompt"]: base64.b64decode(body["source_image"]) for body in server.bodies("/v1/trajectories")}
    for number, image in enumerate(plain):
        expected = image.convert("RGB").resize((32, 16), Image.Resampling.LANCZOS)
        np.testing.assert_array_equal(pixels([sent[f"b{number}"]])[0], expected)


@pytest.mark.parametrize(
    ("name", "flags", "cell", "message"),
    [
        ("kontext", "", [], "row 1 has 0 images in the column 'photo'"),
        ("kontext", "", ["source_0.png"] * 2, "row 1 has 2 images"),
        ("kontext", "", "config.toml", "row 1 has an image 'config.toml' that cannot be used"),
        ("kontext", "--env.0.image-column=", "source_0.png", "image_column .* edits an image"),
        ("qwen", "--env.0.image-column photo", "source_0.png", "image_column .* takes no source image"),
    ],
)
def test_sources_that_do_not_fit_are_refused(project, flags, cell, message):
    project.write_data("train.jsonl", [{"prompt": "a", "photo": cell}])
    with pytest.raises(InputError, match=message):
        orchestrate_here(project.config(flags))


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("wan", "--diffusion.frames 8", "diffusion.frames: .* 1 more than a multiple of 4, not 8"),
        ("wan", "--diffusion.frames 1025", "diffusion.frames: .* positions for 256 patches, not 257"),
        ("wan", "--diffusion.height 24", "diffusion.height: .* multiple of 16"),
        ("wan", "--diffusion.frames 161 --diffusion.height 720 --diffusion.width 1280", "frames.* 2,361,600 numbers"),
        ("qwen", "--diffusion.frames 5", "diffusion.frames: .* not videos"),
        ("qwen", "--diffusion.fps 8", "diffusion.fps: .* not videos"),
        ("qwen", "--diffusion.width 18", "multiple of 4"),
        ("qwen", "--diffusion.guidance 1", "negative_prompt: .* no effect, since diffusion.guidance is 1"),
        ("flux-distilled", "--diffusion.negative-prompt a", "negative_prompt: .* no effect, .* distilled"),
        ("klein", "--diffusion.negative-prompt a", "negative_prompt: diffusers' Flux2KleinPipeline takes none"),
    ],
)
def test_settings_that_a_family_cannot_follow(project, flags, message):
    with pytest.raises(InputError, match=message):
        check_trainable(project.config(flags))


@pytest.mark.parametrize(
    ("name", "file", "fields", "message"),
    [
        ("wan", "model_index.json", {"boundary_ratio": 0.875}, "two transformers"),
        ("wan", "transformer/config.json", {"image_dim": 1280}, "another input .image_dim"),
        ("wan", "scheduler/scheduler_config.json", {"use_karras_sigmas": True}, "UniPCMultistepScheduler"),
        ("wan", "scheduler/scheduler_config.json", {"use_dynamic_shifting": True}, "use_dynamic_shifting"),
        ("klein", "model_index.json", {"is_distilled": True}, "diffusion.guidance: .* distilled"),
        ("qwen", "transformer/config.json", {"use_additional_t_cond": True}, "another input"),
        ("sdxl", "unet/config.json", {"time_cond_proj_dim": 256}, "another input"),
        ("sdxl", "unet/config.json", {"in_channels": 9}, "channels"),
    ],
)
def test_checkpoints_that_a_family_cannot_train(project, tmp_path, file, fields, message):
    edit_json(shutil.copytree(project.config().model.name, tmp_path / "model") / file, **fields)
    with pytest.raises(InputError, match=message):
        check_trainable(project.config(f"--model.name {tmp_path}/model"))


@pytest.mark.parametrize("name", ["wan"])
def test_checking_a_config_reads_every_family_and_loads_no_torch(project):
    code = (
        "import sys; from shared.config.cli import parse; from shared.modeling.diffusion.spec import check_pipeline;"
        "check_pipeline(parse(sys.argv[1:], {})); sys.exit(bool({'torch', 'diffusers'} & {*sys.modules}))"
    )
    assert subprocess.run([sys.executable, "-c", code, *project.args()], check=False).returncode == 0
