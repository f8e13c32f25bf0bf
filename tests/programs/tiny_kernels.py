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
