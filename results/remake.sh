#!/usr/bin/env bash
# Makes every record and report in this folder again: `make results`. It takes about half an hour on two cores.
# It needs the test tools on the PATH (llama-quantize), to make trained weights in Q4_K_S.
set -euo pipefail
cd "$(dirname "$0")/.."

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
real=$scratch/smollm2-padded-Q4_K_S.gguf
python -c 'import sys, tests.models as m; m.write_padded_smollm2(sys.argv[1])' "$scratch/f32.gguf"
llama-quantize "$scratch/f32.gguf" "$real" Q4_K_S >/dev/null 2>&1

measure() {
  local name=$1
  shift
  metal-decode "$@" -t 2 -o "results/$name.json" --force
}
peer=(--peer llama-cpp-python)

measure openchat-shape compare openchat-shape "${peer[@]}" -n 16 -r 1 -p 128 --rounds 8
measure openchat-shape-depth compare openchat-shape "${peer[@]}" -n 16 -r 2 -d 512 --rounds 4
measure smollm2-q4_k_s compare "$real" "${peer[@]}" -r 3 -p 128
measure smollm2-q4_k_s-depth compare "$real" "${peer[@]}" -r 3 -d 512,2048
measure smollm2 compare smollm2 "${peer[@]}" -r 3 -p 128
measure smollm2-itself compare smollm2 --peer metal-decode -r 3
measure openchat-shape-bench bench openchat-shape -r 3
measure openchat-shape-bench-mlx bench openchat-shape --kernels mlx --mode sync -n 1 -r 2

records=(results/{openchat-shape{,-depth,-bench,-bench-mlx},smollm2{-q4_k_s,-q4_k_s-depth,,-itself}}.json)
metal-decode report "${records[@]}" -o results/report.md
metal-decode report "${records[@]}" -o results/report.html --force
# The README's chart is the report's first.
awk '/<svg/ { sub(/.*<svg/, "<svg"); on = 1 } on { print } /<\/svg>/ { exit }' results/report.html >results/chart.svg
