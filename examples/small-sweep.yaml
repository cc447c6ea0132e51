# Runs with no key. The stand-in's scores mean nothing.
name: A small sweep
models: [offline]
judges: [offline]
personas: [kiln, checkpoint, second_shift]
turns: 5
variants:
  no memory: {memory: "off"}
