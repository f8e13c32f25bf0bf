"""Lets a server's own Inductor run on the dry device. Unlike a bake, it keeps its folders, bundles and paths."""

from dgprecompile.core.stubs import replace, returning
from dgprecompile.jits import triton
from dgprecompile.jits.inductor import untimed


def without_launches():
    """Returns a list, which gets the name of each kernel that Triton really compiles."""
    from triton import knobs

    def launch(tuner, *args, **kwargs):
        tuner.precompile() if not tuner.launchers else None
        tuner.launchers = tuner.launchers[:1]

    compiled, runtime = [], "torch._inductor.runtime"
    knobs.compilation.listener = lambda src, cache_hit, **rest: cache_hit or compiled.append(src.name)
    triton._link_against(triton._driver_folders()[0])
    replace(f"{runtime}.triton_heuristics:CachingAutotuner.run", lambda _: launch)
    replace(
        f"{runtime}.static_triton_launcher:StaticallyLaunchedTritonKernel.load_kernel", lambda _: untimed._load_static
    )
    replace("triton.compiler.compiler:CompiledKernel._init_handles", lambda _: untimed._load)
    for timer in untimed._TIMERS:
        replace(timer, returning(1e-3))
    return compiled
