"""Chooses the precision recipe of each engine: ranges, calibration and the accuracy guard."""
