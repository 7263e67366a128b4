from releases import SECOND

from gemmsmith.intrins.arch import ARCHS
from gemmsmith.tuner.bundle.verify import kernels_in, read_bundle
from gemmsmith.tuner.codegen.compiler import compile_source
from gemmsmith.tuner.measure.sources import second_pass_source
from gemmsmith.tuner.measure.unfused import has_epilogue, with_current_source


def test_a_kernel_of_an_earlier_release_can_race_a_baseline_that_has_a_second_pass():
    kernels = kernels_in("release", read_bundle(SECOND.bundle)).values()
    stored = next(kernel for kernel in kernels if has_epilogue(w := kernel.manifest.workload) and w.groups == 1)
    current = with_current_source(stored)
    assert current.manifest.workload == stored.manifest.workload
    assert with_current_source(current) is current
    assert (
        "'second_pass'"
        in compile_source(
            current.source + second_pass_source(current.manifest.workload.epilogue_graph), ARCHS[stored.manifest.arch]
        ).log
    )
