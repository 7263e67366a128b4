"""The dashboard's snippets, run as they are shown."""

import ctypes
import re
import shutil
import subprocess

import numpy as np
import pytest
from dashboard_store import function_page, snippets
from support import eventually

pytestmark = pytest.mark.gpu

M, N, K = 16, 128, 256
FILE = f"name,m,n,k,bias\nit's k,{M},{N},{K},true\nv,{M},{N},{K},true\n"
PROJECT = """
cmake_minimum_required(VERSION 3.16)
project(app C)
add_executable(app app.c)
set_target_properties(app PROPERTIES C_STANDARD 11)  # from C23, `int (*)()` takes no arguments
"""
# Every element of A, B and the bias is 1, so each of D is K + 1. The driver is opened as the launcher opens it.
PROGRAM = """
#include <dlfcn.h>
#include <stdio.h>
%(includes)s
#define DRIVER(name, ...) if (((int (*)())dlsym(driver, name))(__VA_ARGS__)) return puts(name), 1
#define CHECK(function) \\
  DRIVER("cuMemsetD16_v2", d, 0, count); \\
  if ((status = function(&args))) return puts(#function), puts(gemmsmith_status_string(status)), 1; \\
  DRIVER("cuMemcpyDtoH_v2", found, d, sizeof found); \\
  for (int i = 0; i < %(m)d * %(n)d; i++) if (found[i] != %(expected)d) return puts("wrong: " #function), 1

int main(void) {
  void *driver = dlopen("libcuda.so.1", RTLD_NOW), *context, *ones, *d, *workspace;
  size_t count = 1 << 24;
  gemmsmith_status status;
  unsigned short found[%(m)d * %(n)d];
  DRIVER("cuInit", 0);
  DRIVER("cuDevicePrimaryCtxRetain", &context, 0);
  DRIVER("cuCtxSetCurrent", context);
  DRIVER("cuMemAlloc_v2", &ones, 2 * count);
  DRIVER("cuMemAlloc_v2", &d, 2 * count);
  DRIVER("cuMemAlloc_v2", &workspace, count);
  DRIVER("cuMemsetD16_v2", ones, 0x3c00, count);
  gemmsmith_args args = GEMMSMITH_ARGS_INIT;
  args.m = %(m)d, args.a = args.b = args.bias = ones, args.d = d;
  args.workspace = workspace, args.workspace_bytes = count;
  %(checks)s
  return 0;
}
"""


def test_the_snippets_of_a_model_a_function_and_a_kernel_multiply(server, tmp_path, monkeypatch):
    import cupy

    assert shutil.which("curl") and shutil.which("cmake"), "the snippets need `curl` and `cmake` on the PATH"
    eventually(lambda: any(worker["gpu"] for worker in server.http.get("/v1/workers").json()["items"]))
    origin = {"Origin": server.url}
    sent = server.http.post("/submit/file", files={"file": FILE.encode()}, data={"trials": "2"}, headers=origin)
    assert sent.status_code == 303, sent.text
    model = sent.headers["Location"]
    job_id = re.search(r'href="/jobs/(\w+)', server.http.get(model).text)[1]
    job = server.http.get(f"/v1/jobs/{job_id}", params={"wait": 150}).json()
    assert job["state"] == "succeeded", job

    monkeypatch.chdir(tmp_path)
    random = np.random.default_rng(0)
    a, weight, bias = (cupy.asarray(random.integers(-2, 3, shape).astype("f2")) for shape in ((M, K), (N, K), N))
    expected = a.get().astype("f4") @ weight.get().T.astype("f4") + bias.get()  # small integers, and so exact
    pages = model, function_page(m=M, n=N, k=K, dtype="f16", bias=True), f"/kernels/{job['kernel_id']}"
    shown = [snippets(server.http.get(page)) for page in pages]
    for curl, *_ in shown:
        subprocess.run(["bash", "-ec", curl], check=True)
    for _, _, python, *_ in shown:
        exec(python, names := {"a": a, "b": weight.T, "bias": bias})
        np.testing.assert_array_equal(names["d"].get(), expected)

    declared = [re.search(r"(\S+) declares (\w+)", cmake).groups() for _, cmake, *_ in shown]
    source = {
        "includes": "\n".join(f'#include "{header}"' for header, _ in declared),
        "checks": "\n".join(f"CHECK({symbol});" for _, symbol in declared),
        "expected": np.float16(K + 1).view("u2"),
    }
    (tmp_path / "app.c").write_text(PROGRAM % (source | {"m": M, "n": N}))
    (tmp_path / "CMakeLists.txt").write_text(PROJECT + "\n".join(cmake for _, cmake, *_ in shown))
    subprocess.run("cmake -B build && cmake --build build -j && build/app", shell=True, check=True)


def test_the_snippets_of_a_function_with_an_epilogue_give_its_outputs(server, tmp_path, monkeypatch):
    torch = pytest.importorskip("torch", reason="needs PyTorch, an optional extra")

    text = "d[m, n] = acc + gain * residual[m, n]; largest[m] = row_max(d)"
    fields = {"m": M, "n": N, "k": K, "dtype": "f16", "epilogue": text}
    eventually(lambda: any(worker["gpu"] for worker in server.http.get("/v1/workers").json()["items"]))
    job_id = server.http.post("/v1/jobs", json={"workload": fields, "budget": {"trials": 2}}).json()["id"]
    job = server.http.get(f"/v1/jobs/{job_id}", params={"wait": 150}).json()
    assert job["state"] == "succeeded", job

    monkeypatch.chdir(tmp_path)
    _, curl, cmake, python, pytorch, c = snippets(server.http.get(function_page(**fields)))
    subprocess.run(["bash", "-ec", curl], check=True)
    a, weight, residual = (torch.randint(-2, 3, shape).half().cuda() for shape in ((M, K), (N, K), (M, N)))
    whole = a.double() @ weight.double().T + 3 * residual  # small integers, and so exact
    expected = whole.half(), whole.amax(1).float()
    for code in (python, pytorch):
        exec(code, names := {"a": a, "b": weight.T, "residual": residual, "gain": 3})
        torch.testing.assert_close((names["d"], names["largest"]), expected, rtol=0, atol=0)

    (tmp_path / "app.c").write_text(c)
    project = "cmake_minimum_required(VERSION 3.16)\nproject(app C)\nadd_library(app SHARED app.c)\n"
    (tmp_path / "CMakeLists.txt").write_text(project + cmake)
    subprocess.run("cmake -B build -DCMAKE_POSITION_INDEPENDENT_CODE=ON && cmake --build build", shell=True, check=True)
    call = ctypes.CDLL(str(tmp_path / "build/libapp.so"))[re.search(r"call_\w+", c)[0]]
    d, largest = map(torch.zeros_like, expected)
    workspace = torch.empty(names["gemm"].workspace_bytes(M), dtype=torch.uint8, device="cuda")
    *arrays, scratch = (ctypes.c_void_p(tensor.data_ptr()) for tensor in (a, weight, d, residual, largest, workspace))
    assert call(ctypes.c_int64(M), *arrays, ctypes.c_double(3), scratch, None) == 0
    torch.testing.assert_close((d, largest), expected, rtol=0, atol=0)
