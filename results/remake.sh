#!/usr/bin/env bash
# Makes every record and report in this folder again: `make results`. It takes about half an hour on two cores.
# It needs llama-quantize on the PATH, and 8 GB of disk. REAL_MODEL may name the Q4_K_S file of an earlier run.
set -euo pipefail
cd "$(dirname "$0")/.."

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
real=${REAL_MODEL:-$scratch/smollm2-1.7b-Q4_K_S.gguf}
if [ ! -e "$real" ]; then
  python - "$scratch/f16.gguf" <<'PYTHON'
import sys
from pathlib import Path

from metal_decode.catalog import REPOSITORIES, convert, source

convert.write(source.Source(REPOSITORIES["smollm2-1.7b"]), Path(sys.argv[1]), "F16")
PYTHON
  llama-quantize "$scratch/f16.gguf" "$real" Q4_K_S >/dev/null 2>&1
  rm "$scratch/f16.gguf"
fi

records=()
measure() {
  records+=("results/$1.json")
  metal-decode "${@:2}" -t 2 -o "results/$1.json" --force
}
peer=(--peer llama-cpp-python)

measure openchat-shape compare openchat-shape "${peer[@]}" -n 16 -r 2 --rounds 8
measure openchat-shape-prefill compare openchat-shape "${peer[@]}" -n 4 -r 1 -p 128 --rounds 2
measure smollm2-1.7b compare "$real" "${peer[@]}" -n 32 -r 2 --rounds 10
measure smollm2-1.7b-prefill compare "$real" "${peer[@]}" -n 4 -r 1 -p 128 --rounds 4
measure smollm2-1.7b-depth compare "$real" "${peer[@]}" -n 16 -r 2 -d 512 --rounds 4
measure smollm2-1.7b-widths bench "$real" -n 16 -r 16 --width 1,2,4,8 --mode sync
measure smollm2 compare smollm2 "${peer[@]}" -r 3 -p 128
measure smollm2-itself compare smollm2 --peer metal-decode -r 3
measure openchat-shape-bench bench openchat-shape -n 16 -r 3 -p 128

metal-decode report "${records[@]}" -o results/report.md
metal-decode report "${records[@]}" -o results/report.html
# The README's chart is the report's first.
awk '/<svg/ { sub(/.*<svg/, "<svg"); on = 1 } on { print } /<\/svg>/ { exit }' results/report.html >results/chart.svg
