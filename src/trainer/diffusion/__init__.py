"""The policy for diffusion pipelines: packing denoising steps, scoring them, and the export."""
