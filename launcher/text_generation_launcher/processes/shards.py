"""Starts shards, each time with new copies of all that a cleaner may have removed since the last."""

import os
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from text_generation_launcher.flags.resolve import Flags
from text_generation_launcher.model.chat_template import ChatTemplates
from text_generation_launcher.processes.child import Child
from text_generation_launcher.processes.settings import shard_settings
from text_generation_proto.launch import ShardSettings, StartupError
from text_generation_proto.private_folder import scratch_folder

if TYPE_CHECKING:
    from text_generation_launcher.processes.fetch import ModelFiles

LOST_FILES = "the links to the model's files were removed while it loaded"


class ShardStarter:
    def __init__(self, flags: Flags, private: str, files: "ModelFiles", templates: ChatTemplates) -> None:
        self._flags = flags
        self._private = private
        self._files = files
        self._templates = templates
        self._scratch = ExitStack()
        self._links: list[Path] = []  # which stand for the model, if --model-id names an adapter

    def start_all(self, handover: int) -> list[Child]:
        with open(os.memfd_create("rendezvous"), "rb") as rendezvous:
            shared = [handover, rendezvous.fileno()]
            ranks = self.prepare(range(self._flags.num_shard), f"/proc/self/fd/{rendezvous.fileno()}")
            return [
                Child(
                    f"shard {each.rank}", "text_generation_server", replace(each, handover=handover), shared
                )
                for each in ranks
            ]

    def prepare(self, ranks: range, rendezvous: str = "") -> list[ShardSettings]:
        self.close()
        files, model = self._files, self._files.model
        if files.adapters.own:
            try:
                folder = self._scratch.enter_context(scratch_folder(self._private))
                model = files.adapters.model_folder(model, folder)
                self._links = list(Path(model).iterdir())
            except OSError as error:
                raise StartupError(f"cannot link the adapter's files with its base's: {error}") from error
        return [
            replace(
                shard_settings(
                    self._flags, self._private, rank, rendezvous, model, files.draft, self._templates
                ),
                adapter_folders=files.adapters.folders,
            )
            for rank in ranks
        ]

    def has_lost_files(self) -> bool:
        """Then what the shards have loaded, or have failed to, is not the model."""
        return not all(map(os.path.lexists, self._links))

    def close(self) -> None:
        self._scratch.close()
