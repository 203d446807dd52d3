"""Triton's interpreter fails on a kernel's argument that is a Python bool."""


def install(interpreter):
    convert = interpreter._implicit_cvt
    interpreter._implicit_cvt = lambda value: value if isinstance(value, bool) else convert(value)
