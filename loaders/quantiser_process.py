"""Runs llama.cpp's quantiser in a process of its own, since it logs every tensor and aborts on some inputs.

That process runs this file as a script, so the file imports nothing else of refzoo's.
"""

import ctypes
import signal
import sys


def main(source: str, target: str, file_type: str, threads: str) -> int:
    from llama_cpp import llama_cpp

    if sys.platform != "win32":
        # If the parent is killed, the next line of the log ends this process too.
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    # A null callback brings back llama.cpp's own, which writes the whole log to standard error.
    llama_cpp.llama_log_set(llama_cpp.llama_log_callback(), None)
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = int(file_type)
    options.nthread = int(threads)
    return int(llama_cpp.llama_model_quantize(source.encode(), target.encode(), ctypes.byref(options)))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
