"""Counts what one turn of a loop launches, from the text of a program that XLA has compiled."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

_COMPUTATION = re.compile(r"^(?:ENTRY )?%(\S+) .*\{\n((?: .*\n)*)\}", re.MULTILINE)
_INSTRUCTION = re.compile(r"%(\S+) = (\(.*?\)|\S+) ([\w-]+)\((.*?)\)(.*)")
_ARRAY = re.compile(r"\b(pred|[a-z]+\d+)\[([\d,]*)\]")
_CALLED = re.compile(r"(?:body|calls|to_apply|_computations?)=\{?((?:%[\w.-]+(?:, (?=%))?)+)")
_CONTRACTED = re.compile(r'lhs_contracting_dim(?:s=\{|ensions":\[)([\d,"]+)')
_TURNS = re.compile(r'"known_trip_count":\{"n":"(\d+)"')
_FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier"}
_NESTING = {"while", "conditional", "call"}
_PARTIAL_READS = {"slice", "dynamic-slice", "gather"}


class Instruction(NamedTuple):
    name: str
    shape: str
    operation: str
    operands: list[str]
    attributes: str


class Kernel(NamedTuple):
    """One launch. Its bytes are those that it reads and writes, as if the GPU had no cache."""

    instruction: Instruction
    products: int
    flops: int  # of those products
    bytes: int


class Hlo:
    """A compiled program's text, parsed."""

    def __init__(self, text: str) -> None:
        self._computations: dict[str, dict[str, Instruction]] = {}
        for computation, body in _COMPUTATION.findall(text):
            instructions = self._computations[computation] = {}
            for name, shape, operation, operands, attributes in _INSTRUCTION.findall(body):
                names = re.findall(r"%([\w.-]+)", operands)
                instructions[name] = Instruction(name, shape, operation, names, attributes)

    def loop_body(self, turns: int) -> str:
        """Returns the computation that the only loop of so many turns runs."""
        bodies = []
        for instructions in self._computations.values():
            for instruction in instructions.values():
                if instruction.operation == "while" and _turns(instruction) == turns:
                    bodies += _called(instruction)
        (body,) = bodies
        return body

    def kernels(self, computation: str) -> Iterator[Kernel]:
        """Yields each launch in one run of it. A loop of unknown length counts once."""
        scope = self._computations[computation]
        for instruction in scope.values():
            if instruction.operation in _NESTING:
                for called in _called(instruction) * (_turns(instruction) or 1):
                    yield from self.kernels(called)
            elif instruction.operation not in _FREE:
                flops = list(self._flops(instruction, scope))
                moved = self._bytes_read(instruction, scope) + _bytes(instruction.shape)
                yield Kernel(instruction, len(flops), sum(flops), moved)

    def waits(self, computation: str) -> int:
        """Counts the loops and jumps whose condition the host must read from the device."""
        count = 0
        for instruction in self._computations[computation].values():
            if instruction.operation in _NESTING:
                count += instruction.operation != "call" and _turns(instruction) is None
                count += sum(map(self.waits, _called(instruction)))
        return count

    def _flops(self, instruction: Instruction, scope: dict[str, Instruction]) -> Iterator[int]:
        contracted = _CONTRACTED.search(instruction.attributes)
        if instruction.operation == "fusion":
            inner = self._computations[_called(instruction)[0]]
            for each in inner.values():
                yield from self._flops(each, inner)
        elif contracted:  # a dot, or cuBLAS's
            left = _sizes(scope[instruction.operands[0]].shape)
            depth = math.prod(left[int(axis)] for axis in re.findall(r"\d+", contracted[1]))
            yield 2 * depth * math.prod(_sizes(instruction.shape))

    def _bytes_read(self, instruction: Instruction, scope: dict[str, Instruction]) -> int:
        if instruction.operation in _PARTIAL_READS:
            return _bytes(instruction.shape)
        if instruction.operation != "fusion":
            return sum(_bytes(scope[name].shape) for name in instruction.operands)
        inner = self._computations[_called(instruction)[0]].values()
        total = 0
        for parameter in inner:
            if parameter.operation == "parameter":
                readers = [each for each in inner if parameter.name in each.operands]
                size = _bytes(parameter.shape)
                if all(reader.operation in _PARTIAL_READS for reader in readers):
                    size = min(size, sum(_bytes(reader.shape) for reader in readers))
                total += size
        return total


def _called(instruction: Instruction) -> list[str]:
    return re.findall(r"%([\w.-]+)", " ".join(_CALLED.findall(instruction.attributes)))


def _turns(instruction: Instruction) -> int | None:
    found = _TURNS.search(instruction.attributes)
    return int(found[1]) if found else None


def _sizes(shape: str) -> list[int]:
    """Returns the dimensions of the first array in the shape."""
    return [int(size) for size in _ARRAY.findall(shape)[0][1].split(",") if size]


def _bytes(shape: str) -> int:
    total = 0
    for kind, sizes in _ARRAY.findall(shape):
        width = 1 if kind == "pred" else int(re.sub(r"\D", "", kind)) // 8
        total += width * math.prod(int(size) for size in sizes.split(",") if size)
    return total
