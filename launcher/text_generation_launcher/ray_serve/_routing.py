"""Ray's prefix-aware router, made to keep callers apart and to survive the loss of its tree's actor."""

import logging
import time
from typing import Any

from ray.exceptions import RayActorError

# `ray.serve.llm` has the public name of this router, but can't be imported without vLLM or SGLang.
from ray.llm._internal.serve.routing_policies.prefix_aware.prefix_aware_router import (
    PrefixCacheAffinityRouter,
)
from ray.llm._internal.serve.routing_policies.prefix_aware.prefix_tree import PrefixTreeActor

logger = logging.getLogger("ray.serve")

# Characters of prompts that are remembered for each replica. By default, Ray forgets none.
_EVICTION = {"do_eviction": True, "eviction_threshold_chars": 4_000_000, "eviction_target_chars": 3_600_000}


class PrefixRouter(PrefixCacheAffinityRouter):  # type: ignore[misc]
    def initialize_state(self, **options: Any) -> None:
        self._options = options
        # Ray's own tree needs a free CPU to start, which the replicas may not have left.
        name = f"prefix tree of {self._deployment_id.app_name}"
        self._tree = PrefixTreeActor.options(name=name, get_if_exists=True, num_cpus=0).remote()
        super().initialize_state(**_EVICTION | options, tree_actor=self._tree)

    async def choose_replicas(self, candidate_replicas: list[Any], pending_request: Any = None) -> Any:
        tree = self._tree
        try:
            return await super().choose_replicas(candidate_replicas, pending_request)
        except RayActorError:
            if tree is self._tree:
                self._replace_tree()
            return []  # Ray asks again

    def _prefix_tree_key_prefix(self, pending_request: Any) -> str:
        return f"\0{pending_request.args[0].routing_scope}\0"

    def _replace_tree(self) -> None:
        logger.warning("The prefix tree is lost; routing starts over with an empty one")
        self.initialize_state(**self._options)
        self._tree.add_tenants.remote([each.to_full_id_str() for each in self.curr_replicas], time.time())
        self.update_replicas(list(self.curr_replicas.values()))  # which starts the eviction
