"""Prints a linker script that puts groups of functions side by side.

Its arguments are a binary with symbols, and a file of JSON with a title and the symbols that ran for each group.
The patterns leave out all that changes with the compiler, the processor or a dependency's version.
"""

import json
import re
import subprocess
import sys
from collections import defaultdict
from dataclasses import dataclass
from functools import cache
from pathlib import Path

# One recording cannot show these: assembly, what chooses its code by the processor, and sled's occasional upkeep.
ALWAYS = ".text .text.*9crc32fast* .text.*6memchr4arch* .text.*ring_core_* .text.*4sled*"
# The hash of a crate, a reference to an earlier place in the symbol, and what LLVM has appended.
VARYING = re.compile(r"Cs[0-9A-Za-z]{8,11}_|B[0-9A-Za-z]{1,2}_|\..*")
# A pattern is good enough once it brings no more than this share of other functions with it.
SLACK = 0.03


@dataclass(eq=False)
class Function:
    symbol: str
    size: int
    # The first in which it ran, or the number of groups.
    group: int
    is_placed: bool = False


def read_functions(binary: str, groups: list[set[str]]) -> list[Function]:
    table = subprocess.check_output(["nm", "--defined-only", "--print-size", binary], text=True)
    # Functions with the same code are one, under all of their names.
    names: dict[tuple[str, int], list[str]] = defaultdict(list)
    for address, size, symbol in re.findall(r"^(\w+) (\w+) [tT] (\S+)$", table, re.MULTILINE):
        names[address, int(size, 16)].append(symbol)
    if not names:
        sys.exit(f"{binary} has no symbols")
    functions = []
    for (_, size), symbols in names.items():
        group = next((index for index, ran in enumerate(groups) if ran.intersection(symbols)), len(groups))
        functions += [Function(symbol, size // len(symbols), group) for symbol in symbols]
    return functions


def matches(pieces: list[str], symbol: str) -> bool:
    end = 0
    for piece in pieces:
        start = symbol.find(piece, end)
        if start < 0:
            return False
        end = start + len(piece)
    return symbol.startswith(pieces[0])


class Placer:
    def __init__(self, functions: list[Function]) -> None:
        self.functions = functions
        self.containing = cache(lambda piece: [function for function in functions if piece in function.symbol])

    def place(self, function: Function) -> str:
        """A short pattern that matches the function, and little of a later group. What it matches is placed."""
        pieces = [piece for piece in VARYING.split(function.symbol) if piece]
        rarest = min(range(len(pieces)), key=lambda index: len(self.containing(pieces[index])))

        def narrow(indexes: set[int], others: list[Function]) -> list[Function]:
            pattern = [pieces[index] for index in sorted(indexes)]
            return [other for other in others if not other.is_placed and matches(pattern, other.symbol)]

        def waste(others: list[Function]) -> int:
            return sum(other.size for other in others if other.group > function.group)

        chosen = {0, rarest}
        matched = narrow(chosen, self.containing(pieces[rarest]))
        while len(chosen) < len(pieces) and waste(matched) > SLACK * sum(other.size for other in matched):
            left = [index for index in range(len(pieces)) if index not in chosen]
            chosen.add(min(left, key=lambda index: waste(narrow(chosen | {index}, matched))))
            matched = narrow(chosen, matched)
        for other in matched:
            other.is_placed = True
        return ".text*." + "*".join(pieces[index] for index in sorted(chosen)) + "*"

    def place_group(self, group: int) -> list[str]:
        own = sorted((function for function in self.functions if function.group == group), key=lambda own: own.symbol)
        return sorted(self.place(function) for function in own if not function.is_placed)


def main() -> None:
    groups: list[tuple[str, list[str]]] = json.loads(Path(sys.argv[2]).read_text())
    placer = Placer(read_functions(sys.argv[1], [set(ran) for _, ran in groups]))
    print("/* Written by `scripts/bench order`. docs/performance.md says what it is for. */")
    print(f"SECTIONS {{ .text.used : {{\n*({ALWAYS})")
    for group, (title, _) in enumerate(groups):
        patterns = placer.place_group(group)
        size = sum(function.size for function in placer.functions if function.is_placed)
        print(f"/* {title}: up to {size >> 10} KiB */\n*(", *patterns, ")", sep="\n")
    print("} } INSERT BEFORE .text;")


main()
