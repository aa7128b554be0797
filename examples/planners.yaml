# Seven planners on the demo's DINOv2-S model. After `make demo`, this trains nothing:
#   rayprh run examples/planners.yaml
extends: demo
encoders: [dinov2-s]
controls: {without_proprio_cost: false, diagnosis_tasks: 0, shuffled_actions: false}
grid:
  plan.planner:
    - cem
    - fast
    - screened
    - icem
    - mppi
    - gradient
    - {name: "my_solver.py:PredictiveSampling", iterations: 10}
