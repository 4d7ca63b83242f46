"""TF-TRT's own interface, which `tftrt_py.trt_convert` exports."""
