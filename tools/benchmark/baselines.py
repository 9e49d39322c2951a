"""Baseline loaders and models, reimplemented from their descriptions.

"released" follows the NCD authors' script. "tuned" adds uint8 batches from WebDataset shards, mixed precision,
channels-last tensors, frozen BatchNorm and fused Adam. "compiled" is "tuned" under `torch.compile`.
"""

import json
import shutil
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import psutil
import torch
import torch.nn.functional as F
import webdataset
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, RandomSampler
from torchvision.models import resnet18

from ncd.models.panel_indices import get_line_indices
from ncd.recipes.settings import RunSettings
from ncd.runtime.precision import autocast, get_fastest_precision
from ncd.studies.timing import Work
from pipeline import Pack
from pipeline.pack.format import decompress_record
from pipeline.problem import CONTEXT, PANELS, Pixels
from pipeline.workers import get_core_count

BASELINES = ("released", "tuned", "compiled")
_MAX_WORKERS = 32
_BATCHES_PER_WORKER = 3  # two prefetched, and one in progress


def get_worker_count(settings: RunSettings) -> int:
    """Return one worker per core, capped so that batches of `settings` fit in half of the free RAM and /dev/shm."""
    batch_bytes = settings.batch_size * PANELS * settings.image_size**2 * np.dtype(np.float32).itemsize
    free_bytes = min(psutil.virtual_memory().available, shutil.disk_usage("/dev/shm").free)
    return max(min(get_core_count(), _MAX_WORKERS, free_bytes // 2 // (_BATCHES_PER_WORKER * batch_bytes)), 1)


def _resize_panels(panels: Pixels, size: int) -> Pixels:
    return np.stack([cv2.resize(panel, (size, size), interpolation=cv2.INTER_NEAREST) for panel in panels])


class _NpzDataset(Dataset[Tensor]):
    """Calls `np.load` once per problem. Negative answers come from the same batch, so they cost no second file."""

    def __init__(self, files: Sequence[Path], image_size: int) -> None:
        self.files, self.image_size = files, image_size

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> Tensor:
        panels = np.load(self.files[index])["image"].reshape(PANELS, 160, 160).astype(np.uint8, copy=False)
        return torch.from_numpy(_resize_panels(panels, self.image_size)).float()


def _load_batches(dataset: Dataset, settings: RunSettings, device: torch.device, **options: Any) -> Iterator[Tensor]:
    # Fork was the default for the authors. With Python 3.14's default, every worker would import torch again.
    options |= {"num_workers": get_worker_count(settings), "multiprocessing_context": "fork"}
    return (batch.to(device, non_blocking=True) for batch in DataLoader(dataset, settings.batch_size, **options))


def load_released_batches(files: Sequence[Path], settings: RunSettings, device: torch.device) -> Iterator[Tensor]:
    """Iterate over shuffled float32 `[B, 16, S, S]` batches of npz `files` on `device`, sized by `settings`."""
    dataset = _NpzDataset(files, settings.image_size)
    sampler = RandomSampler(dataset, num_samples=10**9)  # one long epoch, so that workers start once
    return _load_batches(dataset, settings, device, sampler=sampler)


def _decode_sample(panel_size: int, image_size: int, sample: dict[str, Any]) -> Tensor:
    panels = decompress_record(sample["panels"], json.loads(sample["json"])["blocks"], panel_size)
    return torch.from_numpy(_resize_panels(panels, image_size))


def load_tuned_batches(pack: Pack, settings: RunSettings, device: torch.device) -> Iterator[Tensor]:
    """Iterate over shuffled uint8 `[B, 16, S, S]` batches of `pack` on `device`, sized by `settings`."""
    shards = [str(pack.path / shard.path) for shard in pack.manifest.shards]
    decode = partial(_decode_sample, pack.manifest.panel_size, settings.image_size)
    dataset = webdataset.WebDataset(shards, resampled=True, shardshuffle=False).shuffle(1000).map(decode)
    return _load_batches(dataset, settings, device, pin_memory=device.type == "cuda")


class Baseline:
    """torchvision's ResNet-18 on `device`, with NCD's loss and `settings`. `name` is one of `BASELINES`."""

    def __init__(self, settings: RunSettings, device: torch.device, name: str) -> None:
        self.settings, self.device, self.is_tuned = settings, device, name != "released"
        self.precision = get_fastest_precision(device) if self.is_tuned else "fp32"
        self.layout = torch.channels_last if self.is_tuned else torch.contiguous_format
        self.backbone = resnet18()
        self.backbone.fc = nn.Identity()
        self.head = nn.Sequential(nn.Dropout(0.5), nn.Linear(512, 1))
        self.model = nn.ModuleList([self.backbone, self.head]).to(device, memory_format=self.layout)  # type: ignore[call-overload]
        for module in self.backbone.modules():
            if self.is_tuned and isinstance(module, nn.BatchNorm2d):
                module.requires_grad_(False)
        trainable = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        self.optimizer = torch.optim.Adam(trainable, settings.learning_rate, fused=self.is_tuned or None)
        self.scaler = torch.amp.GradScaler(device.type, enabled=self.precision == "fp16")
        self.target = (torch.arange(10, device=device) < 2).float()
        self.line_indices = torch.tensor(get_line_indices(settings["columns"]), device=device)
        self._forward = self._compute_logits
        if name == "compiled":
            self._forward = torch.compile(self._compute_logits, dynamic=False)

    def _compute_logits(self, panels: Tensor) -> Tensor:
        with autocast(self.precision, self.device):
            lines = (panels[:, indices].flatten(0, 1) for indices in self.line_indices)
            outputs = [self.backbone(images.float().contiguous(memory_format=self.layout)) for images in lines]
            features = torch.stack(outputs).sum(0).unflatten(0, (-1, 10))
            return self.head(features - features[:, :2].mean(1, keepdim=True))[..., 0].float()

    def train_batch(self, take_panels: Callable[[], Tensor]) -> int:
        """Run one training step on a batch from `take_panels`, and return the batch size."""
        self.head.train()
        self.backbone.train(not self.is_tuned)
        panels, first_negative = take_panels(), PANELS - self.settings["negatives"]
        panels = torch.cat([panels[:, :first_negative], panels[:, first_negative:].roll(1, 0)], 1)
        logits = self._forward(panels if self.is_tuned else panels.float().requires_grad_())
        self.scaler.scale(F.binary_cross_entropy_with_logits(logits, self.target.expand_as(logits))).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        return len(panels)

    def score_batch(self, panels: Tensor) -> int:
        """Score `panels` in evaluation mode, and return the batch size."""
        self.model.eval()
        with torch.no_grad():
            return len(self._forward(panels))


class SmallNetwork(nn.Module):
    """An example of a user's model, small enough that the trainer's overhead would be measurable."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.Conv2d(PANELS, 32, 3, 2), nn.BatchNorm2d(32), nn.ReLU()),
            *(nn.Conv2d(32, 32, 3, 2), nn.BatchNorm2d(32), nn.ReLU()),
            *(nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Dropout(0.5), nn.Linear(512, PANELS - CONTEXT)),
        )

    def forward(self, panels: Tensor) -> Tensor:
        return self.layers(panels)


def create_bare_loop_work(panels: Tensor, targets: Tensor, precision: str) -> Work:
    """Return a minimal PyTorch training step of `SmallNetwork` on `panels` and `targets`, in `precision`."""
    network = SmallNetwork().to(panels.device)
    optimizer = torch.optim.AdamW(network.parameters(), fused=True)

    def run_step() -> int:
        with autocast(precision, panels.device):
            loss = F.cross_entropy(network(panels.float().div_(255)), targets)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return len(panels)

    return run_step
