"""A compiled model as plain data, for those who write kernel sets and runtimes. Its submodules are private."""

from glinfer.program.encoding import Blob, from_json, packed_fields, plain_data, to_json
from glinfer.program.formulas import Formula, evaluator
from glinfer.program.models import Block, Branch, Call, CompiledModel, Draw, Instruction, Loop, TensorType
from glinfer.program.plans import Argument, Computed, FromSizes, Pattern, Plan, Prefix, RangeCheck, Source

__all__ = [
    "Argument", "Blob", "Block", "Branch", "Call", "CompiledModel", "Computed", "Draw", "Formula", "FromSizes",
    "Instruction", "Loop", "Pattern", "Plan", "Prefix", "RangeCheck", "Source", "TensorType", "evaluator", "from_json",
    "packed_fields", "plain_data", "to_json",
]  # fmt: skip
