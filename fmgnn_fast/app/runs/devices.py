"""The `device` argument of `fit`, `embed` and `load`."""

import torch


def choose_device(device: str | torch.device) -> torch.device:
    if device == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    chosen, gpus = torch.device(device), torch.cuda.device_count()
    if chosen.type == "cuda" and (chosen.index or 0) >= gpus:
        raise ValueError(f"there is no device {chosen} here: torch finds {gpus} GPUs")
    return chosen
