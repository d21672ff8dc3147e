"""The first-run check on a Mac: check each `metal` kernel on this GPU, race it against its fallback, and cache that."""

import logging
import re
from collections.abc import Callable, Iterable
from functools import cache, partial
from pathlib import Path

import mlx.core as mx

from metal_decode.engine import selftest
from metal_decode.engine.autotune import proxy_model, result_cache, search
from metal_decode.engine.autotune.result_cache import PassTimings, Race, TuningResult
from metal_decode.engine.recorder import record_forward
from metal_decode.engine.selftest.attention import check_attention
from metal_decode.engine.selftest.ops import check_operations, check_routing
from metal_decode.errors import CheckError, Error, SetupError, first_line
from metal_decode.formats.checkpoint import Checkpoint
from metal_decode.hub import cache as disk
from metal_decode.kernels.metal import MATVEC_TOKENS, MetalKernels, launch, qkv_kernel
from metal_decode.kernels.metal.tuning import LAYER_KERNELS, OPTIONAL, Tuning
from metal_decode.kernels.mlx import MlxKernels
from metal_decode.model import Model
from metal_decode.utils import progress
from metal_decode.utils.diagnostics import Check

_log = logging.getLogger(__name__)

# Stage names. Each optional kernel, each model file and each fallback also has a stage.
_TYPES, _LAYERS, _TOGETHER = "tensor types", "layer kernels together", "optional kernels together"
_WINNERS = "winners together"
_ROUNDS = 2
_MARGIN = 0.98  # A fallback wins a race only if it takes less than this share of the time, so noise does not decide.
# Token counts that reach each variant of a kernel, with both full and partial tiles.
_PASSES = (77, 13, 7, 5, 2, 1)
# The tokens of the pass in which each kernel is raced. Attention is timed alone, at depth.
_RACE_TOKENS = {
    **dict.fromkeys(("attention", "subnormal", "project_concat", "routing", "shared_expert_gate"), 1),
    **dict.fromkeys(("wide project", "wide swiglu", "wide qkv"), 4),
    "short matmul": 32,
    **dict.fromkeys(("long matmul", "expert matmul"), MetalKernels.prefill_chunk),
}
_KERNELS_OF_OP = {
    "gated_delta_update": ("gated_delta", "project_concat"),
    "route": ("experts", "expert matmul", "routing"),
    "shared_expert_gate": ("shared_expert_gate",),
}
# Matches MLX's and Metal's errors for a GPU that is out of memory or busy.
_TRANSIENT_ERROR = re.compile(r"malloc\]|Insufficient Memory|OutOfMemory|InnocentVictim|Interactivity")


def load_or_tune(checkpoint: Checkpoint, retry_failure: bool, cache_type: str = "f16") -> TuningResult:
    try:
        path = result_cache.cache_file(checkpoint, cache_type)
        # Without the lock, a failure may only be the mark of a stage that another process is running.
        if (cached := _cached(checkpoint, path, retry_failure)) and not cached.failure:
            return cached
        lock = disk.lock(path)
    except SetupError as error:
        _log.warning("The first-run check of the metal kernels cannot be cached, so every run repeats it: %s.", error)
        return _FirstRun(checkpoint, None, retry_failure, cache_type).run()
    with lock:
        return _cached(checkpoint, path, retry_failure) or _FirstRun(checkpoint, path, retry_failure, cache_type).run()


def _file_stage(checkpoint: Checkpoint) -> str:
    """Name this file's stage. A damaged file must not disable `metal` for other files of the same shape."""
    return f"file {result_cache.digest(*(file.stamp for file in checkpoint.files))}"


def _cached(checkpoint: Checkpoint, path: Path, retry_failure: bool) -> TuningResult | None:
    cached = result_cache.read(path)
    if failure := cached.failures.get(_TYPES) or cached.failures.get(_file_stage(checkpoint)):
        return None if retry_failure else TuningResult(failure=failure)
    return cached if cached.is_complete else None


class _FirstRun:
    def __init__(self, checkpoint: Checkpoint, path: Path | None, retry_failure: bool, cache_type: str) -> None:
        self._cache_type = cache_type
        self._checkpoint, self._proxy, self._path = checkpoint, proxy_model.of(checkpoint), path
        self._vocab_size = min(checkpoint.config.vocab_size, proxy_model.TOKENS)
        self._failures = {} if retry_failure else dict(result_cache.read(path).failures)
        self._transient: set[str] = set()  # Stages that failed on a full or busy GPU. The next run repeats them.
        self._running: list[str] = []  # The stages in progress, the innermost last.
        self._upload = cache(launch.QuantBlocks.of)
        self._tuning, self._costs = Tuning(), dict[str, PassTimings]()
        self._races, self._checks = dict[str, Race](), dict[str, list[Check]]()
        self._unused = set(LAYER_KERNELS) - _layer_kernels(checkpoint)

    def run(self) -> TuningResult:
        _log.info(
            "Checking and timing the metal kernels on this GPU. That takes a minute or two, once per model shape."
        )
        needed, file_stage = set(LAYER_KERNELS) - self._unused, _file_stage(self._checkpoint)
        required = Tuning(frozenset(OPTIONAL)).enabling(*self._unused)
        with_layers = required.enabling(*needed)
        # Try the layer kernels together first: that repacks no experts, and does not depend on the fallbacks.
        if needed and not self._fails(_LAYERS, partial(self._check_everything, with_layers)):
            self._tuning = with_layers
        elif failure := (
            self._fails(_TYPES, partial(self._check_types, required))
            or self._fails(file_stage, partial(self._check_tensors, required))
        ):
            return TuningResult(failure=failure)
        else:
            self._tuning = required
        self._enable_optional_kernels()
        if failure := self._fails(file_stage, self._time_kernel_sets):
            return TuningResult(failure=failure)
        result = TuningResult(self._tuning, self._costs, self._failures, races=self._races, checks=self._checks)
        # Do not cache after a transient failure, unless that stage was then repeated kernel by kernel.
        if not self._transient - {_LAYERS, _TOGETHER}:
            result_cache.write(self._path, result)
        return result

    def _enable_optional_kernels(self) -> None:
        """Each check repeats the reference's work and compiles kernels. So check one at a time only after a failure."""
        without_any, untried = self._tuning, [name for name in OPTIONAL if not self._tuning.uses(name)]
        if not untried:
            return
        with progress.task("Checking the optional kernels", 1):
            if set(untried) & set(LAYER_KERNELS) or self._fails(_TOGETHER, partial(self._enable, *untried)):
                for name in untried:
                    self._fails(name, partial(self._enable, name))
        checked = self._tuning
        raced = [name for name in _RACE_TOKENS if checked.uses(name) and name not in self._unused]
        with progress.task("Racing each against its fallback", len(raced)) as advance:
            for name in raced:
                if self._fails(name, partial(self._race, name)):
                    self._tuning = self._tuning.disabling(name)
                advance(1)
        if self._tuning != checked and self._fails(_WINNERS, self._enable):
            self._tuning = Tuning(without_any.disabled | (self._failures.keys() & set(OPTIONAL)))
            self._failures = dict.fromkeys(untried, self._failures[_WINNERS]) | self._failures
            self._transient.update(untried if _WINNERS in self._transient else ())

    def _fails(self, stage: str, run: Callable[[], None]) -> str | None:
        """Run a stage unless it failed before, and return its failure. Ctrl-C and bad input are not failures."""
        if stage in self._failures:
            return self._failures[stage]
        self._running.append(stage)
        self._save()
        try:
            run()
        except CheckError as error:
            self._failures[stage] = str(error)
        except (Error, MemoryError):
            raise
        except Exception as error:  # Metal's compiler and driver raise several kinds of exception.
            self._failures[stage] = f"the kernels did not compile or run ({_compiler_message(error)})"
            if _TRANSIENT_ERROR.search(str(error)):
                self._transient.add(stage)
        finally:
            self._running.pop()
            self._save()
            mx.clear_cache()
        return self._failures.get(stage)

    def _save(self) -> None:
        """A GPU fault can end the process. So the running stage is saved as failed, and the next run then skips it."""
        lasting = {stage: failure for stage, failure in self._failures.items() if stage not in self._transient}
        running = dict.fromkeys(self._running[-1:], "the process ended in the middle of the first-run check")
        result_cache.write(self._path, TuningResult(failures=lasting | running, races=self._races, checks=self._checks))

    def _try(self, stage: str, run: Callable[[], None]) -> bool:
        """Run a stage whose failure disables no kernel, and return whether it worked."""
        is_new = stage not in self._failures
        if (failure := self._fails(stage, run)) and is_new:
            _log.warning("The first-run check goes on without %s: %s.", stage, failure)
        return not failure

    def _metal(self, tuning: Tuning) -> MetalKernels:
        return MetalKernels(tuning).with_cache_type(self._cache_type)

    def _model(self, tuning: Tuning, proxy: Checkpoint | None = None) -> Model:
        return Model.load(proxy or self._proxy, MetalKernels(tuning, self._upload).with_cache_type(self._cache_type))

    # Checks.

    def _require_passed(self, checks: Iterable[Check]) -> None:
        """Keep the checks for a bug report, up to the first that fails."""
        for check in checks:
            self._checks.setdefault(self._running[-1], []).append(check)
            selftest.require_passed("metal", [check])

    def _check_everything(self, tuning: Tuning) -> None:
        self._check_types(tuning)
        self._check_tensors(tuning)

    def _check_types(self, tuning: Tuning) -> None:
        """Check the model's tensor types and layer kinds on tiny random models, so that no file is to blame."""
        kinds = [kind for kind in launch.TYPES if kind in self._checkpoint.tensor_types]
        with progress.task("Checking each tensor type", len(kinds)) as advance:
            for kind in kinds:
                self._require_passed(selftest.check_type(self._metal(tuning), kind))
                advance(1)
        self._check_steps(tuning)

    def _check_steps(self, tuning: Tuning) -> None:
        self._require_passed([selftest.check_steps(self._metal(tuning), self._checkpoint)])

    def _check_tensors(self, tuning: Tuning) -> None:
        """Every stage runs all of _PASSES, so that no stage meets a fault of a kernel that an earlier one accepted."""
        model = self._model(tuning)
        passes = tuple(dict.fromkeys([*_PASSES, *model.kernels.checked_passes(self._proxy.tensor_map)]))
        self._require_passed(check_operations(self._proxy, model.kernels, model.weights, passes))
        if _experts(self._proxy) < _experts(self._checkpoint):  # `top_k` is compiled for the number of experts.
            self._require_passed(check_routing(self._checkpoint, model.kernels))

    def _check_attention(self, tuning: Tuning) -> None:
        layers = (call.weights[0] for call in record_forward(self._checkpoint) if call.op == "attention")
        kinds = dict.fromkeys((attn.spec, attn.sinks is not None) for attn in layers)
        self._require_passed(check_attention(self._metal(tuning), *kind) for kind in kinds)

    def _enable(self, *names: str) -> None:
        """Check the set with these kernels added, and keep them if it passes."""
        candidate = self._tuning.enabling(*names)
        if "attention" in names:
            self._check_attention(candidate)
        self._check_tensors(candidate)
        self._check_steps(candidate)
        self._tuning = candidate

    # Races.

    def _prefill_tokens(self) -> int:
        """Return how many tokens give each of the proxy model's experts its real share of a prefill chunk."""
        n_tokens = MetalKernels.prefill_chunk * _experts(self._proxy) // _experts(self._checkpoint)
        return max(n_tokens, MATVEC_TOKENS + 1)

    def _race(self, name: str) -> None:
        """Disable the kernel if its fallback works, and is faster."""
        without, stage = self._tuning.disabling(name), f"the fallback of the {name} kernel"
        n_tokens = self._prefill_tokens() if name == "expert matmul" else _RACE_TOKENS[name]
        race = self._races[name] = Race(n_tokens)

        def time_on(model: Model, times_ms: list[float]) -> None:
            if name == "attention":
                times_ms.append(search.attention_ms(model))
            else:
                times_ms.append(search.pass_ms(model, n_tokens, self._vocab_size))

        proxy = proxy_model.first_layers(self._proxy) if n_tokens > MATVEC_TOKENS else self._proxy
        ours, fallback = self._model(self._tuning, proxy), self._model(without, proxy)
        for _ in range(_ROUNDS):
            time_on(ours, race.kernel_ms)
            if not self._try(stage, partial(time_on, fallback, race.fallback_ms)):
                return

        def adopt_fallback() -> None:
            if name == "attention":
                self._check_attention(without)
            # These fall back to MLX's float matmul, which must not end speculation.
            may_round_by_width = name in ("routing", "shared_expert_gate")
            if not may_round_by_width or search.batch_invariant_widths(fallback, self._vocab_size) == [*search.WIDTHS]:
                self._tuning = without

        if min(race.fallback_ms) < _MARGIN * min(race.kernel_ms):
            self._try(stage, adopt_fallback)

    def _time_kernel_sets(self) -> None:
        """Time `metal` and `mlx`. Only metal's decode step and prefill must work: other failures just omit timings."""
        models, n_prompt = {"metal": self._model(self._tuning)}, self._prefill_tokens()
        mlx_kernels = MlxKernels().with_cache_type(self._cache_type)
        self._try("the timings of mlx", lambda: models.update(mlx=Model.load(self._proxy, mlx_kernels)))
        times: dict[str, dict[int, float]] = {name: {} for name in models}
        invariant: dict[str, list[int]] = {name: [] for name in models}

        def time_pass(name: str, width: int) -> None:
            ms = search.pass_ms(models[name], width, self._vocab_size)
            times[name][width] = min(ms, times[name].get(width, ms))

        def find_invariant_widths(name: str) -> None:
            invariant[name] = search.batch_invariant_widths(models[name], self._vocab_size)

        widths = [*[1] * _ROUNDS, n_prompt, *search.WIDTHS]  # Steps weigh most in the choice, so they run more.
        with progress.task("Timing passes of each width", len(widths)) as advance:
            for width in widths:
                for name in models:
                    if name == "metal" and width in (1, n_prompt):
                        time_pass(name, width)
                    else:
                        self._try(f"the timings of {name}", partial(time_pass, name, width))
                advance(1)
        for name in models:
            self._try(f"the batch-invariant widths of {name}", partial(find_invariant_widths, name))
            prompt_ms = times[name].pop(n_prompt, None)
            prefill_ms = prompt_ms and prompt_ms * MetalKernels.prefill_chunk / n_prompt
            self._costs[name] = PassTimings(times[name], invariant[name], prefill_ms)


def _layer_kernels(checkpoint: Checkpoint) -> set[str]:
    """Return the kernels in LAYER_KERNELS that this model uses."""
    calls = record_forward(checkpoint)
    attentions = [call.weights[0] for call in calls if call.op == "qkv"]
    used = {qkv_kernel(attn) for attn in attentions}
    used |= {"project_concat" for attn in attentions if qkv_kernel(attn) == "qk_norm_rope"}
    used |= {name for call in calls for name in _KERNELS_OF_OP.get(call.op, ())}
    return {name for name in LAYER_KERNELS if name in used}


def _experts(checkpoint: Checkpoint) -> int:
    return max(mlp.gate_up.experts for mlp in checkpoint.tensor_map.mlps)


def _compiler_message(error: Exception) -> str:
    """MLX's first line only says that a library did not build; the cause is further down."""
    causes = [line for line in str(error).splitlines() if "error:" in line]
    return first_line(causes[0] if causes else error)
