"""Kernels that several programs ask a JIT for."""


def tilelang_filler():
    import tilelang
    import tilelang.language as T

    @tilelang.jit
    def filler(n):
        @T.prim_func
        def fill(out: T.Tensor((n,), "float32")):
            with T.Kernel(1, threads=32):
                T.fill(out, 1)

        return fill

    return filler


def cute_kernel(value=1, options="--enable-tvm-ffi"):
    global cute  # CuTe DSL looks names up in the module
    from cutlass import Float32, cute

    @cute.kernel
    def store(out):
        out[0] = Float32(value)

    @cute.jit
    def launch(out):
        store(out).launch(grid=[1, 1, 1], block=[1, 1, 1])

    return cute.compile(launch, cute.runtime.make_fake_compact_tensor(Float32, (4,)), options=options)
