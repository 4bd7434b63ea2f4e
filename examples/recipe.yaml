# This recipe trains the example policy with the example objective, in seconds on a CPU.
model: new
policy: {type: mlp, hidden: 64, chunk: 2}
objective: {type: robust, scale: 0.01}
data: {held_out: 0.1}
optimizer: {lr: 1.0e-2, weight_decay: 0, ema: false}
batch: 32
precision: float32
steps: 300
compile: false
