"""From a `score_mod` or a `mask_mod` in Python to the text that `crates/python/src/program.rs` reads.

The function is called once with `proxies`. Those hand its `operands` to `operations`, which compute with `values`,
which append steps to a `program`. `memory` says when that need not be done again.
"""

from heedful._tracing.program import Program, Role
from heedful._tracing.ranges import widest_loads
from heedful._tracing.tracer import begin, finish, trace

__all__ = ["Program", "Role", "begin", "finish", "trace", "widest_loads"]
