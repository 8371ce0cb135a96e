"""Tiny random diffusion pipelines, built from their configs."""

import json
import string

import diffusers
import torch
import transformers

from tests.support.models import make_tokenizer
from tests.support.threads import load_one_at_a_time

load_one_at_a_time(diffusers.ModelMixin)

KINDS = ("ddpm", "ddim-v", "sd", "sd3", "flux", "flux-distilled")
GUIDANCE = {"ddpm": 1.0, "ddim-v": 1.0, "sd": 3.0, "sd3": 3.0, "flux": 3.0, "flux-distilled": 3.0}
SIZE = 16  # pixels


def make_pipeline(folder, kind="ddpm", seed=0):
    torch.manual_seed(seed)
    {"ddpm": _ddpm, "ddim": _ddpm, "sd": _sd, "sd3": _sd3, "flux": _flux}[kind.partition("-")[0]](kind).save_pretrained(
        folder
    )
    return folder


def edit_json(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def draw(pipeline, prompt, seed, steps, guidance, size=SIZE):
    """With nothing of Tandem's: the pipeline's own image. DDPM's pipelines get DDIM's scheduler."""
    options = {"num_inference_steps": steps, "generator": torch.Generator().manual_seed(seed)}
    if hasattr(pipeline, "unet"):
        pipeline.scheduler = diffusers.DDIMScheduler.from_config(pipeline.scheduler.config)
    if hasattr(pipeline, "text_encoder"):
        options |= {"prompt": prompt, "height": size, "width": size, "guidance_scale": guidance}
    if isinstance(pipeline, diffusers.FluxPipeline) and not pipeline.transformer.config.guidance_embeds:
        options |= {"true_cfg_scale": guidance, "negative_prompt": ""}
    pipeline.set_progress_bar_config(disable=True)
    return pipeline(**options).images[0]


def draw_as_the_manual_says(pipeline, folder, prompt, seed):
    pipeline.set_progress_bar_config(disable=True)
    call_args = json.loads((folder / "call_args.json").read_text())
    prompts = [prompt] if hasattr(pipeline, "text_encoder") else []
    return pipeline(*prompts, **call_args, generator=torch.Generator().manual_seed(seed)).images[0]


def clip_tokenizer():
    letters = [*string.ascii_lowercase, *string.digits]
    tokens = ["<|startoftext|>", "<|endoftext|>", *letters, *(f"{letter}</w>" for letter in letters)]
    return transformers.CLIPTokenizer({token: index for index, token in enumerate(tokens)}, [], model_max_length=12)


def clip_text_fields():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "projection_dim": 8, "num_attention_heads": 2}
    ids = {"vocab_size": 74, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
    return sizes | ids | {"num_hidden_layers": 2, "max_position_embeddings": 12}


def _clip(kind=transformers.CLIPTextModel):
    return kind(transformers.CLIPTextConfig(**clip_text_fields()))


def _t5():
    config = transformers.T5Config(vocab_size=32, d_model=16, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    tokenizer = make_tokenizer()
    tokenizer.pad_token = "</s>"
    return transformers.T5EncoderModel(config), tokenizer


def _vae(**fields):
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    return diffusers.AutoencoderKL(block_out_channels=(4, 4), norm_num_groups=2, **blocks, **fields)


def _ddpm(kind):
    blocks = {"down_block_types": ("DownBlock2D", "AttnDownBlock2D"), "up_block_types": ("AttnUpBlock2D", "UpBlock2D")}
    unet = diffusers.UNet2DModel(
        SIZE, block_out_channels=(8, 8), layers_per_block=1, norm_num_groups=2, dropout=0.1, **blocks
    )
    if kind == "ddim-unusual":  # no attention, another size, and a scheduler that starts from pure noise
        blocks = {"down_block_types": ["DownBlock2D"] * 2, "up_block_types": ["UpBlock2D"] * 2}
        unet = diffusers.UNet2DModel.from_config(unet.config, sample_size=8, add_attention=False, **blocks)
        scheduler = diffusers.EulerDiscreteScheduler(prediction_type="v_prediction", rescale_betas_zero_snr=True)
        return diffusers.DDPMPipeline(unet, scheduler)
    if kind == "ddpm":
        return diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler())
    return diffusers.DDIMPipeline(
        unet, diffusers.DDIMScheduler(prediction_type="v_prediction", timestep_spacing="trailing")
    )


def _sd(kind):
    unet = diffusers.UNet2DConditionModel(
        SIZE // 2,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        block_out_channels=(8, 8),
        layers_per_block=1,
        norm_num_groups=2,
        cross_attention_dim=8,
        attention_head_dim=2,
    )
    scheduler = diffusers.PNDMScheduler(
        beta_start=0.00085, beta_end=0.012, beta_schedule="scaled_linear", steps_offset=1
    )
    scheduler.register_to_config(clip_sample=False)  # as published with Stable Diffusion 1.5
    return diffusers.StableDiffusionPipeline(
        _vae(), _clip(), clip_tokenizer(), unet, scheduler, None, None, None, False
    )


def _sd3(kind):
    transformer = diffusers.SD3Transformer2DModel(
        SIZE // 2,
        in_channels=4,
        out_channels=4,
        num_layers=2,
        attention_head_dim=4,
        num_attention_heads=2,
        joint_attention_dim=16,
        caption_projection_dim=8,
        pooled_projection_dim=16,
        pos_embed_max_size=16,
        dual_attention_layers=(0,),
        qk_norm="rms_norm",
    )
    clips = [each for _ in range(2) for each in (_clip(transformers.CLIPTextModelWithProjection), clip_tokenizer())]
    scheduler, vae = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0), _vae(shift_factor=0.06, scaling_factor=1.5)
    return diffusers.StableDiffusion3Pipeline(transformer, scheduler, vae, *clips, *_t5())


def _flux(kind):
    transformer = diffusers.FluxTransformer2DModel(
        in_channels=16,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=8,
        num_attention_heads=2,
        joint_attention_dim=16,
        pooled_projection_dim=8,
        axes_dims_rope=(2, 2, 4),
        guidance_embeds=kind == "flux-distilled",
    )
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=kind == "flux-distilled")
    return diffusers.FluxPipeline(
        scheduler, _vae(shift_factor=0.1, scaling_factor=0.4), _clip(), clip_tokenizer(), *_t5(), transformer
    )
