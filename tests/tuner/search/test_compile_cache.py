import multiprocessing
from contextlib import closing

from cases import parse

from gemmsmith.intrins.arch import ARCHS
from gemmsmith.tuner.codegen.build import build
from gemmsmith.tuner.codegen.target import Target
from gemmsmith.tuner.search import compile_cache
from gemmsmith.tuner.space.legal import build_space

TARGET, PINS = Target.typical(ARCHS["sm_90"]), ["*dp4a*"]


def test_work_is_done_ahead_in_another_process_whose_death_loses_nothing(monkeypatch):
    monkeypatch.setattr(compile_cache.os, "sched_getaffinity", lambda _: range(compile_cache.FEWEST_PROCESSES))
    before = set(multiprocessing.active_children())
    with closing(compile_cache.CompileCache(TARGET)) as cache:
        for m in (8, 16):
            workload = parse(f"{m}x32x{m * 8} dtype=s8")[0]
            space = build_space(workload, TARGET, PINS)
            schedule = next(iter(space))
            cache.anticipate([workload], PINS, compiling=False)
            assert list(cache.space(workload, PINS).items()) == list(space.items())
            assert cache.compile(workload, schedule).result().cubin == build(workload, TARGET.arch, schedule).cubin
            (subprocess,) = set(multiprocessing.active_children()) - before
            subprocess.kill()


def test_a_schedule_is_compiled_once_for_every_m():
    low, high = (parse(f"{m}x32x64 dtype=s8")[0] for m in (8, 16))
    schedule = next(iter(build_space(low, TARGET, PINS)))
    with closing(compile_cache.CompileCache(TARGET)) as cache:
        cache.compile(low, schedule).result()
        assert cache.compile(high, schedule).done()
        assert cache.kernel(high, schedule).cubin is cache.kernel(low, schedule).cubin
