"""An H100's rates, as the cost model knows them. Other cards scale roughly alike, and only the order matters.

Each is from NVIDIA's data sheet or programming guide (sheet), from a microbenchmark (measured), or was set so that the
model's order follows that of timed schedules (fitted). Cycles are those of one multiprocessor.
"""

CYCLES_PER_US = 1800  # sheet: between the base and boost clocks
LAUNCH_US = 1.2  # measured: an empty kernel in a graph

DRAM_BYTES_PER_US = 3.05e6  # measured: a large copy
LATENCY_US = 1.0  # fitted: of a load from DRAM, under load
L2_BYTES_PER_US = 15e6  # fitted: with the merging of neighbours' requests for one tile
L2_BYTES = 30e6  # fitted: what stays there while tiles stream through
INGEST_BYTES_PER_CYCLE = 72  # fitted: from L2 into one multiprocessor
SHARED_BYTES_PER_CYCLE = 128  # sheet

# Tensor cores do multiplies times their width in bits at a constant rate.
WGMMA_BITS_PER_CYCLE = 32768  # sheet: 989 TFLOP/s in 16 bits
MMA_BITS_PER_CYCLE = 21000  # measured: 590 TFLOP/s from registers
POWERED_BITS_PER_US = 6.5e9  # fitted, for the chip: the clock falls rather than let the tensor cores pass this
WGMMA_SPARSE_GAIN = 1.6  # fitted
MMA_SPARSE_GAIN = 1.5  # measured: 894 TFLOP/s
WMMA_SHARE = 0.85  # fitted: of mma's rate, in a whole kernel

# Multiplies, for the other units.
F32_PER_CYCLE = 110  # fitted: of the sheet's 128
WIDE_INSTRUCTIONS_PER_CYCLE = 64  # sheet: dp4a, f64 fma and the m8n8k4 f64 mma
F64_MMA_PER_CYCLE = 128  # sheet
EMULATED_4_BIT_PER_CYCLE = 100  # measured: 51 TOP/s
DEQUANTISED_PER_CYCLE = 40  # fitted: weights
WIDENED_TO_FP8_PER_CYCLE = 70  # sheet: 64 bit operations a cycle, of which four weights take 3.5


def bound_by(*times: float, sharpness: int) -> float:
    """The longest of several limits, and more where they are close, since those hurt each other."""
    return float(sum(time**sharpness for time in times) ** (1 / sharpness))
