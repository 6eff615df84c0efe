"""Where the torch models compute."""

DEVICES = ("auto", "cpu", "cuda")


def resolve_device(device: str) -> str:
    """Return "cpu" or "cuda". "auto" takes a GPU when torch sees one."""
    if device not in DEVICES:
        raise ValueError(f"device must be one of {', '.join(DEVICES)}; found {device!r}.")
    if device == "cpu":
        return device

    import torch

    if torch.cuda.is_available():
        return "cuda"
    if device == "cuda":
        cause = "sees no GPU" if torch.version.cuda else "was built without CUDA"
        raise ValueError(
            f"Device 'cuda' was asked for, but torch {torch.__version__} {cause}. "
            "Choose device 'cpu' or 'auto', or run a CUDA build of torch on a machine with a GPU."
        )
    return "cpu"
