"""Makes one PTX kernel of several independent ones. See docs/concepts/weaving.md."""

from onnxweave.weaver.fusion import STRATEGIES, combine, fuse, weave
from onnxweave.weaver.members import Fused, Member
from onnxweave.weaver.persistent import preemptible

__all__ = ["STRATEGIES", "Fused", "Member", "combine", "fuse", "preemptible", "weave"]
