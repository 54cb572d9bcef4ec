"""Run on the launch counter's stand-ins: what genai captures for a token, and what it replays."""

import json
import sys
from collections import Counter

import numpy as np
import onnxruntime_genai as genai

from benchmarks.launch_count.calls import check, take_calls

config = genai.Config(sys.argv[1])
config.set_provider_option("cuda", "enable_cuda_graph", "1")
model = genai.Model(config)
generator = genai.Generator(model, genai.GeneratorParams(model))
generator.append_tokens(np.arange(3, 19))
for _ in range(4):
    generator.append_tokens(np.array([5]))
check(calls := take_calls())
captured = Counter(call.kind for call in calls if call.kind and call.during_capture)
print(json.dumps([captured, sum(call.kind == "graph_launches" for call in calls)]))
