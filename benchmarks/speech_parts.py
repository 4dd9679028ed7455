"""The parts that time the speech model."""

import os
import tempfile
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from transformers import CohereAsrForConditionalGeneration

import files
import refzoo
from peers import Transformers, our_engines
from refzoo.models import CohereAsrConfig, ConformerConfig
from refzoo.tiny_models import tiny_model
from text_parts import STEPS
from timing import interleaved, report

JFK = Path(__file__).parent.parent / "tests/data/jfk.wav"


def speech():
    import transcribe_cpp

    os.environ["TRANSCRIBE_NO_REPETITION_GUARD"] = "1"
    samples = refzoo.read_audio(JFK)
    ours = refzoo.load(files.cohere(), packed=True)
    session = transcribe_cpp.Model(str(files.cohere())).session(n_threads=torch.get_num_threads())

    def theirs():
        with suppress(transcribe_cpp.OutputTruncated):  # It reports the token limit as an error.
            session.run(samples)

    seconds = interleaved({"refzoo": lambda: ours.transcribe(samples), "transcribe.cpp": theirs}, 3)
    report(f"Cohere Q8_0, 11 s of audio, {files.SPEECH_TOKENS} tokens", seconds, "refzoo", "transcribe.cpp")


def speech_decoder():
    """The real decoder, over 11 s of states from an encoder of one layer."""
    config = CohereAsrConfig(encoder=replace(ConformerConfig(), num_hidden_layers=1))
    with tempfile.TemporaryDirectory() as scratch:
        model = refzoo.load(tiny_model("cohere_asr", **vars(config)).save(scratch))
        theirs = CohereAsrForConditionalGeneration.from_pretrained(scratch)
    ours = our_engines(model)
    peer = Transformers(theirs, "decoder_input_ids")
    ids = torch.tensor([model.prompt_ids()])
    samples = torch.from_numpy(refzoo.read_audio(JFK))[None]
    with torch.inference_mode():
        for engine in ours.values():
            engine.start(ids, memory=model.module.encode(samples))
        peer.start(ids, encoder_outputs=theirs.model.encoder(model.module.front_end(samples)))
    engines = ours | {"transformers": peer}
    seconds = interleaved({name: partial(engine.decode, STEPS) for name, engine in engines.items()})
    for name in ours:
        report("Cohere decoder step, float32", seconds, name, "transformers", STEPS)
