#!/usr/bin/env bash
# Run llama-bench, llama.cpp's own benchmark, at a pinned commit. See README.md beside this file.
# The script runs on macOS's bash 3.2, and fetches and builds nothing.
set -euo pipefail

pin=b25346221dadb9101aa9dda55431dde4d3596943
checkout=${LLAMA_CPP_CHECKOUT:-$HOME/repos/others/llama.cpp}
checkout=${checkout/#\~\//$HOME/}
bench=${LLAMA_BENCH:-$checkout/build/bin/llama-bench}
bench=${bench/#\~\//$HOME/}
if [ -z "${LLAMA_BENCH:-}${LLAMA_CPP_CHECKOUT:-}" ] && [ ! -x "$bench" ]; then
  bench=$(command -v llama-bench || printf '%s' "$bench")
fi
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

usage() {
  cat <<USAGE
Usage: $0 [-m MODEL] [LLAMA-BENCH OPTION]...

Runs this command with llama.cpp's build ${pin:0:9}:
  llama-bench -m MODEL -n 32 -r 5 -t 8 -ngl 99 -b 2048 -ub 512 -o json -oe md
An option that you give replaces the same option above. Any other is added.

LLAMA_BENCH or LLAMA_CPP_CHECKOUT says where llama-bench is, and MODEL_PATH is the default of -m.
LLAMA_REF_ALLOW_UNPINNED=1 allows another build. README.md beside this script has the details.
USAGE
}

# llama-bench would sweep over a repeated option, so a default is left out if the arguments have its option.
given=' '
models=()
previous=
for argument in "$@"; do
  case $previous in -m | --model) models+=("$argument") ;; esac
  previous=$argument
  case ${argument//_/-} in
    -h | --help) usage && exit ;;
    --model | -hf | -hfr | --hf-repo) given="$given-m " ;;
    --n-gen) given="$given-n " ;;
    --repetitions) given="$given-r " ;;
    --threads) given="$given-t " ;;
    --n-gpu-layers) given="$given-ngl " ;;
    --batch-size) given="$given-b " ;;
    --ubatch-size) given="$given-ub " ;;
    --output) given="$given-o " ;;
    --output-err) given="$given-oe " ;;
    -*) given="$given$argument " ;;
  esac
done
is_given() { [ "${given#*" $1 "}" != "$given" ]; }
is_given -m || models=("$model")
add_defaults() {
  while [ $# -gt 0 ]; do
    is_given "$1" || command+=("$1" "$2")
    shift 2
  done
}

require_count LLAMA_REF_N_GEN "$n_gen"
require_count LLAMA_REF_REPETITIONS "$repetitions"
require_count LLAMA_REF_THREADS "$threads"
command -v "$bench" >/dev/null ||
  fail "there is no llama-bench at $bench; build llama.cpp at ${pin:0:9}, and set LLAMA_CPP_CHECKOUT or LLAMA_BENCH"
# llama-bench splits -m at commas. Bash 3.2 takes an empty array for an unset one.
IFS=, read -r -a models <<<"$(IFS=, && printf '%s' "${models[*]:-}")"
for path in ${models[@]+"${models[@]}"}; do
  [ -f "$path" ] ||
    fail "there is no model at $path; download openchat-3.5-1210.Q4_K_S.gguf from TheBloke/openchat-3.5-1210-GGUF, or give a GGUF with -m"
done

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

command=("$bench")
add_defaults -m "$model" -n "$n_gen" -r "$repetitions" -t "$threads" -ngl 99 -b 2048 -ub 512
[ $# = 0 ] || command+=("$@")
is_given -o || add_defaults -o json -oe md
say "command:$(printf ' %q' "${command[@]}")"
say "commit: $commit"
for path in ${models[@]+"${models[@]}"}; do
  say "model: $path, $(wc -c <"$path" | tr -d ' ') bytes"
done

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
layers=$(values_of n_gpu_layers)
if [ -z "$threads" ]; then
  say "THREAD-COUNT ASYMMETRY: only -o json shows this script what ran. With a GPU, llama-bench still gets its -t CPU threads, and metal-decode orchestrates on 1."
  exit
fi
say "back end: $backends (GPU: ${gpu:-none})"
on_cpu="THREAD-COUNT ASYMMETRY: llama-bench computed on $threads CPU threads. metal-decode orchestrates a GPU on 1 thread; on a CPU, give it the same -t."
if [ "$layers" = 0 ] || [ "$(values_of devices)" = none ]; then
  say "NO GPU RAN THE LAYERS, as the arguments asked."
  say "$on_cpu"
# -ngl 99 succeeds, and is reported, even in a build with no GPU back end.
elif [ -z "$gpu" ]; then
  say "WARNING: NO GPU RAN. -ngl $layers had no effect, so these are CPU figures. On a Mac, build with -DGGML_METAL=ON."
  say "$on_cpu"
else
  placement="-ngl $layers puts layers on the GPU"
  [ "$layers" != 99 ] || placement="-ngl 99 puts every layer on the GPU"
  say "THREAD-COUNT ASYMMETRY: llama-bench had $threads CPU threads though $placement; metal-decode orchestrates on 1. That is not like for like. Run again with -t 1 to see how much the extra threads help."
fi
