import tensorflow as tf

from tests.harness import Case, Input, given, table


def spectrum(x, length=8):
    z = tf.raw_ops.RFFT(input=x, fft_length=[length])
    return tf.math.real(z), tf.math.imag(z), tf.abs(z)


def signals(real, imag):
    return [tf.raw_ops.IRFFT(input=tf.complex(real, imag), fft_length=[length]) for length in (8, 9, 5)]


CONVERTS = [
    Case("inverse", signals, [2, 5], [2, 5]),
    Case("even", spectrum, [2, 3, 8]),
    Case("odd_and_cropped", lambda x: spectrum(x, 5), Input((9,), dynamic_axes=(0,))),
    Case("extremes", lambda x: spectrum(x, 2)[2], given([[0, 0], [1e30, 2e30]])),
    Case("stft", lambda x: tf.abs(tf.signal.stft(x, 12, 4)), Input((2, 40), dynamic_axes=(0, 1))),
]
REFUSES = [
    (Case("long", lambda x: spectrum(x, 2048), [2048]), "1 to 1024"),
    (Case("complex_arithmetic", lambda x: tf.abs(tf.signal.rfft(x)[1:]), [8]), "complex64"),
]


@table(CONVERTS, [], REFUSES)
def test_rules(check):
    check()
