# Drop the most mismatched tokens until the mean of d² is at most 0.04.
corrections:
  m2po: {variant: mismatch, threshold: 0.04}
