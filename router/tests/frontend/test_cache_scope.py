import asyncio

from text_generation_proto.generate_pb2 import Sampling
from text_generation_router.frontend.cache_scope import for_caller, salted
from text_generation_router.generation.request import GenerateRequest
from text_generation_router.images.image import Image, ImagePlaceholder, ImageSource
from text_generation_router.images.store import ImageStore


def test_an_image_is_encoded_once_for_each_caller_and_salt():
    image = Image(source=ImageSource("", "", ""), file=b"", digest=7, text="", rows=1)
    fields = {"prompt": [1], "max_new_tokens": 1, "images": (ImagePlaceholder(image, [0]),)}
    encoded = []

    async def encode(image):
        encoded.append(image)
        return b"row"

    async def encodings_after(store, caller, salt):
        request = for_caller(GenerateRequest(**fields, sampling=Sampling(), cache_scope=salted(salt)), caller)
        async with store.hold(placeholder.image for placeholder in request.images):
            return len(encoded)

    async def main():
        store = ImageStore(encode, most_rows=10)
        sent = [(b"a", None), (b"a", None), (b"b", None), (b"a", "\ud800"), (b"a", "\ud800"), (b"b", None)]
        return [await encodings_after(store, *each) for each in sent]

    assert asyncio.run(main()) == [1, 1, 2, 3, 3, 3]
