# A recipe of your own: --config-dir examples/my_recipes +tim@tim=ours
defaults: [tis, _self_]
corrections:
  tis: {upper: 3.0}
  sequence_rejection: {threshold: 0.05}
denominator: kept
