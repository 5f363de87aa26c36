"""Has llama.cpp's library encode a picture.

Arguments: its lib folder, the model, the mmproj, pixels.npy, out.npy.
"""

import ctypes
import sys
from ctypes import c_size_t, c_void_p

import numpy


class Parameters(ctypes.Structure):
    """Larger than any of the library's, which are only passed on."""

    _fields_ = [("bytes", ctypes.c_char * 512)]


class Text(ctypes.Structure):
    _fields_ = [
        ("text", ctypes.c_char_p),
        ("add_special", ctypes.c_bool),
        ("parse_special", ctypes.c_bool),
    ]


folder, model_file, mmproj, source, destination = sys.argv[1:]
library = ctypes.CDLL(f"{folder}/libmtmd.so")


def call(name, result, *arguments):
    (function := getattr(library, name)).restype = result
    value = function(*arguments)
    return c_void_p(value) if result is c_void_p else value


call("ggml_backend_load_all_from_path", None, f"{folder}/../bin".encode())
model = call(
    "llama_model_load_from_file",
    c_void_p,
    model_file.encode(),
    call("llama_model_default_params", Parameters),
)
context = call(
    "mtmd_init_from_file",
    c_void_p,
    mmproj.encode(),
    model,
    call("mtmd_context_params_default", Parameters),
)
pixels, chunks = numpy.load(source), call("mtmd_input_chunks_init", c_void_p)
bitmap = call("mtmd_bitmap_init", c_void_p, pixels.shape[1], pixels.shape[0], pixels.tobytes())
marker = Text(call("mtmd_default_marker", ctypes.c_char_p), False, True)
assert not call(
    "mtmd_tokenize", int, context, chunks, ctypes.byref(marker), ctypes.byref(bitmap), c_size_t(1)
)
count = call("mtmd_input_chunks_size", c_size_t, chunks)
every = [call("mtmd_input_chunks_get", c_void_p, chunks, c_size_t(index)) for index in range(count)]
picture = [chunk for chunk in every if call("mtmd_input_chunk_get_type", int, chunk) == 1][-1]
assert not call("mtmd_encode_chunk", int, context, picture)
shape = (
    call("mtmd_input_chunk_get_n_tokens", c_size_t, picture),
    call("llama_model_n_embd_inp", int, model),
)
values = call("mtmd_get_output_embd", ctypes.POINTER(ctypes.c_float), context)
numpy.save(destination, numpy.ctypeslib.as_array(values, shape))
