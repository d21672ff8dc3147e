"""The engines that `compare` can run against ours. A new one is a module here and an entry in PEERS."""

from collections.abc import Callable
from dataclasses import dataclass

from metal_decode.bench.peers import in_python, llama_bench
from metal_decode.bench.peers.contender import Contender, Setting
from metal_decode.results.record import OURS, Mode


@dataclass(frozen=True)
class Peer:
    mode: Mode  # Which of our arms does the same work.
    contenders: Callable[[Setting], list[Contender]]


PEERS = {
    "llama-bench": Peer("sync", llama_bench.contenders),
    "llama-cpp-python": Peer("sync", in_python.llama_cpp_python),
    "mlx-lm": Peer("pipelined", in_python.mlx_lm),
    OURS: Peer("sync", in_python.ourselves),
}
