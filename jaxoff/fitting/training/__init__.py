"""Training the whole model through the backward walk: its scales, or LoRA adapters."""
