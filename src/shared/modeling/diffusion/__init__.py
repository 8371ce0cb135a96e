"""Diffusion pipelines: what their files say, how each family is called, and the denoising steps as Gaussians."""
