"""Runs many command lines in one group of ranks, since starting them takes longer than a tiny run."""

import contextlib
import json
import os
import sys
from pathlib import Path

import torch.distributed

from tencentpretrain.objectives import str2objective
from tencentpretrain.runtime import group
from tests.rank_objectives import OBJECTIVES
from tests.support import Workspace

if __name__ == "__main__":
    str2objective.update(OBJECTIVES)
    torch.distributed.init_process_group("gloo")
    results = {}
    for name, line in json.loads(Path(sys.argv[1]).read_text()).items():
        print(name, flush=True)
        with contextlib.chdir(Path(name).parent):
            results[name] = vars(Workspace(Path()).attempt(line))
    Path(f"results{os.environ['RANK']}.json").write_text(json.dumps(results))
    group.leave()
