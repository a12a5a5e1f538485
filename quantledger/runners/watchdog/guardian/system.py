"""This platform's probes. Both sets have the same methods."""

import sys

if sys.platform == "darwin":
    from .macos import Host, Tree
else:
    from .linux_host import Host
    from .linux_tree import Tree

__all__ = ["Host", "Tree"]
