typedef enum gemmsmith_status {
  GEMMSMITH_SUCCESS = 0,
  GEMMSMITH_NO_DRIVER = 1,
  GEMMSMITH_NO_DEVICE = 2,
  GEMMSMITH_WRONG_ARCH = 3,
  GEMMSMITH_INVALID_ARGUMENT = 4,
  GEMMSMITH_M_OUT_OF_RANGE = 5,
  GEMMSMITH_MISALIGNED = 6,
  GEMMSMITH_WORKSPACE_TOO_SMALL = 7,
  GEMMSMITH_WRONG_PACK_FORMAT = 8,
  GEMMSMITH_NOT_PACKABLE = 9,
  GEMMSMITH_DRIVER_ERROR = 10
} gemmsmith_status;

/* The status's name and meaning, in one line. */
static inline const char *gemmsmith_status_string(gemmsmith_status status) {
  static const char *const text[] = {
      "GEMMSMITH_SUCCESS",
      "GEMMSMITH_NO_DRIVER: no NVIDIA driver is installed, or it is older than release 580",
      "GEMMSMITH_NO_DEVICE: the NVIDIA driver sees no GPU",
      "GEMMSMITH_WRONG_ARCH: the bundle has no kernel that the current GPU can run",
      "GEMMSMITH_INVALID_ARGUMENT: an argument is missing, or is not one that the workload takes",
      "GEMMSMITH_M_OUT_OF_RANGE: m is negative, or above what the function serves",
      "GEMMSMITH_MISALIGNED: a pointer lacks the alignment that the kernel needs",
      "GEMMSMITH_WORKSPACE_TOO_SMALL: the workspace is missing or too small",
      "GEMMSMITH_WRONG_PACK_FORMAT: the operand was packed for another workload",
      "GEMMSMITH_NOT_PACKABLE: a value is out of range, or the operand is not 2:4",
      "GEMMSMITH_DRIVER_ERROR: a call to the CUDA driver failed",
  };
  return (size_t)status < sizeof text / sizeof *text ? text[status] : "a status from a newer bundle";
}

/* A flag: launch without programmatic dependent launch. */
#define GEMMSMITH_NO_PDL 1u
