"""The embedded server for diffusion models: denoising steps, batched across requests."""
