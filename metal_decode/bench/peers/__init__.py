"""The engines that `compare` can run against ours. A new one is a module here and an entry in PEERS."""

import pkgutil
from dataclasses import dataclass
from typing import TYPE_CHECKING

from metal_decode.results.record import OURS, Mode

if TYPE_CHECKING:
    from metal_decode.bench.peers.base import PeerContext, Runner


@dataclass(frozen=True)
class Peer:
    mode: Mode  # Which of our arms does the same work.
    function: str  # It gives the contenders, and is imported on use so that help can list the names at once.
    takes_prompts: bool = False
    gives_logits: bool = True

    def runners(self, context: "PeerContext") -> list["Runner"]:
        found: list[Runner] = pkgutil.resolve_name(f"{__name__}.{self.function}")(context)
        return found


PEERS = {
    "llama-bench": Peer("sync", "llama_bench:runners", gives_logits=False),
    "llama-cpp-python": Peer("sync", "python_worker:llama_cpp_python", takes_prompts=True),
    "mlx-lm": Peer("pipelined", "python_worker:mlx_lm"),
    OURS: Peer("sync", "metal_decode:runners", takes_prompts=True),
}
