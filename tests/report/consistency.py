"""What holds of every report."""

import numpy as np
import pytest


def assert_consistent(report):
    graph = {node["name"]: node for node in report["graph"]["nodes"]}
    original = {node["name"]: node for node in report["original"]}
    assert len(graph) == len(report["graph"]["nodes"]) and len(original) == len(report["original"])
    for name, node in original.items():
        assert graph.keys() >= set(node["into"]), node
        assert (node["fate"] == "kept") == (name in graph) == (not node["reason"]), node
        assert node["into"][:1] == [name] or node["fate"] != "kept", node
        assert node["into"] or node["fate"] == "removed", node
    groups = {group["name"]: group for group in report["groups"]}
    for timeline, case in zip(report["timelines"], report["latency"]["cases"], strict=True):
        assert timeline["shapes"] == case["shapes"]
        for side, known in (("before", original), ("after", graph)):
            total = sum(launch["microseconds"] for launch in timeline[side])
            if case["basis"] == "estimated":
                assert total == pytest.approx(case[f"{side}_us"], abs=2e-3)
            for launch in timeline[side]:
                assert launch["nodes"] and known.keys() >= set(launch["nodes"]), launch
                assert {known[name].get("group") for name in launch["nodes"]} == {launch["group"]}
                assert launch["group"] is None or launch["group"] in groups
    for side in ("before", "after"):
        launches = report["timelines"][0][side]
        assert sum(not launch["on_cpu"] for launch in launches) == report["launches"][side]


def example_feeds(report):
    scope = {"np": np, "rng": np.random.default_rng(0)}
    return {item["name"]: eval(item["example"], scope) for item in report["inputs"]}
