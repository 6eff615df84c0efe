"""deepbet's two networks, each a 3D LinkNet (Chaurasia and Culurciello 2017), run from their weights.

deepbet ships them as TorchScript, which torch no longer opens.
"""

import pickle
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any, override
from zipfile import ZipFile

import torch
from deepbet.bet import BrainExtraction
from deepbet.utils import DATA_PATH
from torch import Tensor
from torch.nn.functional import conv3d, conv_transpose3d, instance_norm, max_pool3d

MODELS = Path(DATA_PATH) / "models"


class Deepbet(BrainExtraction):
    """deepbet's own cropping, scaling and clean-up, around `LinkNet`."""

    def __init__(self) -> None:
        self.model, self.bbox_model = LinkNet(MODELS / "model.pt"), LinkNet(MODELS / "bbox_model.pt")


class LinkNet:
    """Takes (1, 1, x, y, z) intensities to (1, 2, x, y, z) probabilities of background and brain."""

    def __init__(self, archive: Path) -> None:
        with ZipFile(archive) as files:
            self._weights = dict(_tensors(_ScriptReader(files).load()))

    def parameters(self) -> Iterator[Tensor]:
        return iter(self._weights.values())

    def __call__(self, x: Tensor) -> Tensor:
        levels = [max_pool3d(self._convolve("init.0", x, 2).relu_(), 3, 2, 1)]
        strides = 1, 2, 2, 2
        for level, stride in enumerate(strides):
            x = self._residual(f"down{level}.block1", levels[-1], stride)
            levels.append(self._residual(f"down{level}.block2", x, 1))
        x = levels.pop()
        for level, stride in enumerate(reversed(strides)):
            x = self._convolve(f"up{level}.conv1.0", x).relu_()
            x = self._spread(f"up{level}.tp_conv.0", x, stride).relu_()
            x = self._convolve(f"up{level}.conv2.0", x).relu_() + levels.pop()
        x = self._convolve("conv.0", self._spread("tp_conv1.0", x, 2).relu_()).relu_()
        return conv_transpose3d(x, *self._layer("tp_conv2"), stride=2).softmax(dim=1)

    def _residual(self, name: str, x: Tensor, stride: int) -> Tensor:
        shortcut = x if stride == 1 else self._convolve(f"{name}.downsample.0", x, stride)
        inner = self._convolve(f"{name}.double_conv.0", x, stride).relu_()
        return self._convolve(f"{name}.double_conv.3", inner).add_(shortcut).relu_()

    def _convolve(self, name: str, x: Tensor, stride: int = 1) -> Tensor:
        weight, bias = self._layer(name)
        return instance_norm(conv3d(x, weight, bias, stride, weight.shape[-1] // 2))

    def _spread(self, name: str, x: Tensor, stride: int) -> Tensor:
        return instance_norm(conv_transpose3d(x, *self._layer(name), stride, 1, stride - 1))

    def _layer(self, name: str) -> tuple[Tensor, Tensor | None]:
        return self._weights[f"{name}.weight"], self._weights.get(f"{name}.bias")


class _ScriptReader(pickle.Unpickler):
    """Reads the modules of a TorchScript archive as namespaces of tensors, and runs none of its code."""

    def __init__(self, files: ZipFile) -> None:
        self._files, self._root = files, files.namelist()[0].partition("/")[0]
        super().__init__(files.open(f"{self._root}/data.pkl"))

    @override
    def find_class(self, module: str, name: str) -> Any:
        return _view if name == "_rebuild_tensor_v2" else SimpleNamespace

    @override
    def persistent_load(self, pid: Any) -> Tensor:
        stored = self._files.read(f"{self._root}/data/{pid[2]}")
        return torch.frombuffer(bytearray(stored), dtype=torch.float32)


def _view(values: Tensor, offset: int, shape: tuple[int, ...], strides: tuple[int, ...], *_: Any) -> Tensor:
    return values.as_strided(shape, strides, offset)


def _tensors(module: SimpleNamespace, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    for name, value in vars(module).items():
        if isinstance(value, Tensor):
            yield prefix + name, value
        elif isinstance(value, SimpleNamespace):
            yield from _tensors(value, f"{prefix}{name}.")
