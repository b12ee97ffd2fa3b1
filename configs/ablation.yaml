# For ablate.py: the trained position table against the sinusoidal one, five seeds each.
ablation:
  vary:
    model.position: [learned, sinusoidal]
