"""Two thirds of the time of Triton's interpreter go to work that changes no result."""


def quicken(patch):
    """`patch` sets an attribute, as `setattr` does."""
    from triton.language.semantic import TritonSemantic
    from triton.runtime import interpreter

    # It builds overflow assertions that it then ignores, and patches the language again on each
    # call of a device function, where once for each module in a launch is enough.
    patch(TritonSemantic, "binary_op_sanitize_overflow_impl", lambda *_: None)
    function, patched = interpreter.InterpretedFunction, set()
    launch, first_call = function.run, function.__call__

    def run(self, *args, **kwargs):
        patched.clear()
        return launch(self, *args, **kwargs)

    def call(self, *args, **kwargs):
        if self.fn.__module__ in patched:
            return self.rewrite()(*args, **kwargs)
        patched.add(self.fn.__module__)
        return first_call(self, *args, **kwargs)

    patch(function, "run", run)
    patch(function, "__call__", call)
