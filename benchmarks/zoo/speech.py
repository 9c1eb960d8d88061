"""Real speech: the sample telephone conversation of pyannote.audio (CNRS, MIT licence)."""

import wave
from pathlib import Path

import numpy as np

from .packages import shipped_file


def clips(count: int, path: Path | None = None) -> tuple[list[np.ndarray], int]:
    """Clips that each start later in the recording and run to its end, and their sampling rate."""
    path = path or shipped_file("pyannote.audio", "pyannote/audio/sample/sample.wav")
    with wave.open(str(path)) as recording:
        if (recording.getnchannels(), recording.getsampwidth()) != (1, 2):
            raise ValueError(f"{path} is not 16-bit mono.")
        rate = recording.getframerate()
        samples = np.frombuffer(recording.readframes(recording.getnframes()), "<i2")
    signal = samples.astype(np.float32) / 2**15
    return [signal[len(signal) * index // count :] for index in range(count)], rate
