"""Reads a kernel's machine code, for faults that no run on a CPU can show."""

import re


def parse(sass):
    """Each instruction, by its address."""
    return {int(at, 16): x.strip() for at, x in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", sass)}


def _branch_target(instruction):
    found = re.search(r"\bBRA\b.*(0x[0-9a-f]+)", instruction)
    return found and int(found[1], 16)


def spills_in_loops(code):
    """Accesses to local memory between a backward branch and its target."""
    loops = [(to, at) for at, text in code.items() if (to := _branch_target(text)) is not None]
    spills = [at for at, text in code.items() if re.search(r"\b(LDL|STL)\b", text)]
    return sum(any(start <= at <= end for start, end in loops) for at in spills)


def _registers(first, count):
    return frozenset(range(int(first), int(first) + count) if first else ())


def _written(opcode, operands):
    """A result is the first operand that is no predicate, and may fill two or four registers."""
    found = re.match(r"(?:U?P\w, )?R(\d+)\b", operands)
    if not found or re.match(r"ST|RED|BAR|WARP|R2UR|\w+SETP", opcode):
        return frozenset()
    if re.search(r"\.128|^LDSM.*\.4", opcode):
        return _registers(found[1], 4)
    return _registers(found[1], 2 if re.search(r"\.64|\.WIDE|^LDSM.*\.2|^CS2R$", opcode) else 1)


def product_races(code):
    """Instructions that write a running product's operand, or touch its sums.

    Hopper's products (HGMMA) run in the background. One marked `gsb0` closes a group, and a DEPBAR
    waits until only its number of groups are left. This follows every path through the code.
    """
    nothing = frozenset(), frozenset()
    races, seen, paths = set(), set(), [(0, (nothing,))]
    while paths:
        at, groups = state = paths.pop()  # the operands and sums of each; the last is still open
        if state in seen or at not in code:
            continue
        seen.add(state)
        guard, opcode, operands = re.match(r"(@\S+ )?(\S+) ?(.*)", code[at]).groups()
        if opcode.startswith("HGMMA"):
            sums, left = re.match(r"R(?:Z|(\d+)), (?:R(\d+))?", operands).groups()
            count = int(re.search(r"64x(\d+)x", opcode)[1]) // 2
            group = groups[-1][0] | _registers(left, 4), groups[-1][1] | _registers(sums, count)
            groups = (*groups[:-1], group, *[nothing] * ("gsb0" in operands))[-32:]
        elif opcode.startswith("WARPGROUP.DEPBAR"):
            groups = groups[-1 - int(operands.split(",")[1], 16) :]
        else:
            written = _written(opcode, operands)
            touched = written | {int(x) for x in re.findall(r"\bR(\d+)", operands)}
            if any(written & left or touched & sums for left, sums in groups):
                races.add(at)
        if (target := _branch_target(code[at])) is not None:
            paths.append((target, groups))
        if guard or not re.fullmatch(r"EXIT|BRA 0x\w+", code[at]):
            paths.append((at + 16, groups))
    return [f"{at:#06x}: {code[at]}" for at in sorted(races)]
