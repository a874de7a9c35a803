"""The baselines' loader, of the official code's kind: Pillow and torchvision's transforms, a picture at a time."""

from collections.abc import Iterable, Sequence

import torch
from PIL import Image, ImageFilter
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

from comex_fast.config import Config


class PillowViews(Dataset):
    """Two augmented views of each file, or without `augments` the one that evaluation takes."""

    def __init__(self, paths: Sequence[str], config: Config, augments: bool = True) -> None:
        recipe, preprocessing = config.augmentation, config.preprocessing
        size = preprocessing.image_size
        random = [
            transforms.RandomResizedCrop(size, (recipe.min_area, 1.0)),
            transforms.RandomHorizontalFlip(),
            transforms.RandomApply([transforms.ColorJitter(*recipe.jitter)], recipe.jitter_prob),
            transforms.RandomGrayscale(recipe.grey_prob),
            transforms.RandomApply([_blurred], recipe.blur_prob),
        ]
        central = [transforms.Resize(round(size / preprocessing.centre_crop)), transforms.CenterCrop(size)]
        to_input = [transforms.ToTensor(), transforms.Normalize(preprocessing.mean, preprocessing.std)]
        self.paths, self.views = paths, 2 if augments else 1
        self.transform = transforms.Compose([*(random if augments else central), *to_input])

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> list[Tensor]:
        with Image.open(self.paths[index]) as file:
            picture = file.convert("RGB")
        return [self.transform(picture) for _ in range(self.views)]

    def batches(self, rows: Iterable[Sequence[int]], device: torch.device) -> Iterable[list[Tensor]]:
        """The views of each batch of `rows` on the device, from a worker process for each core."""
        options = {"pin_memory": device.type == "cuda", "multiprocessing_context": "fork"}
        for views in DataLoader(self, batch_sampler=rows, num_workers=torch.get_num_threads(), **options):  # type: ignore[arg-type]
            yield [view.to(device, non_blocking=True) for view in views]


def _blurred(picture: Image.Image) -> Image.Image:
    return picture.filter(ImageFilter.GaussianBlur(float(torch.empty(()).uniform_(0.1, 2))))
