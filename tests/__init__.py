import os

# `1` runs tests/gpu on a real GPU. `interpret` and `compile` run them on `support.fake_cuda`, and
# name what it does with Triton kernels. Other tests compare with references on the CPU.
# This runs before mmengine chooses its device.
GPU_MODE, FAKE_GPU = os.environ.get("OCC4D_TEST_GPU"), None
if GPU_MODE != "1":
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
if GPU_MODE in ("interpret", "compile"):
    from tests.support import fake_cuda

    FAKE_GPU = fake_cuda.install()
    getattr(fake_cuda, f"{GPU_MODE}_triton")(FAKE_GPU)
