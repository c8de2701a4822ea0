"""Turns images into the rows that take the place of their tokens' embeddings."""

from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from typing import Any, TypeVar

import torch

from text_generation_proto import generate_pb2 as pb
from text_generation_server.models.config import ModelConfig
from text_generation_server.models.vision.families import family_of
from text_generation_server.models.vision.image_file import ImageError, ImageFile
from text_generation_server.models.vision.loading import load_processor, load_tower

_T = TypeVar("_T")


class ImageEncoder:
    """It measures one image at a time and encodes one at a time, which bounds the pixels in memory.

    Its methods raise ImageError, or CancelledError once `gone` is done.
    """

    def __init__(
        self, config: ModelConfig, tokenizer: Any, device: torch.device, dtype: torch.dtype, threads: int
    ) -> None:
        """`dtype` is that of the language half."""
        processor, self._token = load_processor(config, tokenizer)
        self.described = pb.Vision(token=self._token, token_id=config.whole.image_token_id)
        # Few processors multiply 16-bit floats in hardware, and torch is many times slower on the others.
        tower = load_tower(config, device, torch.float32 if device.type == "cpu" else dtype)
        self._family = family_of(tower, processor, self._token)
        self._measuring = ThreadPoolExecutor(1, "measure")
        self._encoding = ThreadPoolExecutor(1, "tower")
        # torch keeps a count for each thread, but a new thread starts with the one that was set last.
        others = torch.get_num_threads()
        self._encoding.submit(_use_threads, threads).result()
        torch.set_num_threads(others)

    def measure(self, request: pb.MeasureRequest, gone: Future[None]) -> pb.MeasureResponse:
        return _unless_gone(self._measuring.submit(self._measure, request), gone)

    def encode(self, image: pb.Image, gone: Future[None]) -> bytes:
        """For an image that has been measured."""
        return _unless_gone(self._encoding.submit(self._encode, image, gone), gone)

    def _measure(self, request: pb.MeasureRequest) -> pb.MeasureResponse:
        picture = ImageFile(request.image.file)
        if picture.pixels > request.most_pixels:
            return pb.MeasureResponse(pixels=picture.pixels)
        text = self._family.text(*picture.size(), request.image.low_detail)
        return pb.MeasureResponse(pixels=picture.pixels, text=text, rows=text.count(self._token))

    @torch.inference_mode()
    def _encode(self, given: pb.Image, gone: Future[None]) -> bytes:
        image = ImageFile(given.file).decode()
        pieces = []
        for piece in self._family.rows(image, given.low_detail):
            if gone.done():
                raise CancelledError
            pieces.append(piece.to("cpu", torch.float32))
        rows = torch.cat(pieces)
        # Either of these would harm other requests, if it got into a step or the KV cache.
        if len(rows) != (tokens := self._family.text(*image.size, given.low_detail).count(self._token)):
            raise RuntimeError(f"the vision tower gives {len(rows)} rows for {tokens} image tokens")
        if not rows.isfinite().all():
            raise ImageError("the vision tower's output for it is not finite")
        return rows.numpy().tobytes()


def _use_threads(count: int) -> None:
    torch.get_num_threads()  # has torch set this thread up now, as that would later undo the count
    torch.set_num_threads(count)


def _unless_gone(work: Future[_T], gone: Future[None]) -> _T:
    gone.add_done_callback(lambda _: work.cancel())
    return work.result()
