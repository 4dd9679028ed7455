"""llama.cpp's converter and tools, which `make oracles` installs. A missing one is a failure."""

import os
import subprocess
import sys

from huggingface_hub import snapshot_download

from helpers import ROOT, SMOL

HOME = ROOT / ".oracles"


def run(*command, check=True, **environment):
    done = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, errors="replace", env=os.environ | environment
    )
    assert done.returncode == 0 or not check, done.stderr[-2000:]
    return done


def tool(name, *arguments, check=True):
    return run(HOME / "tools/bin" / name, *arguments, check=check)


def smol_folder():
    return snapshot_download(
        SMOL, allow_patterns=["config.json", "generation_config.json", "model.safetensors", "*token*.json"]
    )


def smol_gguf(kind):
    """SmolLM2 as llama.cpp converts and quantises it. Made once."""
    path, partial = HOME / f"smol-{kind}.gguf", HOME / f"partial-{kind}.gguf"
    if not path.exists():
        if kind == "F32":
            run(
                sys.executable,
                HOME / "source/convert_hf_to_gguf.py",
                smol_folder(),
                "--outtype",
                "f32",
                "--outfile",
                partial,
            )
        else:
            tool("llama-quantize", smol_gguf("F32"), partial, kind)
        partial.rename(path)
    return path


def transcribe_cpp(model, audio, dump=None):
    """In a process of its own, since the dump folder is read once."""
    script = (
        "import sys, wave, numpy, transcribe_cpp; file = wave.open(sys.argv[2]);"
        "pcm = numpy.frombuffer(file.readframes(10**8), '<i2').astype('f4') / 32768;"
        "print(transcribe_cpp.Model(sys.argv[1]).session().run(pcm).text)"
    )
    environment = {"TRANSCRIBE_NO_REPETITION_GUARD": "1"} | ({"TRANSCRIBE_DUMP_DIR": str(dump)} if dump else {})
    return run(sys.executable, "-c", script, model, audio, check=not dump, **environment).stdout.strip()
