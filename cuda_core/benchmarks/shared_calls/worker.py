"""One package's process: `worker.py ours|nvidia` reads `[row, count]` lines, and answers each with a time per call."""

import gc
import json
import os
import sys
import threading
import timeit
import warnings
from typing import Any

from calls import Call, all_calls
from samples import FRESH, IMPORTS, KEPT


class World(dict[str, Any]):
    """Makes each sample when it is first named. The fresh ones last only as long as this world."""

    def __init__(self, kept: dict[str, Any]) -> None:
        self.kept = kept

    def __missing__(self, name: str) -> Any:
        if name in FRESH:
            self[name] = eval(FRESH[name], self.kept, self)
            return self[name]
        if name in KEPT and (name not in self.kept or isinstance(self.kept[name], type(os))):
            self.kept[name] = eval(KEPT[name], self.kept, self)
        return self.kept[name]


def nanoseconds(call: Call, count: int, kept: dict[str, Any]) -> float:
    """Time `count` calls in a loop whose names are all local, with the garbage collector on."""
    world = World(kept)
    try:
        names = compile(call.statement, "", "exec").co_names
        world["it"] = eval(call.receiver, kept, world)
        used = {name: world[name] for name in names if name == "it" or name in FRESH or name in KEPT or name in kept}
        set_up = "".join(f"{name} = used[{name!r}]\n" for name in used) + "gc.enable()"
        timer = timeit.Timer(call.statement, set_up, globals={"used": used, "gc": gc})
        if count > 1:  # The processor's caches, and the GPU, have just been the other process's.
            timer.timeit(min(count, 20))
        return timer.timeit(count) / count * 1e9
    finally:
        if "building" in world:
            world["building"].end_building()
        world["device"].sync()
        world.clear()
        used = {}


def main() -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Whatever a library prints must not be taken for an answer.
    kept: dict[str, Any] = {}
    exec(IMPORTS, kept)
    warnings.simplefilter("ignore")
    if hasattr(kept["core"], "implementation") != (sys.argv[1] == "ours"):
        sys.exit(f"The wrong cuda.core was imported, from {list(kept['core'].__path__)}")
    World(kept)["device"].set_current()
    threading.Thread(target=threading.Event().wait, daemon=True).start()  # As in any notebook or server.
    calls = all_calls()
    for line in sys.stdin:
        name, count = json.loads(line)
        try:
            answer: float | str = nanoseconds(calls[name], count, kept)
        except Exception as error:
            answer = f"{type(error).__name__}: {error}"
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    main()
