"""Makes Triton's interpreter several times faster on kernels that call other jitted functions."""

from importlib.util import find_spec


def patch_language_once_per_launch():
    """The interpreter rebinds all of `triton.language` at every nested call, to the same values."""
    if find_spec("triton") is None:
        return
    from triton.runtime import interpreter

    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if function.__module__ in patched:
            return None
        patched.add(function.__module__)
        return patch(function)

    def launch_afresh(*arguments, **options):
        patched.clear()
        return launch(*arguments, **options)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh
