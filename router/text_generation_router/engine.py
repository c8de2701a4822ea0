"""Admits requests and drives the loop: schedule a step, run it on the shards, record its tokens."""

import asyncio
import itertools
import logging
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, nullcontext

from text_generation_proto import MAX_PREPARING
from text_generation_proto import generate_pb2 as pb
from text_generation_router.errors import GenerationFailed, Overloaded, RequestError
from text_generation_router.generation import Generation, Group
from text_generation_router.images.store import ImageStore
from text_generation_router.request import GenerateRequest
from text_generation_router.scheduler import Scheduler, Slice
from text_generation_router.shard_client import ShardClient, ShardLost
from text_generation_router.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


class Engine:
    def __init__(
        self,
        shards: ShardClient,
        scheduler: Scheduler,
        tokenizer: Tokenizer,
        images: ImageStore,
        max_requests: int,
    ) -> None:
        self.closed: str | None = None  # the reason, once no more work is taken
        self._shards = shards
        self._scheduler = scheduler
        self._tokenizer = tokenizer
        self._images = images
        self._max_requests = max_requests
        self._admitted = 0
        self._ids = itertools.count()
        self._active: dict[int, Generation] = {}  # those that the scheduler has
        self._released: list[int] = []  # those that the shards have yet to forget
        self._touched_blocks = 0
        self._work = asyncio.Event()
        self._slow_prepares = asyncio.Semaphore(MAX_PREPARING)

    @contextmanager
    def admit(self, places: int = 1) -> Iterator[None]:
        """Holds some of the server's places. Take one first, so that a refusal costs next to nothing."""
        if self._admitted + places > self._max_requests:
            raise Overloaded(
                f"the server has {self._max_requests} requests (--max-concurrent-requests); try again soon"
            )
        self._admitted += places
        try:
            yield
        finally:
            self._admitted -= places

    @asynccontextmanager
    async def generate(self, requests: Sequence[GenerateRequest]) -> AsyncIterator[Group]:
        """Entering refuses requests that can't run. Leaving cancels whatever is left of them."""
        async with AsyncExitStack() as held:
            group = await self._start(requests, held)
            try:
                yield group
            finally:
                for generation in group.generations:
                    self._retire(generation)

    async def run(self) -> None:
        """Returns only when the shards are lost."""
        try:
            await self._loop()
        except ShardLost as lost:
            self.close(str(lost))
        finally:
            self.close("the router has failed")

    def close(self, reason: str) -> None:
        """Ends every open request with an error, and refuses new ones."""
        self.closed = self.closed or reason
        for generation in list(self._active.values()):
            self._fail(generation, GenerationFailed(self.closed))

    async def _start(self, requests: Sequence[GenerateRequest], held: AsyncExitStack) -> Group:
        group = Group()
        ids: list[int] = []
        try:
            for request in requests:
                ids.append(next(self._ids))
                await self._prepare(ids[-1], request)
            if images := [placed.image for request in requests for placed in request.images]:
                await held.enter_async_context(self._images.hold(images))
            if self.closed:
                raise GenerationFailed(self.closed)
        except BaseException:
            # Even a call that was cancelled, which stops its compile, may have finished in the shard.
            for request_id in ids:
                self._release(request_id)
            raise
        for request_id, request in zip(ids, requests, strict=True):
            generation = self._active[request_id] = Generation(request_id, request, self._tokenizer, group)
            group.generations.append(generation)
            self._scheduler.add(generation.sequence)
        self._work.set()
        return group

    async def _prepare(self, request_id: int, request: GenerateRequest) -> None:
        message = pb.PrepareRequest(
            id=request_id,
            prompt=request.prompt,
            sampling=request.sampling,
            structure=request.structure if request.guided else None,
            warpers=request.warpers,
            max_new_tokens=request.max_new_tokens,
        )
        async with self._slow_prepares if request.guided or request.warpers else nullcontext():
            await self._shards.prepare(message)

    async def _loop(self) -> None:
        advanced: list[Generation] = []
        while True:
            step = self._next_step()
            try:
                if step:
                    await self._shards.send(step)
            finally:  # only now, so that writing to the clients overlaps with the shards' work
                for generation in advanced:
                    generation.notify()
            if step:
                advanced = self._record(await self._shards.receive())
            else:
                advanced = []
                self._work.clear()
                await self._work.wait()

    def _next_step(self) -> pb.Step | None:
        preemptions = self._scheduler.preemptions
        slices = self._scheduler.schedule()
        if preempted := self._scheduler.preemptions - preemptions:
            logger.info("The KV cache is full (--max-batch-total-tokens): preempted %d request(s)", preempted)
        if not slices and not self._released:
            return None
        step = pb.Step(released=self._released)
        self._released = []
        # Memory that is given back has to be faulted in again, so that is done only after a burst.
        unused_from = self._scheduler.cache.allocator.unused_from
        if unused_from < self._touched_blocks * 3 // 4:
            step.unused_from = self._touched_blocks = unused_from
        self._touched_blocks = max(self._touched_blocks, unused_from)
        now = time.perf_counter()
        image_rows: list[memoryview] = []
        tokens = 0
        for piece in slices:
            generation = self._active[piece.id]
            generation.started_at = generation.started_at or now
            request, end = generation.request, piece.start + len(piece.tokens)
            if request.images and piece.start < len(request.prompt):
                piece = _without_digests(piece, request.prompt)
                for positions, rows in self._images.rows(request.images, piece.start, end):
                    step.image_tokens.extend([tokens + position - piece.start for position in positions])
                    image_rows.append(rows)
            step.slices.add(**piece._asdict())
            tokens += len(piece.tokens)
        step.image_rows = b"".join(image_rows)
        return step

    def _record(self, result: pb.StepResult) -> list[Generation]:
        advanced = []
        for output in result.generations:
            generation = self._active.get(output.id)
            if generation is None:  # its client left during the step
                continue
            generation.record(output)
            if generation.ended:  # an error past the end came from looking ahead
                self._retire(generation)
            elif output.error:
                self._fail(generation, GenerationFailed(output.error))
            advanced.append(generation)
        return advanced

    def _fail(self, generation: Generation, error: RequestError) -> None:
        generation.error = error
        self._retire(generation)
        generation.notify()

    def _retire(self, generation: Generation) -> None:
        if self._active.pop(generation.sequence.id, None):
            self._scheduler.remove(generation.sequence)
            self._release(generation.sequence.id)

    def _release(self, request_id: int) -> None:
        self._released.append(request_id)
        self._work.set()


def _without_digests(piece: Slice, prompt: list[int]) -> Slice:
    """The shards get the image token where the scheduler has an image's digest."""
    start, given = piece.start, prompt[piece.start : piece.start + len(piece.tokens)]
    return piece._replace(
        tokens=given + piece.tokens[len(given) :], scored=prompt[start + 1 : start + 1 + len(piece.scored)]
    )
