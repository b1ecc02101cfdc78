"""Calibration: choosing a model's rounded weights by what its layers really see.

`stages.py` runs it, block by block (`blocks.py`): exact folds (`folds.py`), rounding with error
feedback (`rounding.py`), and then a short tuning (`tuning.py`). `any_module.py` is the way in for
any `nn.Module`, and `ptq/calibrate.py` for a video model.
"""
