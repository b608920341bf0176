version: 1
steps:
  - merge:
      nodes:
        - steps:
            - source: {_target_: builtins.range, _args_: [20]}
            - split: {fractions: [0.75, 0.25], _pick_: 0}
        - steps:
            - source: [101, 102]
            - repeat: 3
      weights: [3, 1]
      seed: 2
  - shuffle: {seed: 1}
  - map: {fn: "plain:fail_on_fives", on_error: skip, catch: Exception, max_failures: 1/2}
  - route:
      router: {_ref_: plain.is_odd}
      branches:
        0: {steps: []}
        1:
          steps:
            - map: {_target_: operator.mul, _partial_: true, _args_: [10]}
  - enumerate
  - batch: 4
  - prefetch: 3
