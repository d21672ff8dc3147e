"""The peers: engines that `compare` can run against ours. To add one, write a module here and list it in PEERS."""

from dataclasses import dataclass

from metal_decode.results.record import OURS, Mode


@dataclass(frozen=True)
class Peer:
    mode: Mode  # Our mode that does the same work as this peer.
    function: str  # "module:function" that returns the runners. It is imported on use, to keep --help fast.
    takes_prompts: bool = False
    gives_logits: bool = True


PEERS = {
    "llama-bench": Peer("sync", "llama_bench:runners", gives_logits=False),
    "llama-cpp-python": Peer("sync", "python_worker:llama_cpp_python", takes_prompts=True),
    "mlx-lm": Peer("pipelined", "python_worker:mlx_lm"),
    OURS: Peer("sync", "metal_decode:runners", takes_prompts=True),
}
