# This suite scores a policy in the example simulator.
tasks: ["reach:target"]
episodes: 20
