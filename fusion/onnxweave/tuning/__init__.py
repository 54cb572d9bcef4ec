"""Finds a fast configuration in few measurements, and keeps it. See docs/reference/search.md."""

from onnxweave.tuning.database import Database
from onnxweave.tuning.descent import search

__all__ = ["Database", "search"]
