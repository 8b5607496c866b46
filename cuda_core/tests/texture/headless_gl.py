"""An OpenGL context without a display, through EGL and ctypes alone."""

import ctypes
from ctypes import byref, c_char_p, c_int, c_ssize_t, c_uint, c_void_p

import numpy as np

EGL_PLATFORM_DEVICE, EGL_CUDA_DEVICE, EGL_OPENGL_API, EGL_NONE = 0x313F, 0x323A, 0x30A2, 0x3038
EGL_SURFACE_TYPE, EGL_PBUFFER_BIT, EGL_RENDERABLE_TYPE, EGL_OPENGL_BIT = 0x3033, 1, 0x3040, 8
ARRAY_BUFFER, DYNAMIC_DRAW = 0x8892, 0x88E8
TEXTURE_2D, MIN_FILTER, NEAREST, R32F, RED, FLOAT = 0x0DE1, 0x2801, 0x2600, 0x822E, 0x1903, 0x1406


class NoOpenGL(Exception):
    pass


class HeadlessGL:
    """Makes a context on CUDA device 0 current on this thread."""

    def __init__(self):
        try:
            self.egl = ctypes.CDLL("libEGL.so.1")
        except OSError as error:
            raise NoOpenGL(error) from None
        self.egl.eglGetProcAddress.restype, self.egl.eglGetProcAddress.argtypes = c_void_p, [c_char_p]
        devices, count, ordinal = (c_void_p * 64)(), c_int(), c_ssize_t()
        self.call("eglQueryDevicesEXT", 64, devices, byref(count))
        for device in map(c_void_p, devices[: count.value]):
            if self.call("eglQueryDeviceAttribEXT", device, EGL_CUDA_DEVICE, byref(ordinal)) and ordinal.value == 0:
                break
        else:
            raise NoOpenGL(f"none of EGL's {count.value} devices is CUDA device 0")
        display = c_void_p(self.call("eglGetPlatformDisplayEXT", EGL_PLATFORM_DEVICE, device, None, result=c_void_p))
        assert self.call("eglInitialize", display, None, None)
        assert self.call("eglBindAPI", EGL_OPENGL_API)
        wanted = (c_int * 5)(EGL_SURFACE_TYPE, EGL_PBUFFER_BIT, EGL_RENDERABLE_TYPE, EGL_OPENGL_BIT, EGL_NONE)
        config = c_void_p()
        assert self.call("eglChooseConfig", display, wanted, byref(config), 1, byref(count))
        context = c_void_p(self.call("eglCreateContext", display, config, None, None, result=c_void_p))
        assert context.value
        assert self.call("eglMakeCurrent", display, None, None, context)

    def call(self, name, *arguments, result=c_uint):
        address = self.egl.eglGetProcAddress(name.encode())
        if not address:
            raise NoOpenGL(f"EGL has no {name}")
        function = ctypes.CFUNCTYPE(result)(address)
        function.argtypes = None
        return function(*arguments)

    def gl(self, name, *arguments):
        self.call(name, *arguments, result=None)
        assert self.call("glGetError") == 0, name

    def create_buffer(self, values):
        name = c_uint()
        self.gl("glGenBuffers", 1, byref(name))
        self.gl("glBindBuffer", ARRAY_BUFFER, name)
        self.gl("glBufferData", ARRAY_BUFFER, c_ssize_t(values.nbytes), c_void_p(values.ctypes.data), DYNAMIC_DRAW)
        return name.value

    def read_buffer(self, name, count):
        values = np.empty(count, "f4")
        self.gl("glBindBuffer", ARRAY_BUFFER, name)
        self.gl(
            "glGetBufferSubData", ARRAY_BUFFER, c_ssize_t(0), c_ssize_t(values.nbytes), c_void_p(values.ctypes.data)
        )
        return values

    def create_image(self, values):
        name = c_uint()
        self.gl("glGenTextures", 1, byref(name))
        self.gl("glBindTexture", TEXTURE_2D, name)
        self.gl("glTexParameteri", TEXTURE_2D, MIN_FILTER, NEAREST)
        self.gl("glTexImage2D", TEXTURE_2D, 0, R32F, *values.shape[::-1], 0, RED, FLOAT, c_void_p(values.ctypes.data))
        return name.value

    def read_image(self, name, shape):
        values = np.empty(shape, "f4")
        self.gl("glBindTexture", TEXTURE_2D, name)
        self.gl("glGetTexImage", TEXTURE_2D, 0, RED, FLOAT, c_void_p(values.ctypes.data))
        return values
