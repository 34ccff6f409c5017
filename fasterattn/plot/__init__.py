"""Pictures of attention weights, positional encodings and benchmark results.

Each function returns a matplotlib Figure: call its `savefig`, or `pyplot.show()`.
"""

from fasterattn._core import extras

extras.require("matplotlib", "plot")

from fasterattn.plot._heat_maps import attention_map, positional_encoding  # noqa: E402
from fasterattn.plot._scaling import scaling  # noqa: E402

__all__ = ["attention_map", "positional_encoding", "scaling"]
