"""The steps of a conversion, in order, over any kind of model."""
