"""Prints expressions as shader code, for those who write kernel sets. Its submodules are private."""

from glinfer.codegen.printer import Printer, comment_text, loop_iterations

__all__ = ["Printer", "comment_text", "loop_iterations"]
