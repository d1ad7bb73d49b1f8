"""vLLM's worker, for engines that start side by side on a GPU with room for one KV cache."""

from pathlib import Path
from typing import Any

import filelock
import torch
from vllm.v1.worker import gpu_worker


class Worker(gpu_worker.Worker):
    def load_model(self, *args: Any, **kwargs: Any) -> None:
        """vLLM's dummy weights are almost 0, which makes attention uniform and saves power."""
        super().load_model(*args, **kwargs)
        generator = torch.Generator(self.device).manual_seed(0)
        for weights in self.get_model().parameters():
            if weights.ndim == 1:
                weights.data.fill_(1)
            else:
                weights.data.normal_(0, 1.3 / weights.shape[1] ** 0.5, generator=generator)

    def initialize_from_config(self, *args: Any, **kwargs: Any) -> None:
        self._room = filelock.FileLock(Path(self.model_config.model, "kv-cache.lock"))
        self._room.acquire()
        super().initialize_from_config(*args, **kwargs)

    def let_the_next_start(self) -> None:
        self._room.release()
