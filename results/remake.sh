#!/usr/bin/env bash
# Makes the records and reports in this folder again: `make results`. It takes two to three hours on two cores.
# Arguments choose among the parts: speculation, steps, depth, families, types, granite, kv-cache, quality, serving, soak,
# ranks, counts, and report, which is always made. The part serving needs LLAMA_SERVER, the path of a llama-server that was
# built for this CPU. The script needs llama-quantize on the PATH, the test data, and 45 GB of disk. MODELS may name a folder
# that keeps the files. Nothing here remakes other-runs/, which holds further runs of the same commit: delete it, and its section
# of docs/performance.md, when you measure another commit.
set -euo pipefail
cd "$(dirname "$0")/.."

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
models=${MODELS:-$scratch}
data=${METAL_DECODE_TEST_DATA:-../shared/data}
peer=(--peer llama-cpp-python)
types=(Q8_0 Q4_K_M Q4_K_S Q4_0)
real=$models/smollm2-1.7b-Q4_K_S.gguf

# Writes the model of a repository, or of a built-in name, as the file NAME-TYPE.gguf for each type.
quantize() {
  local name=$1 repository=$2 type
  for type in "${@:3}"; do
    [ -e "$models/$name-$type.gguf" ] && continue
    [ -e "$scratch/$name.gguf" ] || python - "$repository" "$scratch/$name.gguf" <<'PYTHON'
import sys
from pathlib import Path

from metal_decode.hub import REPOSITORIES, convert, source

convert.write(source.SafetensorsModel(REPOSITORIES.get(sys.argv[1], sys.argv[1])), Path(sys.argv[2]), "F16")
PYTHON
    llama-quantize "$scratch/$name.gguf" "$scratch/quantized.gguf" "$type" >/dev/null 2>&1
    mv "$scratch/quantized.gguf" "$models/$name-$type.gguf"
  done
}

quantize smollm2-1.7b smollm2-1.7b Q4_K_S

measure() {
  metal-decode "${@:2}" -t 2 -o "results/$1.json" --force
}

# Adds rounds until every interval is within 3%, or until a model's rounds have taken the given seconds.
measure_for() {
  measure "${@:2}" --precision 0.03 --max-time "$1"
}

# For the commands that print JSON which is not a record.
keep() {
  keep_output "$1" metal-decode "${@:2}" -t 2 --json
}

keep_output() {
  "${@:2}" | python -m json.tool --indent 1 >"$scratch/kept.json"
  mkdir -p "$(dirname "results/$1")"
  mv "$scratch/kept.json" "results/$1.json"
}

speculation() {
  local how=(compare "$real" "${peer[@]}" --mode speculative --draft lookup --draft smollm2)
  measure speculation-built-in "${how[@]}"
  measure speculation-spec-bench "${how[@]}" --prompts "$data/prompts/spec-bench.jsonl"
}

steps() {
  measure_for 240 openchat-shape compare openchat-shape "${peer[@]}" -n 16 -r 2
  measure openchat-shape-prefill compare openchat-shape "${peer[@]}" -n 4 -r 1 -p 64 --rounds 4
  measure_for 240 smollm2-1.7b compare "$real" "${peer[@]}" -n 32 -r 2
  measure smollm2-1.7b-prefill compare "$real" "${peer[@]}" -n 4 -r 1 -p 128 --rounds 6
  measure smollm2-1.7b-widths bench "$real" -n 16 -r 16 --width 1,2,4,8 --mode sync
  measure_for 90 smollm2 compare smollm2 "${peer[@]}" -r 3 -p 128
  measure_for 60 smollm2-itself compare smollm2 --peer metal-decode -r 3
  keep profile/openchat-shape profile openchat-shape -d 128
}

families() {
  python -m benchmarks.shapes "$models"
  quantize smollm2-1.7b smollm2-1.7b IQ4_XS Q3_K_M
  for name in {qwen3moe,qwen35,gemma4,gpt-oss}-shape smollm2-1.7b-{IQ4_XS,Q3_K_M}; do
    measure "$name" compare "$models/$name.gguf" "${peer[@]}" -n 32 -r 1 -p 128 --rounds 6
  done
}

every_type() {
  python -m benchmarks.shapes "$models"
  measure types compare "$models"/type-*.gguf "${peer[@]}" -n 16 -r 1 -p 64 --rounds 4
}

granite() {
  local file=$models/granite-3.1-1b-a400m-Q4_K_M.gguf
  quantize granite-3.1-1b-a400m ibm-granite/granite-3.1-1b-a400m-instruct Q4_K_M
  measure_for 120 granite compare "$file" "${peer[@]}" -n 32 -r 2 -p 128
  measure granite-speculation bench "$file" --mode speculative -n 64
}

kv_cache() {
  measure_for 120 cache-types compare smollm2 --cache-type q8_0 --peer metal-decode --peer-args "--cache-type f16" \
    -n 32 -r 4 -p 64 -d 4096
  for type in f16 q8_0; do
    keep "perplexity/cache-$type" perplexity "$real" -f "$data/text/alice.txt" --chunks 4 --cache-type "$type"
  done
}

quality() {
  local files=()
  quantize smollm2-1.7b smollm2-1.7b "${types[@]}"
  for type in "${types[@]}"; do
    files+=("$models/smollm2-1.7b-$type.gguf")
    local base=(--base "${files[0]}")
    [ "$type" = Q8_0 ] && base=()
    keep "perplexity/smollm2-1.7b-$type" perplexity "${files[-1]}" -f "$data/text/alice.txt" --chunks 6 "${base[@]}"
  done
  measure smollm2-1.7b-types bench "${files[@]}" -n 32 -r 8 --mode sync
}

serving() {
  local server draft ngram="--spec-type ngram-simple --spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 3"
  server="${LLAMA_SERVER:?must name a llama-server that was built for this CPU} -m {model} --port {port} -t {threads} -c 8192"
  draft=$(metal-decode models pull smollm2)
  measure servers-drafters compare "$real" --draft auto --draft smollm2 --rounds 6 \
    --server "$server -fa on" --server "$server -fa off" --server "$server -fa on --spec-type ngram-mod" \
    --server "$server -fa on $ngram" \
    --server "$server -fa on --spec-type draft-simple -md $draft --spec-draft-p-min 0.75"
  measure servers-concurrent compare "$real" --server "$server -fa on" --concurrency 4 -r 1 --rounds 6
  measure servers-agent compare "$real" --server "$server -fa on" --mode agent -p 1024 -r 2 --rounds 4
  measure servers-agent-drafting compare "$real" --server "$server -fa off $ngram" --mode agent -p 1024 -r 2 --rounds 4
}

depth() {
  measure smollm2-depth compare smollm2 "${peer[@]}" -n 32 -r 1 -p 128 -d 0,500,1000,2000,4000,6000,8000 --rounds 4
}

counts() {
  keep_output counts/dispatches python -m benchmarks.dispatches --json
  keep_output counts/apple-isa python -m benchmarks.apple_isa --json --kernel project --width 1 4 8
}

[ $# -gt 0 ] || set -- speculation steps depth families types granite kv-cache quality serving soak ranks counts
for part in "$@"; do
  case $part in
  speculation) speculation ;;
  steps) steps ;;
  families) families ;;
  types) every_type ;;
  granite) granite ;;
  kv-cache) kv_cache ;;
  quality) quality ;;
  serving) serving ;;
  soak) keep_output serving/soak python -m benchmarks.soak ;;
  depth) depth ;;
  ranks) keep_output ranks/openchat-shape python -m benchmarks.ranks ;;
  counts) counts ;;
  report) ;;
  *) echo "error: there is no part $part; see the list at the top of $0" >&2 && exit 2 ;;
  esac
done

metal-decode report results/*.json -o results/report.md
metal-decode report results/*.json -o results/report.html
metal-decode report results/{openchat-shape,smollm2-1.7b}{,-prefill}.json results/smollm2{-1.7b-IQ4_XS,-1.7b-Q3_K_M,}.json \
  -o results/chart.svg --force
metal-decode report results/smollm2-depth.json -o results/depth.svg --force
python -m benchmarks.tables
