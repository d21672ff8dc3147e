"""Reads Mesa's listing of Apple M1 machine code, and counts the lane-cycles of arithmetic in its inner loop."""

import re
from dataclasses import dataclass

from metal_decode.errors import CheckError

_FLOAT = r"[fh](add|mul|fma)"
_QUARTER_RATE_FLOAT = r"[usf]\d*_to_[usf]\d*|rcp|s?rsqrt|exp2|log2|floor|ceil|trunc|rint"
_NO_RESULT = r"l?store|stack_store|if|else|while|break\w*|jmp\w*|pop_exec|wait|stop|barrier"
# Issue cycles for each lane, as measured on an M1 Max by philipturner/metal-benchmarks.
_CYCLES = {
    rf"{_FLOAT}|iadd|isub|n?and\w*|n?or\w*|xn?or|not|bitop|f?csel|[if]cmp|mov|ldimm": 1,
    rf"{_QUARTER_RATE_FLOAT}|shl|shr|asr|bfi|bfeil|extr|imul|imadd|imsub|popcount|popcnt|bitrev|ffs|intl": 4,
}
_CYCLES_OF_64_BIT_ADD = 4


@dataclass(frozen=True)
class Instruction:
    address: int
    name: str
    operands: list[str]

    @property
    def is_load(self) -> bool:
        return self.name in ("load", "lload", "stack_load")

    @property
    def cycles(self) -> int:
        if self.name in ("iadd", "isub") and "dr" in self.operands[0]:
            return _CYCLES_OF_64_BIT_ADD
        for names, cycles in _CYCLES.items():
            if re.fullmatch(names, self.name):
                return cycles
        raise CheckError(f"the cost of the instruction {self.name} is unknown; add it to {__name__}")


@dataclass(frozen=True)
class LoopCost:
    cycles: int  # For one lane, in one trip of the loop.
    float_instructions: int
    loads: int
    registers: int  # Of 32 bits, in the whole kernel.
    spills: int


def _registers(operands: str) -> set[int]:
    """The 16-bit registers that the operands name. r1 is two of them, r1l and r1h, and dr1 is r1 and r2."""
    found: set[int] = set()
    for double, number, half in re.findall(r"(?<![a-z])(d?)r(\d+)([lh]?)", operands):
        first = 2 * int(number) + (1 if half == "h" else 0)
        found.update(range(first, first + (4 if double else 1 if half else 2)))
    return found


def _inner_loop(code: list[Instruction]) -> list[Instruction]:
    """Return the longest loop that holds no other."""
    jumps = [(i.address + int(i.operands[0]), i.address) for i in code if i.name == "jmp_any"]
    loops = [(first, last) for first, last in jumps if first < last]
    inner = [a for a in loops if not any(b != a and a[0] <= b[0] and b[1] <= a[1] for b in loops)]
    if not inner:
        raise CheckError("the kernel has no loop; make its rows longer, so that the compiler does not unroll it")
    first, last = max(inner, key=lambda loop: loop[1] - loop[0])
    return [instruction for instruction in code if first <= instruction.address <= last]


def _arithmetic(loop: list[Instruction]) -> list[Instruction]:
    """Return the float instructions and all that feeds them, back to the loads. The rest is addressing and control."""
    needed: set[int] = set()
    kept = []
    for instruction in reversed(loop):
        if re.fullmatch(_NO_RESULT, instruction.name):
            continue
        written = _registers(instruction.operands[0])
        if written & needed or re.fullmatch(f"{_FLOAT}|{_QUARTER_RATE_FLOAT}", instruction.name):
            needed -= written
            if not instruction.is_load:
                needed |= _registers(" ".join(instruction.operands[1:]))
                kept.append(instruction)
    return kept


def _on_loaded_data(loop: list[Instruction]) -> list[Instruction]:
    """Return the instructions that work on the results of loads. They include the arithmetic of a codebook's index."""
    loaded: set[int] = set()
    kept = []
    for instruction in loop:
        if re.fullmatch(_NO_RESULT, instruction.name):
            continue
        reads_loaded = bool(_registers(" ".join(instruction.operands[1:])) & loaded)
        written = _registers(instruction.operands[0])
        loaded = loaded | written if reads_loaded or instruction.is_load else loaded - written
        if reads_loaded and not instruction.is_load:
            kept.append(instruction)
    return kept


def loop_cost(log: str) -> LoopCost:
    """The log's first listing is the kernel. A second one is its preamble, which runs once for each dispatch."""
    listing = re.search(r"(^ *[0-9a-f]+: [0-9a-f]+ +\S.*\n)+", log, re.MULTILINE)
    statistics = re.search(r"^CS shader: (\d+) instrs.* (\d+) gprs.* (\d+):\d+ spills:fills", log, re.MULTILINE)
    lines = re.findall(r"^ *(\w+): \w+ +(\S+)(.*)", listing[0], re.MULTILINE) if listing else []
    if not statistics or len(lines) != int(statistics[1]):
        raise CheckError(f"Mesa's listing has an unknown format; adapt {__name__} to it:\n{log[-2000:]}")
    loop = _inner_loop([Instruction(int(at, 16), name, rest.strip().split(", ")) for at, name, rest in lines])
    counted = {instruction.address: instruction for instruction in _arithmetic(loop) + _on_loaded_data(loop)}
    return LoopCost(
        cycles=sum(instruction.cycles for instruction in counted.values()),
        float_instructions=sum(1 for instruction in loop if re.fullmatch(_FLOAT, instruction.name)),
        loads=sum(1 for instruction in loop if instruction.is_load),
        registers=-(-int(statistics[2]) // 2),
        spills=int(statistics[3]),
    )
