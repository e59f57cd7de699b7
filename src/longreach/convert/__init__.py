"""Converts a pretrained transformer into a hybrid, a SambaY, a Doge or a block-diffusion model."""
