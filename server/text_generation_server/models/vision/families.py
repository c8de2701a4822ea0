"""How each kind of model cuts an image into tiles, and what it writes for one in a prompt."""

from collections.abc import Iterator
from typing import Any, Protocol

import torch
from PIL.Image import Image


class Family(Protocol):
    def text(self, width: int, height: int, low_detail: bool) -> str:
        """What stands for an image of this size. It has the image token once for each row."""

    def rows(self, image: Image, low_detail: bool) -> Iterator[torch.Tensor]:
        """[rows, hidden], in pieces between which the work may be given up."""


def family_of(model: Any, processor: Any, token: str) -> Family:
    """`model` is transformers' own, without the head."""
    kind = {"llava": _Llava, "llava_next": _LlavaNext}.get(model.config.model_type, _Idefics3)
    return kind(model, processor, token)


class _Base:
    def __init__(self, model: Any, processor: Any, token: str) -> None:
        self._model, self._processor, self._token = model, processor, token

    def _tiles(self, image: Image, **options: Any) -> torch.Tensor:
        inputs = self._processor([image], return_tensors="pt", **options)
        tiles: torch.Tensor = inputs["pixel_values"]
        return tiles.flatten(0, -4).to(self._model.device, self._model.dtype)


class _Idefics3(_Base):
    """A grid of tiles, each with its place written before it, and then the whole image as one more."""

    def text(self, width: int, height: int, low_detail: bool) -> str:
        _, rows, columns = self._processor.get_number_of_image_patches(
            height, width, self._options(low_detail)
        )
        edge, tile = "<fake_token_around_image>", self._token * self._model.image_seq_len
        grid = "".join(
            "".join(f"{edge}<row_{row + 1}_col_{column + 1}>{tile}" for column in range(columns)) + "\n"
            for row in range(rows)
        )
        return (grid and grid + "\n") + f"{edge}<global-img>{tile}{edge}"

    def rows(self, image: Image, low_detail: bool) -> Iterator[torch.Tensor]:
        for tile in self._tiles(image, **self._options(low_detail)).split(self._tiles_at_once):
            hidden = self._model.vision_model(pixel_values=tile).last_hidden_state
            yield self._model.connector(hidden).flatten(0, 1)

    @property
    def _tiles_at_once(self) -> int:
        return 1 if self._model.device.type == "cpu" else 8  # a CPU gains nothing from more

    def _options(self, low_detail: bool) -> dict[str, Any]:
        return {"do_image_splitting": False} if low_detail else {}


class _Llava(_Base):
    """One tile."""

    def text(self, width: int, height: int, low_detail: bool) -> str:
        return self._token * self._tile_rows

    def rows(self, image: Image, low_detail: bool) -> Iterator[torch.Tensor]:
        yield from self._model.get_image_features(self._tiles(image), return_dict=True).pooler_output

    @property
    def _tile_rows(self) -> int:
        config, tower = self._model.config, self._model.config.vision_config
        with_class_token = tower.model_type == "clip_vision_model"
        without_first = config.vision_feature_select_strategy == "default"
        return int((tower.image_size // tower.patch_size) ** 2 + with_class_token - without_first)


class _LlavaNext(_Llava):
    """The whole image as one tile, and then the lines of a grid without its padding."""

    def text(self, width: int, height: int, low_detail: bool) -> str:
        from transformers.models.llava_next.modeling_llava_next import image_size_to_num_patches

        config = self._model.config
        tiles = image_size_to_num_patches(
            (height, width), config.image_grid_pinpoints, config.vision_config.image_size
        )
        # The model's own packing, tried on rows that are one number wide.
        (packed,), _ = self._model.pack_image_features(
            [torch.zeros(tiles, self._tile_rows, 1)],
            torch.tensor([(height, width)]),
            config.vision_feature_select_strategy,
            image_newline=torch.zeros(1),
        )
        return self._token * len(packed)

    def rows(self, image: Image, low_detail: bool) -> Iterator[torch.Tensor]:
        sizes = torch.tensor([(image.height, image.width)])
        yield from self._model.get_image_features(self._tiles(image), sizes, return_dict=True).pooler_output
