"""Whatever a project's headers look like and however they change, a cached compile equals one with `no_cache=True`.

CUDA_CORE_TEST_TREES sets the number of trees.
"""

import collections
import io
import os
import random
from pathlib import Path

import pytest

from compiler.samples import program
from cuda.core import NVRTCError
from support import nvrtc_version

pytestmark = pytest.mark.extension

TREES = int(os.environ.get("CUDA_CORE_TEST_TREES", "4"))
STEPS = 40
ENCODINGS = ["utf-8"] * 5 + ["utf-8-sig", "utf-8-sig", "utf-16", "latin-1"]
TOOLKIT = ["#include <cuComplex.h>", "#include <cstdint>", "#include <cmath>", "#include <vector_types.h>"]
OWN = [
    '#include "../common/lib.h"',
    '#include "linked/lib.h"',
    '#include "linked/../common/lib.h"',
    '#include "twin.h"',
    '#include "config.h"',
    "#include <config.h>",
    '#include "../common/math.h"',
]
DIRECTIVES = [
    "#define TWICE 1",
    "#pragma pack(push, 1)",
    "#pragma nv_diag_suppress 177",
    "#warning from the top",
    "// A comment.",
    "#if __LINE__ > 2\n#define LOW\n#endif",
]
ENDINGS = [
    "",
    "",
    "#pragma pack(push, 1)\nstruct NAME { char a; int b; };\n#pragma pack(pop)",
    "#pragma pack(2)",
    "#pragma nv_diag_suppress 177",
    "#warning from a header",
    "__device__ inline void NAME() { int idle_in_header; }",
    "__device__ const char NAME[] = __FILE__;",
]
BODY = """
#define TWICE 2
#ifndef CONFIG
#define CONFIG 0
#endif
struct Later {{ char a; int b; }};
extern "C" __global__ void k(int* out) {{
    {extra}
    out[0] = {edit}, out[1] = CONFIG, out[2] = sizeof(Later), out[3] = __LINE__;
#ifdef SEEN_AGAIN
    out[4] = 1;
#endif
#ifdef LOW
    out[5] = 1;
#endif
}}
"""
EXTRAS = ["", "", "int idle;", "out[6] = uint(INT_MAX);", "absent;"]


class Project:
    """Two checkouts of one project, each compiled from its folder `app`."""

    def __init__(self, root, rng):
        self.root, self.rng, self.edit, self.extra = root, rng, 0, ""
        self.checkouts = [root / "one", root / "two"]
        library = self.library_text()
        for checkout in self.checkouts:
            for folder in ("app", "common", "first", "second"):
                (checkout / folder).mkdir(parents=True)
            self.write(checkout / "common/lib.h", library)
            self.write(checkout / "common/math.h", '#pragma once\n#include "lib.h"')
            for folder in ("common", "second"):
                self.write(checkout / folder / "config.h", self.config_text())
            (checkout / "app/linked").symlink_to("../common")
            (checkout / "app/twin.h").symlink_to("../common/lib.h")
        self.options = {"include_path": ["../first", "../second"]}
        self.options |= rng.choice([{}, {}, {}, {"lineinfo": True}, {"pre_include": "config.h"}, {"name": "./k.cu"}])
        self.target = rng.choice(["ptx", "cubin"])
        self.choose_includes()
        self.change_folder()

    def write(self, path, text):
        path.write_text(f"// é\n{text}\n", self.rng.choice(ENCODINGS))

    def ending(self):
        return self.rng.choice(ENDINGS).replace("NAME", f"name{self.rng.randrange(10**6)}")

    def config_text(self):
        return f"#pragma once\n#undef CONFIG\n#define CONFIG {self.rng.randrange(10, 99)}\n{self.ending()}"

    def library_text(self):
        again = "#ifdef SEEN\n#define SEEN_AGAIN\n#endif\n#define SEEN"
        return f'#pragma once\n#include "config.h"\n#include "../common/math.h"\n{again}\n{self.ending()}'

    def choose_includes(self):
        rest = self.rng.sample(OWN, self.rng.randint(1, 3)) + self.rng.sample(DIRECTIVES, self.rng.randint(0, 2))
        self.top = self.rng.sample(TOOLKIT, 2) + self.rng.sample(rest, len(rest))
        if self.rng.random() < 0.4:
            self.rng.shuffle(self.top)

    def change_folder(self):
        os.chdir(self.rng.choice(self.checkouts) / "app")

    def edit_body(self):
        self.edit, self.extra = self.edit + 1, self.rng.choice(EXTRAS)

    def move_lines(self):
        self.top.insert(self.rng.randrange(len(self.top)), "")

    def edit_config(self):
        self.write(Path("..", self.rng.choice(["common", "second"]), "config.h"), self.config_text())

    def edit_library(self):
        self.write(Path("../common/lib.h"), self.library_text())

    def toggle_shadow(self):
        path = Path(self.rng.choice(["config.h", "../first/config.h", "../first/cstdint", "../first/cuComplex.h"]))
        if path.exists():
            path.unlink()
        else:
            self.write(path, self.config_text())

    def move_link(self):
        Path("linked").unlink()
        Path("linked").symlink_to(self.rng.choice(["../common", *(each / "common" for each in self.checkouts)]))

    def swap_link_and_copy(self):
        twin = Path("twin.h")
        was_link = twin.is_symlink()
        twin.unlink()
        if was_link:
            twin.write_bytes(Path("../common/lib.h").read_bytes())
        else:
            twin.symlink_to("../common/lib.h")

    def forget_memory(self):
        from cuda.core._cache import default_cache

        default_cache._open_levels.cache_clear()

    def change(self):
        changes = [self.edit_config, self.edit_library, self.toggle_shadow, self.move_link, self.swap_link_and_copy]
        changes += [self.choose_includes, self.move_lines, lambda: None]
        self.rng.choice(changes + [self.change_folder, self.forget_memory] * 2 + [self.edit_body] * 5)()

    def compile(self, **options):
        source, logs = "\n".join(self.top) + BODY.format(edit=self.edit, extra=self.extra), io.StringIO()
        try:
            return program(source, **self.options, **options).compile(self.target, logs=logs).code, logs.getvalue()
        except NVRTCError as error:
            return None, str(error)


@pytest.mark.timeout(60 * TREES)
def test_the_caches_and_precompiled_headers_never_change_a_result(pch, compiles, lookups, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    served = collections.Counter()
    for seed in range(TREES):
        project = Project(tmp_path / str(seed), random.Random(seed))
        for step in range(STEPS):
            project.change()
            compiles.clear(), lookups.clear()
            code, log = project.compile()
            way = "plain" if compiles else "disk" if lookups else "memory"
            served["precompiled" if compiles and "--use-pch" in " ".join(compiles[-1]) else way] += code is not None
            fresh_code, fresh_log = project.compile(no_cache=True)
            assert log == fresh_log, f"seed {seed}, step {step}"
            assert code == fresh_code, f"seed {seed}, step {step}"
    print(served)
    ways = ["memory", "disk", "plain", *["precompiled"] * (nvrtc_version() >= (12, 8))]
    assert all(served[way] >= TREES for way in ways), served
