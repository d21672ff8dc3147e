"""The engines that `compare` can run against ours. A new one is a module here and an entry in PEERS."""

import pkgutil
from dataclasses import dataclass
from typing import TYPE_CHECKING

from metal_decode.results.record import OURS, Mode

if TYPE_CHECKING:
    from metal_decode.bench.peers.contender import Contender, Setting


@dataclass(frozen=True)
class Peer:
    mode: Mode  # Which of our arms does the same work.
    function: str  # It gives the contenders, and is imported on use so that help can list the names at once.
    takes_prompts: bool = False
    gives_logits: bool = True

    def contenders(self, setting: "Setting") -> list["Contender"]:
        found: list[Contender] = pkgutil.resolve_name(f"{__name__}.{self.function}")(setting)
        return found


PEERS = {
    "llama-bench": Peer("sync", "llama_bench:contenders", gives_logits=False),
    "llama-cpp-python": Peer("sync", "in_python:llama_cpp_python", takes_prompts=True),
    "mlx-lm": Peer("pipelined", "in_python:mlx_lm"),
    OURS: Peer("sync", "ourselves:contenders", takes_prompts=True),
}
