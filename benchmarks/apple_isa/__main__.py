"""Count the Apple M1 instructions of each Metal matvec kernel, for each form, tensor type and width.

Run it on Debian for x86-64, from the repository's root:  python -m benchmarks.apple_isa

The figures are counts from Mesa's compiler, not speeds. Nothing runs on a GPU.
"""

import argparse
import json
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import gguf

from benchmarks import kernel_sources
from benchmarks.apple_isa import toolchain
from benchmarks.apple_isa.cost_model import LoopCost, loop_cost
from metal_decode.errors import CheckError, Error
from metal_decode.kernels.metal.launch import TYPES
from metal_decode.utils import machine


def _template_values(source: str) -> dict[str, str]:
    names = re.findall(r"template <(.*)>\n\[\[kernel\]\]", source)[0].split(", ")
    values = re.findall(r"<([^<]*)>;\n$", source)[0].split(", ")
    return {name.split()[1]: value for name, value in zip(names, values, strict=True)}


def _row(matvec: kernel_sources.Matvec, cost: LoopCost) -> dict[str, object]:
    values = _template_values(matvec.source)
    rows = int(values["ROWS"]) * (1 if matvec.kernel in ("project", "expert_sum") else 2)
    block_values = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[matvec.type]][0]
    weights = rows * (32 if block_values == 256 else 8 if matvec.type == "Q8_0" else 16)  # A lane's, in one trip.
    # A weight needs one fma for each token, and a few to dequantize it. Any other number means a wrong divisor.
    if not 1 <= cost.float_instructions / weights - int(values["TOKENS"]) < 8:
        raise CheckError(f"a trip of {matvec.kernel} on {matvec.type} is not {weights} weights; correct {__file__}")
    return {
        **{name: getattr(matvec, name) for name in ("kernel", "form", "type", "width")},
        "cycles_per_weight": round(cost.cycles * matvec.reads / weights, 2),
        "loads_per_weight": round(cost.loads * matvec.reads / weights, 2),
        "registers": cost.registers,
        "spills": cost.spills,
    }


def count(matvecs: list[kernel_sources.Matvec]) -> list[dict[str, object]]:
    root, sources = toolchain.set_up(), list(dict.fromkeys(matvec.source for matvec in matvecs))
    print(f"Compiling {len(sources)} kernels, which takes about two seconds of one core for each.", file=sys.stderr)
    with ThreadPoolExecutor(machine.cores()) as pool:
        results = pool.map(lambda source: loop_cost(toolchain.compile_kernel(root, source)), sources)
        costs = dict(zip(sources, results, strict=True))
    return [_row(matvec, costs[matvec.source]) for matvec in matvecs]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="Print a JSON list.")
    choices = {"kernel": kernel_sources.MATVEC_KERNELS, "type": TYPES, "width": kernel_sources.WIDTHS}
    for name, values in choices.items():
        how = {"nargs": "+", "type": type(values[0]), "choices": values, "default": values}
        parser.add_argument(f"--{name}", help=f"Count only these {name}s.", **how)
    options = parser.parse_args()
    try:
        rows = count(list(kernel_sources.matvecs(options.kernel, options.type, options.width)))
    except Error as error:
        sys.exit(f"error: {error}")
    line = "{kernel} {type}, {form} form, width {width}: {cycles_per_weight} lane-cycles and {loads_per_weight} loads"
    line += " for each weight, {registers} registers, {spills} spills"
    print(json.dumps(rows) if options.json else "\n".join(line.format(**row) for row in rows))


if __name__ == "__main__":
    main()
