# Any of Lightning's loggers works like this one: its other keys are its arguments, and its
# save_dir is the run folder unless you give one.
_target_: lightning.pytorch.loggers.CSVLogger
