"""Scan a pickle's opcodes before loading it, to bound its memory use and nesting depth.

Python's unpickler allocates whatever a length or a memo index requests, and hashes nested tuples by
recursion in C. The scan simulates its stack, with only a depth and a size for each value.
"""

import pickletools

import numpy as np
from numpy.typing import NDArray

from occ4d.fileio.files import MAX_NESTING
from occ4d.ops.cpu import helper

# With every reference to a shared value expanded, a pickle may grow by this factor and tolerance.
MAX_GROWTH, TOLERANCE_BYTES = 64, 2**22

_VALID, _DAMAGED, _UNSUPPORTED, _DEEP, _CYCLIC, _INFLATED = range(6)
_VIOLATIONS = {
    _UNSUPPORTED: "opcodes that plain data in protocols 2 to 5 does not need",
    _DEEP: f"values nested more than {MAX_NESTING} deep",
    _CYCLIC: "a container that contains itself",
    _INFLATED: f"shared values that expand to more than {MAX_GROWTH} times its size",
}
_REJECTED, _IGNORED, _MAKE, _CALL, _FILL, _MARK, _PUT, _GET, _FRAME, _STOP = range(10)
_ACTIONS = {
    _REJECTED: "POP POP_MARK DUP GET PUT INST OBJ PERSID BINPERSID EXT1 EXT2 EXT4",
    _IGNORED: "PROTO",
    _CALL: "REDUCE BUILD",
    _FILL: "APPEND APPENDS SETITEM SETITEMS ADDITEMS",
    _MARK: "MARK",
    _PUT: "BINPUT LONG_BINPUT MEMOIZE",
    _GET: "BINGET LONG_BINGET",
    _FRAME: "FRAME",
    _STOP: "STOP",
}
_PREFIXES = {
    pickletools.TAKEN_FROM_ARGUMENT1: 1,
    pickletools.TAKEN_FROM_ARGUMENT4: 4,
    pickletools.TAKEN_FROM_ARGUMENT4U: 4,
    pickletools.TAKEN_FROM_ARGUMENT8U: 8,
}


def find_limit_violation(content: NDArray[np.uint8]) -> str | None:
    """Describe the limit that the pickle exceeds, if any. Raise ValueError if it is corrupt."""
    status = _scan_opcodes(
        content, _build_opcode_table(), MAX_NESTING, MAX_GROWTH * len(content) + TOLERANCE_BYTES
    )
    if status == _DAMAGED:
        raise ValueError("its opcodes are out of order or run past its end")
    return _VIOLATIONS.get(status)


def _build_opcode_table() -> NDArray[np.int64]:
    """Return (256, 7) rows that `_scan_opcodes` unpacks. An unknown opcode has action -1."""
    actions = {name: action for action, names in _ACTIONS.items() for name in names.split()}
    opcode_table = np.full((256, 7), -1, np.int64)
    for code in pickletools.opcodes:
        length, action = code.arg.n if code.arg else 0, actions.get(code.name, _MAKE)
        lines = (length == pickletools.UP_TO_NEWLINE) + (code.name == "GLOBAL")
        marked = pickletools.markobject in code.stack_before
        width, in_place = _PREFIXES.get(length, max(length, 0)), action == _FILL
        in_place |= code.name == "BUILD"
        pop_count = len(code.stack_before) - in_place
        opcode_table[ord(code.code)] = (
            action,
            width,
            length in _PREFIXES,
            lines,
            marked,
            pop_count,
            in_place,
        )
    return opcode_table


@helper
def _scan_opcodes(content: NDArray, opcode_table: NDArray, max_depth: int, budget: int) -> int:
    end, offset, frame_end, expanded_size = len(content), 0, 0, 0
    stack = [(0, 0, -1)][:0]  # depth, expanded size and memo index
    memo, shared, marks = [(0, 0)][:0], [False][:0], [0][:0]
    while offset < end:
        action, width, prefixed, lines, marked, pop_count, in_place = opcode_table[content[offset]]
        start, offset, number = offset, offset + 1 + width, 0
        if action < 0 or offset > end:
            return _DAMAGED
        for byte_index in range(offset - 1, start, -1):
            number = min(number << 8 | content[byte_index], 1 << 48)
        offset += number * prefixed
        for _ in range(lines):
            while offset < end and content[offset] != ord("\n"):
                offset += 1
            offset += 1
        # The unpickler drops the rest of a frame that an opcode overruns, so it would continue from
        # a different offset than this scan.
        if offset > end or start < frame_end < offset:
            return _DAMAGED

        if action == _REJECTED:
            return _UNSUPPORTED
        elif action == _STOP:
            return _VALID
        elif action == _FRAME:
            if start < frame_end or offset + number > end:
                return _DAMAGED
            frame_end = offset + number
        elif action == _MARK:
            marks.append(len(stack))
        elif action == _PUT:
            if not stack or stack[-1][2] >= 0 or (width and number != len(memo)):
                return _DAMAGED
            depth, size, _ = stack.pop()
            stack.append((depth, size, len(memo)))
            memo.append((depth, size))
            shared.append(False)
        elif action == _GET:
            if number >= len(memo):
                return _DAMAGED
            depth, size = memo[number]
            stack.append((depth, size, number))
            shared[number] = True
            expanded_size += size
        elif action != _IGNORED:
            first = (marks.pop() if marks else -1) if marked else len(stack) - pop_count
            if first < in_place:
                return _DAMAGED
            depth, size, slot = 0, offset - start, -1
            while len(stack) > first:
                inner = stack.pop()
                depth, size = max(depth, inner[0] + 1), size + inner[1]
            expanded_size += size * (action == _CALL)  # it may copy its arguments
            if in_place:
                outer_depth, outer_size, slot = stack.pop()
                depth, size = max(depth, outer_depth), size + outer_size
            if slot >= 0:
                if shared[slot]:  # existing references to it would grow without being counted
                    return _CYCLIC
                memo[slot] = depth, size
            if depth > max_depth:
                return _DEEP
            stack.append((depth, size, slot))
        if expanded_size > budget:
            return _INFLATED
    return _DAMAGED
