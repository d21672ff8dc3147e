#!/usr/bin/env bash
# Run llama-bench, llama.cpp's own benchmark, at a pinned commit. See README.md beside this file.
# The script runs on macOS's bash 3.2, and fetches and builds nothing.
set -euo pipefail

pin=b25346221dadb9101aa9dda55431dde4d3596943
checkout=${LLAMA_CPP_CHECKOUT:-$HOME/repos/others/llama.cpp}
checkout=${checkout/#\~\//$HOME/}
bench=${LLAMA_BENCH:-$checkout/build/bin/llama-bench}
bench=${bench/#\~\//$HOME/}
model=${MODEL_PATH:-$HOME/.lmstudio/models/TheBloke/openchat-3.5-1210-GGUF/openchat-3.5-1210.Q4_K_S.gguf}
model=${model/#\~\//$HOME/}
n_gen=${LLAMA_REF_N_GEN:-32}
repetitions=${LLAMA_REF_REPETITIONS:-5}
threads=${LLAMA_REF_THREADS:-8}

say() { printf '%s\n' "$*" >&2; }
fail() {
  say "error: $*"
  exit 1
}
unpinned() {
  [ "${LLAMA_REF_ALLOW_UNPINNED:-}" = 1 ] ||
    fail "$1; check out and build ${pin:0:9}, or set LLAMA_REF_ALLOW_UNPINNED=1"
  say "WARNING: NOT THE PIN: $1"
}
require_count() {
  case $2 in
    '' | *[!0-9]* | 0*) fail "$1 is '$2'; set it to a whole number of at least 1" ;;
  esac
}
# The distinct values of a key in llama-bench's JSON, which has one key on each line.
values_of() { sed -n "s/^ *\"$1\": *\"\{0,1\}\([^\"]*[^\",]\)\"\{0,1\},\{0,1\}\$/\1/p" "$output" | sort -u | paste -s -d , -; }

require_count LLAMA_REF_N_GEN "$n_gen"
require_count LLAMA_REF_REPETITIONS "$repetitions"
require_count LLAMA_REF_THREADS "$threads"
command -v "$bench" >/dev/null ||
  fail "there is no llama-bench at $bench; build llama.cpp at ${pin:0:9}, and set LLAMA_CPP_CHECKOUT or LLAMA_BENCH"
[ -f "$model" ] ||
  fail "there is no model at $model; download openchat-3.5-1210.Q4_K_S.gguf from TheBloke/openchat-3.5-1210-GGUF, and set MODEL_PATH"

# llama-bench has no --version, but it names its build even when it has nothing to run.
probe=$("$bench" -m none -p 0 -n 0 2>&1) || true
commit=$(printf '%s\n' "$probe" | sed -n 's/^build: \([0-9a-z]*\).*/\1/p')
# Refuse a debug build here: llama-bench's JSON does not show one, so a report could not tell.
case $probe in
  *'warning: asserts enabled'* | *'warning: debug build'* | *'warning: sanitizer enabled'*)
    fail "$bench is a debug build; build it with -DCMAKE_BUILD_TYPE=Release" ;;
esac
[ -n "$commit" ] || fail "$bench does not name its build; check that it is a working llama-bench"
if [ "${#commit}" -lt 7 ] || [ "${pin#"$commit"}" = "$pin" ]; then
  unpinned "$bench reports commit $commit, not the pinned commit"
fi
# Check the checkout too, if the binary comes from it or LLAMA_CPP_CHECKOUT names it.
if [ -e "$checkout/.git" ] && { [ -n "${LLAMA_CPP_CHECKOUT:-}" ] || [ "${bench#"$checkout"/}" != "$bench" ]; }; then
  head=$(git -C "$checkout" rev-parse HEAD 2>/dev/null) || head=unknown
  if [ "$head" != "$pin" ]; then
    unpinned "the checkout $checkout has drifted to ${head:0:9}"
  elif [ -n "$(git -C "$checkout" status --porcelain --untracked-files=no)" ]; then
    unpinned "the checkout $checkout has drifted: it has uncommitted changes"
  fi
fi

command=("$bench" -m "$model" -n "$n_gen" -r "$repetitions" -t "$threads" -ngl 99 -b 2048 -ub 512 "$@" -o json -oe md)
say "command:$(printf ' %q' "${command[@]}")"
say "commit: $commit"
say "model: $model, $(wc -c <"$model" | tr -d ' ') bytes"

output=$(mktemp "${TMPDIR:-/tmp}/llama-reference.XXXXXX")
# However this script ends, llama-bench ends with it: an orphan would hold the GPU, and spoil the next timing.
child=
trap '[ -z "$child" ] || kill -- "-$child" 2>/dev/null || true; rm -f "$output"' EXIT
trap 'exit 130' INT
trap 'exit 143' TERM
trap 'exit 129' HUP
# The output goes through a file, so that a failure leaves no lone [ on stdout.
# `set -m` gives llama-bench its own process group, so that the trap also ends a wrapper script's children.
set -m
"${command[@]}" </dev/null >"$output" &
child=$!
set +m
status=0
wait "$child" || status=$?
child=
[ "$status" = 0 ] || fail "llama-bench failed; run this again with -v to see why"
cat "$output"

backends=$(values_of backends)
gpu=$(values_of gpu_info)
threads=$(values_of n_threads)
say "back end: $backends (GPU: ${gpu:-none})"
# -ngl 99 succeeds, and is reported, even in a build with no GPU back end.
if [ -z "$gpu" ]; then
  say "WARNING: NO GPU RAN. -ngl 99 had no effect, so these are CPU figures. On a Mac, build with -DGGML_METAL=ON."
  say "THREAD-COUNT ASYMMETRY: llama-bench computed on $threads CPU threads. metal-decode orchestrates a GPU on 1 thread; on a CPU, give it the same -t."
else
  say "THREAD-COUNT ASYMMETRY: llama-bench had $threads CPU threads though -ngl 99 puts every layer on the GPU; metal-decode orchestrates on 1. That is not like for like. Run again with LLAMA_REF_THREADS=1 to see how much the extra threads help."
fi
