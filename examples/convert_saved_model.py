"""Converts a SavedModel the way that TF-TRT's guide does. Only the import differs.

python examples/convert_saved_model.py OUTPUT_FOLDER [FP32|FP16|INT8]
"""

import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import tftrt_py
from tftrt_py import trt_convert as trt

folder = Path(sys.argv[1])
precision = sys.argv[2] if len(sys.argv) > 2 else trt.TrtPrecisionMode.FP32

keras.utils.set_random_seed(0)
model = keras.Sequential(
    [
        keras.Input((28, 28, 1), name="image"),
        keras.layers.Conv2D(16, 3, activation="relu"),
        keras.layers.MaxPooling2D(),
        keras.layers.Conv2D(32, 3, activation="relu"),
        keras.layers.Flatten(),
        keras.layers.Dense(10, activation="softmax"),
    ]
)
model.export(str(folder / "original"), verbose=False)
images = np.random.default_rng(0).random((64, 28, 28, 1), np.float32)


def batches():
    for start in range(0, len(images), 16):
        yield [images[start : start + 16]]


converter = trt.TrtGraphConverterV2(input_saved_model_dir=str(folder / "original"), precision_mode=precision)
converter.convert(calibration_input_fn=batches if precision == "INT8" else None)
converter.build(input_fn=batches)
converter.summary(detailed=False)
converter.save(str(folder / precision))

loaded = tf.saved_model.load(str(folder / precision))
[result] = loaded.signatures["serving_default"](tf.constant(images[:8])).values()
print(f"Largest difference: {np.abs(result - model(images[:8])).max():.1e}")
print(f"Engine calls: {tftrt_py.stats()['engine_calls']}")
