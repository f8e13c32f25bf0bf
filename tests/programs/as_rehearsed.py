"""Records what `other_jits bake` built as if SGLang had asked for it. Usage: as_rehearsed MODEL FLAGS OUTCOMES

A rehearsal of its own would build real FlashInfer modules, which take minutes each.
"""

import json
import sys

from dgprecompile.cache.inventories import INVENTORIES, Inventory, Listing
from dgprecompile.cache.rehearsals import REHEARSALS
from dgprecompile.cache.writer import Writer
from dgprecompile.core.rehearsal import Rehearsal
from dgprecompile.pipeline.folders import cache_for
from dgprecompile.pipeline.rehearsing import request_for
from dgprecompile.pipeline.survey import roots_of
from dgprecompile.planning.planner import plan
from dgprecompile.rehearsal.request import installed

model, flags, outcomes = sys.argv[1:]
made = plan(model, flags, engine="sglang", gpu="h200", from_engine=True, all_jits=True)
request = request_for(made)
jits = {jit: Listing(None, own["keys"], own["not_covered"]) for jit, own in json.loads(outcomes).items()}
inventory = Inventory(request.key_for_other_jits, "sglang", made.title, jits, installed())
with Writer(cache_for([made], None)) as writer:
    writer.save(REHEARSALS, Rehearsal(request.key, "0" * 16, (), ()))
    writer.save(INVENTORIES, inventory.moved_to(roots_of(made)))
print("null")
