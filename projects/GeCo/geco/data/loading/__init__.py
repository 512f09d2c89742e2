"""The training loader: sampling, augmentation and outlier pasting."""
