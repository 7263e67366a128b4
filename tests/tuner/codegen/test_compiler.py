import subprocess
import sys

SIGNALLED_WHILE_COMPILING = """
import os, signal, threading, time
from gemmsmith.intrins.arch import ARCHS
from gemmsmith.tuner.codegen import compiler

compiler.warm_up()
signal.signal(signal.SIGTERM, lambda *_: None)
source = 'extern "C" __global__ void gemm(float *d) { *d *= 2; }'
thread = threading.Thread(target=compiler.compile_afresh, args=(source, ARCHS["sm_90"]))
thread.start()
while thread.is_alive():
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(0.001)
"""


def test_once_warmed_up_the_compiler_leaves_signals_to_their_handlers():
    assert subprocess.run([sys.executable, "-c", SIGNALLED_WHILE_COMPILING], timeout=60).returncode == 0
